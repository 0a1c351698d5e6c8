//! Reads or borrows records, checks them, and drops those that fail.

use std::{mem, sync::Arc};

use kvrack_audit::{Audited, Call};
use kvrack_backend::{Backend, BufferMut, Error, ErrorKind, Hint, Key, Read, Reason, Result};
use kvrack_chunk::{Chunk, Codec, Meta, Staging, is_encoded};
use tokio::{
    sync::SetOnce,
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::{
    hub::Hub,
    outage,
    state::State,
    tier::{Access, CALL_BYTES, Outcome, PendingRead, pass_over},
};

/// `None` is a chunk that is not there.
type Checked = Vec<Result<Option<Arc<Chunk>>>>;

/// Gathers neighbouring reads, or loans, from one tier into calls. A call starts when it is full,
/// and when this drops.
pub(crate) struct ReadBatch<'a> {
    hub: &'a Arc<Hub>,
    pending: Vec<Arc<PendingRead>>,
    /// One for each, unless they are loans.
    reads: Vec<Read>,
    bytes: usize,
    started: Vec<JoinHandle<Checked>>,
}

impl<'a> ReadBatch<'a> {
    pub(crate) fn new(hub: &'a Arc<Hub>) -> Self {
        Self { hub, pending: Vec::new(), reads: Vec::new(), bytes: 0, started: Vec::new() }
    }

    /// Adds a read `into` a buffer, which may lie in `staging`, or without a buffer a loan.
    pub(crate) fn add(
        &mut self,
        state: &mut State,
        tier: usize,
        key: Key,
        into: Option<BufferMut>,
        staging: Option<Arc<dyn Staging>>,
    ) -> Arc<PendingRead> {
        let (is_loan, rank) = (into.is_none(), state.index.entries().get(&key));
        if self.pending.last().is_some_and(|last| (last.tier, last.is_loan) != (tier, is_loan))
            || self.bytes >= CALL_BYTES
            || self.pending.len() >= self.hub.tiers[tier].max_batch()
        {
            self.start();
        }
        let record = state.record_key(tier, key);
        let stamp = self.hub.tiers[tier].is_shared().then(|| state.stamps.next());
        let (was_checked, chunk) = (is_loan && rank.checked.contains(tier), SetOnce::new());
        let began = Instant::now();
        let read =
            PendingRead { tier, key, record, staging, is_loan, was_checked, stamp, began, chunk };
        let (read, reads) = (Arc::new(read), &mut state.traffic[tier].reads);
        reads.pending.insert(key, read.clone());
        reads.bytes += into.as_ref().map_or(0, |into| into.len() as u64);
        self.bytes += rank.bytes();
        self.reads.extend(into.map(|into| Read { key: record, into }));
        self.pending.push(read.clone());
        read
    }

    fn start(&mut self) {
        if let Some(tier) = self.pending.first().map(|read| read.tier) {
            let (pending, reads) = (mem::take(&mut self.pending), mem::take(&mut self.reads));
            self.started.push(self.hub.runtime.spawn(call(self.hub.clone(), tier, pending, reads)));
            self.bytes = 0;
        }
    }
}

impl Drop for ReadBatch<'_> {
    fn drop(&mut self) {
        self.start();
    }
}

/// Reads those of these records that the tier should still have, each into its buffer.
pub(crate) async fn read_all(hub: &Arc<Hub>, tier: usize, reads: Vec<Read>) -> Checked {
    let mut batch = ReadBatch::new(hub);
    for Read { key, into } in reads {
        let mut state = hub.state.lock();
        if state.is_written(tier, &key) {
            batch.add(&mut state, tier, key, Some(into), None);
        }
    }
    batch.start();
    let mut results = Vec::new();
    for call in mem::take(&mut batch.started) {
        results.extend(call.await.into_iter().flatten());
    }
    results
}

/// Waits for a read. One from a shared store is given up on as soon as it is clearly slower than
/// reads there have been, since the engine can compute the chunk instead. The read itself goes on.
pub(crate) async fn wait_for(hub: &Hub, read: &PendingRead) -> Option<Arc<Chunk>> {
    let tier = &hub.tiers[read.tier];
    while tier.is_shared() && read.chunk.get().is_none() {
        let deadline = {
            let reads = &mut hub.state.lock().traffic[read.tier].reads;
            let deadline = read.began + reads.pace.allowance(reads.bytes, tier.timeout);
            // It is set under the lock, so the read that ends a stall has not ended yet.
            if deadline <= Instant::now() && read.chunk.get().is_none() {
                reads.is_stalled = true;
                return None;
            }
            deadline
        };
        let _ = timeout_at(deadline, read.chunk.wait()).await;
    }
    read.chunk.wait().await.clone()
}

/// Makes one call, and wakes those who wait for it.
async fn call(
    hub: Arc<Hub>,
    tier: usize,
    pending: Vec<Arc<PendingRead>>,
    reads: Vec<Read>,
) -> Checked {
    let bytes = reads.iter().map(|read| read.into.len() as u64).sum();
    let (asked, audited) = (pending.clone(), hub.tiers[tier].audited.clone());
    let (segments, codec) = (hub.tiers[tier].segments.clone(), hub.tiers[tier].codec.clone());
    let call = hub.tiers[tier].batch(pending.len(), |backend| async move {
        segments.register(reads.iter().map(|read| read.into.segment())).await;
        match reads.is_empty() {
            true => borrow(backend, audited, codec, asked).await,
            false => get(backend, audited, codec, asked, reads, bytes).await,
        }
    });
    let Outcome { result: mut results, time, overdue } = call.await;

    let mut state = hub.state.lock();
    let traffic = &mut state.traffic[tier];
    traffic.counters.reads.add(time);
    traffic.reads.is_stalled = false;
    if results.iter().any(Result::is_ok) {
        traffic.reads.pace.note(time, traffic.reads.bytes);
    }
    outage::judge(&mut state, tier, Access::Read, &results, overdue.is_some());
    for (read, result) in pending.iter().zip(&mut results) {
        let is_cleared = admit(&state, read, result);
        // Otherwise the chunk has left the tier, and what has come in its place did not fail.
        let listed = &mut state.traffic[tier].reads.pending;
        if listed.get(&read.key).is_some_and(|listed| Arc::ptr_eq(listed, read)) {
            listed.remove(&read.key);
            end_read(&mut state, read, result, is_cleared);
        }
        let _ = read.chunk.set(result.clone().ok().flatten());
    }
    state.traffic[tier].reads.bytes -= bytes;
    drop(state);
    count_until_ended(&hub, tier, bytes, overdue);
    results
}

/// A read that has missed its deadline holds its `bytes` of the pool until it ends.
pub(super) fn count_until_ended(
    hub: &Arc<Hub>,
    tier: usize,
    bytes: u64,
    late: Option<JoinHandle<()>>,
) {
    let (Some(call), hub) = (late, hub.clone()) else { return };
    hub.state.lock().traffic[tier].reads.bytes += bytes;
    tokio::spawn(async move {
        let _ = call.await;
        hub.state.lock().traffic[tier].reads.bytes -= bytes;
    });
}

async fn get(
    backend: Arc<dyn Backend>,
    audited: Option<Arc<Audited>>,
    codec: Codec,
    asked: Vec<Arc<PendingRead>>,
    reads: Vec<Read>,
    bytes: u64,
) -> Result<Checked> {
    let (answers, audit) = match audited {
        Some(audited) => with_audit(audited.read(reads).await),
        None => (backend.get(reads).await, None),
    };
    let on_device = asked.iter().any(|read| read.staging.is_some());
    let needs_codec = answers.iter().flatten().flatten().any(|found| is_encoded(&found.header));
    pass_over(bytes, on_device || needs_codec, move || {
        let check = |read: &PendingRead, found| {
            codec.decode((read.record, read.key), found, read.stamp, read.staging.clone())
        };
        check_all(&asked, answers, audit, check)
    })
    .await
}

async fn borrow(
    backend: Arc<dyn Backend>,
    audited: Option<Arc<Audited>>,
    codec: Codec,
    asked: Vec<Arc<PendingRead>>,
) -> Result<Checked> {
    let records: Vec<_> = asked.iter().map(|read| read.record).collect();
    // Advice that fails costs only time.
    let _ = backend.hint(records.clone(), Hint::Prefetch).await;
    let (answers, audit) = match audited {
        Some(audited) => with_audit(audited.loan(records).await),
        None => (backend.borrow(records).await, None),
    };
    // However short a pass over a payload is, a page fault in it may wait for the disk.
    let reads_payload = asked.iter().any(|read| !read.was_checked);
    pass_over(0, reads_payload, move || {
        let check = |read: &PendingRead, it| {
            codec.lent((read.record, read.key), it, read.stamp, read.was_checked)
        };
        check_all(&asked, answers, audit, check)
    })
    .await
}

fn with_audit<T>((answers, audit): (T, Call)) -> (T, Option<Call>) {
    (answers, Some(audit))
}

fn check_all<T>(
    asked: &[Arc<PendingRead>],
    answers: Vec<Result<Option<T>>>,
    audit: Option<Call>,
    check: impl Fn(&PendingRead, T) -> Result<Arc<Chunk>>,
) -> Checked {
    let each = asked.iter().zip(answers);
    let checked: Checked =
        each.map(|(read, it)| it?.map(|it| check(read, it)).transpose()).collect();
    audit.into_iter().for_each(|audit| audit.judge(&checked));
    checked
}

/// Withholds a chunk that a clear has taken, and says whether it did.
fn admit(state: &State, read: &PendingRead, result: &mut Result<Option<Arc<Chunk>>>) -> bool {
    let Ok(Some(chunk)) = result else { return false };
    let (Meta { owner, mut origin, .. }, is_shared) = (chunk.meta.clone(), read.stamp.is_some());
    if state.is_cleared(owner, origin)
        || (is_shared && !state.marks.admits_shared(owner, origin.generation))
    {
        *result = Ok(None);
        return true;
    }
    // A copy of a generation that this host has not heard of would outlast its next clears.
    if is_shared && origin.generation > state.marks.fleet.generation() {
        origin.generation = state.marks.fleet.generation();
        let meta = Meta { origin, ..chunk.meta.clone() };
        *chunk = Chunk::with(meta, chunk.payload.clone(), read.staging.clone());
    }
    false
}

fn end_read(
    state: &mut State,
    read: &PendingRead,
    result: &Result<Option<Arc<Chunk>>>,
    is_cleared: bool,
) {
    let PendingRead { tier, key, .. } = *read;
    let reason = match result {
        _ if is_cleared => Reason::Cleared,
        Ok(Some(_)) => {
            state.traffic[tier].reads.forget(&key);
            state.traffic[tier].shared.note_sound(&key);
            // Another host can replace a shared tier's record, which has no stamp of its own here.
            let lent =
                (read.is_loan && read.stamp.is_none()).then(|| state.index.entries().find(&key));
            if let Some(id) = lent.flatten() {
                state.index.update(id, |rank| rank.checked.insert(tier));
            }
            return;
        }
        Ok(None) => {
            state.traffic[tier].reads.missed.notify_one();
            Reason::Missing
        }
        Err(error) if is_lost(state, tier, key, error) => Reason::Damaged,
        Err(_) => return,
    };
    state.discard(tier, &key, reason);
}

/// Counts a read that has failed, and says whether to give its record up.
pub(crate) fn is_lost(state: &mut State, tier: usize, key: Key, error: &Error) -> bool {
    error.kind() == ErrorKind::Damaged || {
        state.traffic[tier].counters.totals.failed_reads += 1;
        state.readable().contains(tier) && state.traffic[tier].reads.fail(key)
    }
}
