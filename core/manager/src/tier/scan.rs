//! Goes through all of a backend's records: to list them, or to remove some.

use std::sync::Arc;

use kvrack_backend::{Backend, Cursor, Error, ErrorKind, Key, KeyFilter, Purged, Result};
use kvrack_chunk::Meta;
use kvrack_collections::KeyMap;

use super::handle::{PROBE_KEY, Tier};

/// The headers of a tier's records, and the keys of those that are of no use.
pub(crate) async fn scan(tier: &Tier) -> Result<(KeyMap<Meta>, Vec<Key>)> {
    let (mut records, mut useless) = (KeyMap::default(), Vec::new());
    let (mut next, mut cycle) = (Some(Cursor::default()), CycleCheck::default());
    while let Some(cursor) = next {
        cycle.visit(&cursor)?;
        let page = tier.call(|backend| async move { backend.scan(cursor).await }).await.result?;
        for listing in page.listings {
            match Meta::decode(listing.key, &listing.header, listing.len) {
                _ if listing.key == PROBE_KEY => useless.push(listing.key),
                Ok((meta, _)) => drop(records.insert(*listing.key.as_bytes(), meta)),
                Err(error) if error.kind() == ErrorKind::Damaged => useless.push(listing.key),
                Err(error) => return Err(error),
            }
        }
        next = page.next;
    }
    Ok((records, useless))
}

/// Removes every record that `filter` matches. Each step has the tier's deadline.
pub(crate) async fn purge(tier: &Tier, filter: KeyFilter) -> Result<()> {
    let (mut next, mut scans) = (Some(Cursor::default()), false);
    let (mut cycle, max_batch) = (CycleCheck::default(), tier.max_batch());
    while let Some(cursor) = next.clone() {
        cycle.visit(&cursor)?;
        let step = tier.call(|backend| async move {
            match scans {
                true => scan_and_remove(backend, filter, cursor, max_batch).await,
                false => backend.purge(filter, cursor).await,
            }
        });
        match step.await.result {
            Err(error) if error.kind() == ErrorKind::Unsupported && !scans => {
                (scans, cycle) = (true, CycleCheck::default())
            }
            Err(error) => return Err(error),
            // A purge that has removed something may start over. A scan never does.
            Ok(step) if step.count > 0 && !scans => {
                (next, cycle) = (step.next, CycleCheck::default())
            }
            Ok(step) => next = step.next,
        }
    }
    Ok(())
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

/// Notices a backend whose cursors go in a circle, by Brent's method, which keeps only one of them.
#[derive(Default)]
struct CycleCheck {
    mark: Option<Cursor>,
    steps: u64,
}

impl CycleCheck {
    /// Fails within three times as many steps as there are different cursors.
    fn visit(&mut self, cursor: &Cursor) -> Result<()> {
        if self.mark.as_ref() == Some(cursor) {
            let message =
                "the backend repeats a cursor, and would never end; report this to its author";
            return Err(Error::new(ErrorKind::Internal, message));
        }
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = Some(cursor.clone());
        }
        Ok(())
    }
}
