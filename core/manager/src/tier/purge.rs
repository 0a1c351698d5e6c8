//! Removes a namespace from a shared tier.

use std::sync::Arc;

use kvrack_backend::{Backend, Cursor, ErrorKind, KeyFilter, Purged, Result};

use super::{Tier, trail::Trail};

impl Tier {
    /// Removes every record that `filter` matches. Each step has the tier's deadline.
    pub(crate) async fn purge(&self, filter: KeyFilter) -> Result<()> {
        let (mut next, mut scans) = (Some(Cursor::default()), false);
        let mut trail = Trail::default();
        while let Some(cursor) = next.clone() {
            trail.visit(&cursor)?;
            let max_batch = self.max_batch();
            let step = self.call(|backend| async move {
                match scans {
                    true => scan_and_remove(backend, filter, cursor, max_batch).await,
                    false => backend.purge(filter, cursor).await,
                }
            });
            match step.await.result {
                Err(error) if error.kind() == ErrorKind::Unsupported && !scans => {
                    (scans, trail) = (true, Trail::default())
                }
                Err(error) => return Err(error),
                // A purge that has removed something may start over. A scan never does.
                Ok(step) if step.count > 0 && !scans => {
                    (next, trail) = (step.next, Trail::default())
                }
                Ok(step) => next = step.next,
            }
        }
        Ok(())
    }
}

async fn scan_and_remove(
    backend: Arc<dyn Backend>,
    filter: KeyFilter,
    cursor: Cursor,
    max_batch: usize,
) -> Result<Purged> {
    let page = backend.scan(cursor).await?;
    let keys: Vec<_> =
        page.listings.iter().map(|it| it.key).filter(|key| filter.matches(key)).collect();
    for batch in keys.chunks(max_batch) {
        backend.remove(batch.to_vec()).await.into_iter().collect::<Result<()>>()?;
    }
    Ok(Purged { count: keys.len() as u64, next: page.next })
}
