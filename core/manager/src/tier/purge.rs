//! Removes a namespace from a shared tier.

use std::sync::Arc;

use kvrack_backend::{Backend, Cursor, Error, ErrorKind, KeyFilter, Purged, Result};

use super::Tier;

impl Tier {
    /// Removes every record that `filter` matches. Each step has the tier's deadline.
    pub(crate) async fn purge(&self, filter: KeyFilter) -> Result<()> {
        let (mut next, mut scans) = (Some(Cursor::default()), false);
        while let Some(cursor) = next.clone() {
            let max_batch = self.max_batch();
            let step = self.call(|backend| async move {
                match scans {
                    true => scan_and_remove(backend, filter, cursor, max_batch).await,
                    false => backend.purge(filter, cursor).await,
                }
            });
            match step.await.result {
                Err(error) if error.kind() == ErrorKind::Unsupported && !scans => scans = true,
                Err(error) => return Err(error),
                Ok(step) if step.next == next && step.count == 0 => {
                    return Err(Error::new(
                        ErrorKind::Internal,
                        "the backend's cursor does not advance",
                    ));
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
