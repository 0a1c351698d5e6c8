//! Borrows records where they lie, and checks each the first time.

use std::sync::Arc;

use kvrack_backend::{Hint, Key, Record, Result};

use super::{Flight, Outcome, blocking, reader::land, timed};
use crate::{chunk::Chunk, hub::Hub};

/// Borrows a batch, and wakes those who wait for it.
pub(super) async fn borrow(hub: Arc<Hub>, tier: usize, loans: Vec<(Key, Arc<Flight>)>) {
    let records: Vec<_> = loans.iter().map(|(_, flight)| flight.record).collect();
    let (asked, audited) = (loans.clone(), hub.tiers[tier].audited.clone());
    let call = hub.tiers[tier].batch(loans.len(), |backend| async move {
        // Advice that fails costs only time.
        let _ = backend.hint(records.clone(), Hint::Prefetch).await;
        let (answers, audit) = match audited {
            Some(audited) => {
                let (answers, audit) = audited.loan(records).await;
                (answers, Some(audit))
            }
            None => (backend.borrow(records).await, None),
        };
        let reads_payload = asked.iter().any(|(_, flight)| !flight.was_checked);
        let check = move || {
            let check = |((key, flight), lent): ((_, Arc<Flight>), Result<Option<Record>>)| {
                lent?.map(|it| Chunk::lent(key, it, flight.stamp, flight.was_checked)).transpose()
            };
            let checked: Vec<_> = asked.into_iter().zip(answers).map(check).collect();
            if let Some(audit) = audit {
                audit.judge(&checked);
            }
            checked
        };
        // However short the pass is, a page fault in it may wait for the disk.
        if reads_payload { blocking(check).await } else { Ok(check()) }
    });
    let (Outcome { result: mut results, overdue }, time) = timed(call).await;
    let mut state = hub.state.lock();
    state.lanes[tier].reads.add(time);
    land(&mut state, tier, loans, &mut results, overdue.is_some());
}
