//! Reads records, checks them, and drops those that fail.

use std::sync::Arc;

use kvrack_backend::{Error, ErrorKind, Key, Read, Reason, Result};
use tokio::sync::SetOnce;

use super::{Outcome, pass_over, timed};
use crate::{
    chunk::{Chunk, Stamp},
    hub::Hub,
    service::Staging,
    state::{STRIKES, State},
};

/// One read of one chunk, for all who wait for it. It goes on when they leave.
pub(crate) struct Flight {
    pub(crate) tier: usize,
    /// The device memory that it reads into, where only loads for that device can join it.
    pub(crate) staging: Option<Arc<dyn Staging>>,
    /// Whether it borrows the record, which only a load that borrows has a use for.
    pub(crate) is_loan: bool,
    /// Whether an earlier loan has checked the payload.
    pub(super) was_checked: bool,
    /// The record's key in the backend.
    pub(super) record: Key,
    /// Takes the place of another host's stamp, which says nothing about the clears of this one.
    pub(super) stamp: Option<Stamp>,
    pub(crate) chunk: SetOnce<Option<Arc<Chunk>>>,
}

impl Flight {
    /// Lists a read, which the caller must then pass to [`fly`].
    pub(crate) fn book(
        state: &mut State,
        tier: usize,
        read: Read,
        staging: Option<Arc<dyn Staging>>,
    ) -> (Read, Arc<Self>) {
        state.lanes[tier].reading += read.into.len() as u64;
        let flight = Self::list(state, tier, read.key, staging, false);
        (read, flight)
    }

    /// Lists a loan, which the caller must then pass to [`borrow`](super::loans::borrow).
    pub(super) fn book_loan(state: &mut State, tier: usize, key: Key) -> Arc<Self> {
        Self::list(state, tier, key, None, true)
    }

    fn list(
        state: &mut State,
        tier: usize,
        key: Key,
        staging: Option<Arc<dyn Staging>>,
        is_loan: bool,
    ) -> Arc<Self> {
        let record = state.record_key(tier, key);
        let stamp = state.tiers[tier].is_shared().then(|| state.stamps.next());
        let was_checked = is_loan && state.lanes[tier].checked.contains(&key);
        let chunk = SetOnce::new();
        let flight = Arc::new(Self { tier, staging, is_loan, was_checked, record, stamp, chunk });
        state.lanes[tier].flights.insert(key, flight.clone());
        flight
    }
}

/// Reads a batch, and wakes those who wait for it. `None` is a chunk that is not there.
pub(crate) async fn fly(
    hub: Arc<Hub>,
    tier: usize,
    batch: Vec<(Read, Arc<Flight>)>,
) -> Vec<Result<Option<Arc<Chunk>>>> {
    let (mut reads, flights): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
    let keys: Vec<_> = reads.iter().map(|read| read.key).collect();
    let bytes = reads.iter().map(|read| read.into.len() as u64).sum();
    reads.iter_mut().zip(&flights).for_each(|(read, flight)| read.key = flight.record);
    let asked: Vec<_> = keys.iter().copied().zip(flights.clone()).collect();
    let on_device = flights.iter().any(|flight| flight.staging.is_some());
    let segments = hub.tiers[tier].segments.clone();
    let audited = hub.tiers[tier].audited.clone();
    let read = hub.tiers[tier].batch(keys.len(), |backend| async move {
        segments.register(reads.iter().map(|read| read.into.segment())).await;
        let (answers, audit) = match audited {
            Some(audited) => {
                let (answers, audit) = audited.read(reads).await;
                (answers, Some(audit))
            }
            None => (backend.get(reads).await, None),
        };
        let check = move || {
            let check = |((key, flight), found): ((_, Arc<Flight>), Result<Option<_>>)| {
                found?
                    .map(|found| Chunk::check(key, found, flight.stamp, flight.staging.clone()))
                    .transpose()
            };
            let checked: Vec<_> = asked.into_iter().zip(answers).map(check).collect();
            if let Some(audit) = audit {
                audit.judge(&checked);
            }
            checked
        };
        pass_over(bytes, on_device, check).await
    });
    let (Outcome { result: mut results, overdue }, time) = timed(read).await;

    let mut state = hub.state.lock();
    state.lanes[tier].reads.add(time);
    land(&mut state, tier, keys.into_iter().zip(flights), &mut results, overdue.is_some());
    match overdue {
        None => state.lanes[tier].reading -= bytes,
        Some(call) => {
            let hub = hub.clone();
            tokio::spawn(async move {
                let _ = call.await;
                hub.state.lock().lanes[tier].reading -= bytes;
            });
        }
    }
    results
}

/// Takes in the results of one call, and gives them to those who wait.
pub(super) fn land(
    state: &mut State,
    tier: usize,
    flights: impl IntoIterator<Item = (Key, Arc<Flight>)>,
    results: &mut [Result<Option<Arc<Chunk>>>],
    overdue: bool,
) {
    state.judge(tier, results, overdue);
    for ((key, flight), result) in flights.into_iter().zip(results) {
        // Otherwise the chunk has left the tier, and what has come in its place did not fail.
        let lane = &mut state.lanes[tier];
        if lane.flights.get(&key).is_some_and(|listed| Arc::ptr_eq(listed, &flight)) {
            lane.flights.remove(&key);
            // Another host can replace a shared tier's record at any time.
            if flight.is_loan && !state.tiers[tier].is_shared() && matches!(result, Ok(Some(_))) {
                lane.checked.insert(key);
            }
            settle(state, tier, key, result);
        }
        let _ = flight.chunk.set(result.clone().ok().flatten());
    }
}

fn settle(state: &mut State, tier: usize, key: Key, result: &mut Result<Option<Arc<Chunk>>>) {
    let reason = match result {
        Ok(Some(chunk)) if state.marks.voids(chunk.meta.owner, chunk.meta.stamp) => {
            *result = Ok(None);
            Reason::Cleared
        }
        Ok(Some(_)) => {
            state.lanes[tier].read_failures.remove(&key);
            state.lanes[tier].known.trust(&key);
            return;
        }
        Ok(None) => Reason::Missing,
        Err(error) if is_lost(state, tier, key, error) => Reason::Damaged,
        Err(_) => return,
    };
    state.discard(tier, key, reason);
}

/// An outage must not cost a tier its chunks, and a bad sector must not keep a chunk from being
/// stored again. So a chunk is given up once it has failed more often than it takes to bypass a
/// tier, and the tier has not been.
pub(crate) fn is_lost(state: &mut State, tier: usize, key: Key, error: &Error) -> bool {
    if error.kind() == ErrorKind::Damaged {
        return true;
    }
    let counts = state.ready.contains(tier);
    let lane = &mut state.lanes[tier];
    lane.totals.failed_reads += 1;
    counts && {
        let failures = lane.read_failures.entry(key).or_default();
        *failures = failures.saturating_add(1);
        *failures > STRIKES
    }
}
