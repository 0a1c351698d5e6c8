//! An open bucket, and the requests that move no payload.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use futures_util::future::join_all;
use kvrack_backend::{Cursor, Error, Header, Key, Listing, Result, Secret};
use tokio::time::Instant;

use crate::{
    client::Clients,
    config::Config,
    failure::Failure,
    format::{self, Metadata, Names},
    limited::LimitedClient,
};

/// The most names in a `DeleteObjects`.
pub(crate) const MAX_NAMES: usize = 1000;

pub(crate) struct Bucket {
    pub(crate) name: String,
    pub(crate) names: Names,
    pub(crate) store_id: String,
    pub(crate) lookups: LimitedClient,
    pub(crate) reads: LimitedClient,
    pub(crate) writes: LimitedClient,
    pub(crate) checksums: bool,
    pub(crate) part_size: usize,
    /// Set once the store has refused `DeleteObjects` and taken single deletes.
    pub(crate) deletes_singly: AtomicBool,
}

impl Bucket {
    pub(crate) async fn new(config: &Config, timeout: Duration) -> Result<Self> {
        let clients = Clients::new(config, timeout).await?;
        let client = || LimitedClient::new(&clients, config.concurrency);
        let place = format!("s3://{}/{}", config.bucket, config.prefix);
        let store_id = match &clients.endpoint {
            Some(endpoint) => format!("{place} at {}", Secret::hide_in_url(endpoint)),
            None => place,
        };
        Ok(Self {
            store_id,
            name: config.bucket.clone(),
            names: Names::under(&config.prefix),
            lookups: client(),
            reads: client(),
            writes: client(),
            checksums: config.checksums,
            part_size: config.part_size,
            deletes_singly: AtomicBool::new(false),
        })
    }

    pub(crate) fn url(&self, name: &str) -> String {
        format!("s3://{}/{name}", self.name)
    }

    pub(crate) fn error(&self, name: &str, failure: Failure) -> Error {
        Error::from(failure).context(self.url(name))
    }

    pub(crate) async fn head(
        &self,
        client: &LimitedClient,
        key: Key,
        deadline: Instant,
    ) -> Result<Option<Listing>> {
        let name = self.names.of(&key);
        let head =
            client.send(deadline, |s3| s3.head_object().bucket(&self.name).key(&name).send());
        let listing = head.await.and_then(|object| {
            let len = length(object.content_length)?;
            Ok(Listing { key, header: header_of(object.metadata(), len)?, len })
        });
        match listing {
            Ok(listing) => Ok(Some(listing)),
            Err(failure) if failure.is_absent() => Ok(None),
            Err(failure) => Err(self.error(&name, failure)),
        }
    }

    /// The keys on one page, which may have none and still not be the last.
    pub(crate) async fn list(
        &self,
        cursor: &Cursor,
        most: i32,
        deadline: Instant,
    ) -> Result<(Vec<Key>, Option<Cursor>), Failure> {
        let token =
            Some(String::from_utf8_lossy(&cursor.0).into_owned()).filter(|it| !it.is_empty());
        let list = self.reads.send(deadline, |s3| {
            let list = s3.list_objects_v2().bucket(&self.name).prefix(&self.names.root);
            list.max_keys(most).set_continuation_token(token.clone()).send()
        });
        let page = list.await?;
        let keys = page.contents().iter().filter_map(|it| self.names.key(it.key()?)).collect();
        let next = page.next_continuation_token.filter(|token| !token.is_empty());
        if next.is_none() && page.is_truncated == Some(true) {
            return Err(Failure::Broken("a listing goes on, and has no continuation token".into()));
        }
        Ok((keys, next.map(|token| Cursor(token.into()))))
    }

    /// Removes objects in one request, and singly where that fails. Takes at most [`MAX_NAMES`] keys.
    pub(crate) async fn remove(&self, keys: &[Key], deadline: Instant) -> Vec<Result<()>> {
        let names: Vec<_> = keys.iter().map(|key| self.names.of(key)).collect();
        let (mut removed, mut refused) = (HashSet::new(), false);
        if names.len() > 1 && !self.deletes_singly.load(Relaxed) {
            match self.delete_many(&names, deadline).await {
                Ok(names) => removed = names,
                // It always carries a checksum, which some stores reject.
                Err(failure) if matches!(failure.status(), Some(400 | 405 | 501)) => refused = true,
                Err(failure) => {
                    return vec![Err(self.error(&self.names.root, failure)); keys.len()];
                }
            }
        }
        let mut each = Vec::new();
        for name in &names {
            let is_removed = removed.contains(name);
            each.push(async move {
                let result = if is_removed { Ok(()) } else { self.delete(name, deadline).await };
                result.map_err(|failure| self.error(name, failure))
            });
        }
        let results = join_all(each).await;
        self.deletes_singly.fetch_or(refused && results.iter().any(Result::is_ok), Relaxed);
        results
    }

    pub(crate) async fn delete(&self, name: &str, deadline: Instant) -> Result<(), Failure> {
        let delete =
            self.writes.send(deadline, |s3| s3.delete_object().bucket(&self.name).key(name).send());
        match delete.await {
            Err(failure) if !failure.is_absent() => Err(failure),
            _ => Ok(()),
        }
    }

    /// The names that the store says are gone. Each of the others can fail by itself, inside a 200.
    async fn delete_many(
        &self,
        names: &[String],
        deadline: Instant,
    ) -> Result<HashSet<String>, Failure> {
        let objects = names.iter().map(|name| ObjectIdentifier::builder().key(name).build());
        let objects = objects.collect::<Result<_, _>>().ok();
        let request = Delete::builder().set_objects(objects).build().ok();
        let delete = self.writes.send(deadline, |s3| {
            s3.delete_objects().bucket(&self.name).set_delete(request.clone()).send()
        });
        Ok(delete.await?.deleted.into_iter().flatten().filter_map(|it| it.key).collect())
    }
}

pub(crate) fn length(content_length: Option<i64>) -> Result<usize, Failure> {
    let len = content_length.and_then(|len| len.try_into().ok());
    len.ok_or_else(|| Failure::Broken("it has no Content-Length".into()))
}

/// The header of an object of `len` bytes.
pub(crate) fn header_of(metadata: Option<&Metadata>, len: usize) -> Result<Header, Failure> {
    let header = format::header(metadata).filter(|_| len > 0);
    header.ok_or_else(|| Failure::Damaged("the object is empty, or has no valid header".into()))
}
