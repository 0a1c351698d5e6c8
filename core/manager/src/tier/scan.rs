//! Goes through all of a backend's records: to list them, or to remove some.

use std::sync::Arc;

use kvrack_backend::{Backend, Cursor, Error, ErrorKind, Key, KeyFilter, Listing, Purged, Result};
use kvrack_chunk::{Described, MARKS_KEY, Meta, Stored, Unreadable};
use kvrack_collections::KeyMap;

use super::handle::{PROBE_KEY, Tier};

#[derive(Default)]
pub(crate) struct Scanned {
    pub(crate) records: KeyMap<(Meta, Stored)>,
    /// The names of the records that are of no use, and how many of those are damaged.
    pub(crate) useless: Vec<Key>,
    pub(crate) damaged: u64,
    /// The length of the record of marks, if there is one.
    pub(crate) marks_len: Option<usize>,
}

/// Reads the headers of a tier's records. It fails if the config cannot read what the tier holds.
pub(crate) async fn scan(tier: &Tier) -> Result<Scanned> {
    let (mut found, mut unsealed, mut is_sealed) = (Scanned::default(), 0, false);
    list(tier, |Listing { key: name, header, len }| {
        match tier.codec.describe(name, None, &header, len) {
            _ if name == PROBE_KEY => found.useless.push(name),
            Err(Unreadable::UnknownKey) => return Err(tier.lacks_key()),
            // The marks are sealed last, so from then on a plain record is not the store's own.
            marks if name == MARKS_KEY => (is_sealed, found.marks_len) = (marks.is_ok(), Some(len)),
            Ok(Described { meta, stored, .. }) => match found.records.id(meta.key.as_bytes()) {
                // A migration was stopped between the new record and the removal of the old one.
                Some(_) => found.useless.push(name),
                None => _ = found.records.insert(*meta.key.as_bytes(), (meta, stored)),
            },
            Err(Unreadable::Invalid(error))
                if error.kind() != ErrorKind::Damaged && !tier.codec.seals() =>
            {
                return Err(error);
            }
            Err(why) => {
                unsealed += u64::from(why == Unreadable::Unsealed);
                found.damaged += 1;
                found.useless.push(name);
            }
        }
        Ok(())
    })
    .await?;
    if unsealed > 0 && !is_sealed {
        let command = &tier.migrate_command;
        let message = format!(
            "it holds {unsealed} chunks that are not encrypted; run `{command}` to encrypt them, or \
             `{command} --clear` to erase them"
        );
        return Err(Error::new(ErrorKind::Incompatible, message));
    }
    Ok(found)
}

/// Shows `see` each of a tier's records.
pub(crate) async fn list(tier: &Tier, mut see: impl FnMut(Listing) -> Result<()>) -> Result<()> {
    let (mut next, mut cycle) = (Some(Cursor::default()), CycleCheck::default());
    while let Some(cursor) = next {
        cycle.visit(&cursor)?;
        let page = tier.call(|backend| async move { backend.scan(cursor).await }).await.result?;
        page.listings.into_iter().try_for_each(&mut see)?;
        next = page.next;
    }
    Ok(())
}

/// Removes every record that `filter` matches, and counts them. Each step has the tier's deadline.
pub(crate) async fn purge(tier: &Tier, filter: KeyFilter) -> Result<u64> {
    let (mut next, mut scans, mut count) = (Some(Cursor::default()), false, 0);
    let (mut cycle, max_batch) = (CycleCheck::default(), tier.max_batch());
    while let Some(cursor) = next.clone() {
        cycle.visit(&cursor)?;
        let step = tier.call(|backend| async move {
            match scans {
                true => scan_and_remove(backend, filter, cursor, max_batch).await,
                false => backend.purge(filter, cursor).await,
            }
        });
        match step.await.result.inspect(|step| count += step.count) {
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
    Ok(count)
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
