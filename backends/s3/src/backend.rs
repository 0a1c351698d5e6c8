//! The factory, and the backend's calls as batches of requests.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use kvrack_backend::{
    Backend, Capability, Cursor, Description, Error, ErrorKind, Factory, Found, Info, Key,
    KeyFilter, Listing, Page, Purged, Read, Record, Result, Settings, Storage, async_trait,
};
use tokio::time::Instant;

use crate::{
    bucket::{Bucket, MAX_NAMES},
    config::Config,
    failure::Failure,
    presence::Presence,
    probe,
    upload::Upload,
};

/// The keys in a call, and in a step of a scan or a purge. They share one deadline.
const MAX_BATCH: usize = 128;

/// Opens `s3` tiers.
#[derive(Clone, Copy, Debug, Default)]
pub struct S3Factory;

#[async_trait]
impl Factory for S3Factory {
    fn name(&self) -> &str {
        "s3"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Purge, Capability::Headers]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let bucket = Bucket::new(&Config::read(settings)?, settings.timeout).await?;
        let notice = probe::run(&bucket, settings.read_only).await?;
        let (bucket, presence) = (Arc::new(bucket), Presence::new());
        Ok(Arc::new(S3 { bucket, presence, timeout: settings.timeout, notice }))
    }
}

struct S3 {
    bucket: Arc<Bucket>,
    presence: Arc<Presence>,
    timeout: Duration,
    notice: Option<String>,
}

impl S3 {
    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// A task for each item, so that signing, summing and copying spread over the cores.
    async fn each<I, T, F>(
        &self,
        items: Vec<I>,
        work: impl Fn(Arc<Bucket>, I) -> F,
    ) -> Vec<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let spawn = |item| tokio::spawn(work(self.bucket.clone(), item));
        let tasks: Vec<_> = items.into_iter().map(spawn).collect();
        let mut results = Vec::with_capacity(tasks.len());
        for task in tasks {
            let lost = |error| Err(Error::new(ErrorKind::Internal, format!("a request's {error}")));
            results.push(task.await.unwrap_or_else(lost));
        }
        results
    }

    async fn list(&self, cursor: &Cursor, deadline: Instant) -> Result<(Vec<Key>, Option<Cursor>)> {
        let page = self.bucket.list(cursor, MAX_BATCH as i32, deadline).await;
        page.map_err(|failure| self.bucket.error(&self.bucket.names.root, failure))
    }
}

#[async_trait]
impl Backend for S3 {
    fn info(&self) -> Info {
        let mut info = Info::new(Storage::Shared);
        info.max_batch = MAX_BATCH;
        info.store_id = Some(self.bucket.store_id.clone());
        info.gives_headers = true;
        info.notices.extend(self.notice.clone());
        if self.bucket.deletes_singly.load(Relaxed) {
            info.notices.push("the store refuses DeleteObjects, so objects go one by one".into());
        }
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let deadline = self.deadline();
        let results = self
            .each(records, |bucket, Record { key, header, payload }| async move {
                payload.bytes()?;
                let (name, payload) = (&bucket.names.of(&key), Arc::new(payload));
                let checksums = bucket.checksums;
                let upload = Upload { bucket: &bucket, name, header, payload, checksums, deadline };
                upload.send().await.map_err(|failure| bucket.error(name, failure))
            })
            .await;
        if results.iter().any(Result::is_ok) {
            self.presence.confirm();
        }
        results
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let deadline = self.deadline();
        self.each(reads, |bucket, Read { key, into: mut buffer }| async move {
            let name = bucket.names.of(&key);
            let found = bucket.download(&name, buffer.bytes_mut()?, deadline).await;
            let found = found.map_err(|failure| bucket.error(&name, failure))?;
            Ok(found.map(|it| Found { header: it.header, buffer, len: it.len }))
        })
        .await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let listings = self.headers(keys).await.into_iter();
        listings.map(|listing| Ok(listing?.map(|listing| listing.len))).collect()
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        let deadline = self.deadline();
        let head = |bucket: Arc<Bucket>, key| async move {
            bucket.head(&bucket.lookups, key, deadline).await
        };
        let listings = self.each(keys, head).await;
        if listings.iter().any(|listing| matches!(listing, Ok(Some(_)))) {
            self.presence.confirm();
        } else if listings.contains(&Ok(None)) && self.presence.is_missing(&self.bucket, deadline) {
            return vec![Err(self.bucket.error("", Failure::NoBucket)); listings.len()];
        }
        listings
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.bucket.remove(&keys, self.deadline()).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let deadline = self.deadline();
        let (keys, next) = self.list(&cursor, deadline).await?;
        let heads = self.each(keys, |bucket, key| async move {
            match bucket.head(&bucket.reads, key, deadline).await {
                Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
                head => head,
            }
        });
        let listings = heads.await.into_iter().filter_map(Result::transpose);
        Ok(Page { listings: listings.collect::<Result<_>>()?, next })
    }

    async fn purge(&self, filter: KeyFilter, cursor: Cursor) -> Result<Purged> {
        let deadline = self.deadline();
        let (mut keys, next) = self.list(&cursor, deadline).await?;
        keys.retain(|key| filter.matches(key));
        for batch in keys.chunks(MAX_NAMES) {
            self.bucket.remove(batch, deadline).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(Purged { count: keys.len() as u64, next })
    }
}
