//! Removes objects in one request, and singly where that fails.

use std::{collections::HashSet, sync::atomic::Ordering::Relaxed};

use aws_sdk_s3::types::{Delete, ObjectIdentifier};
use futures_util::future::join_all;
use kvrack_backend::{Key, Result};
use tokio::time::Instant;

use crate::{bucket::Bucket, failure::Failure};

/// The most names in a `DeleteObjects`.
pub(crate) const MAX_NAMES: usize = 1000;

impl Bucket {
    /// Takes at most [`MAX_NAMES`] keys.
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
