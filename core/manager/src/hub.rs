//! What a manager, its leases, its stores and its tasks share.

use std::{
    collections::BTreeMap,
    iter,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Release},
    },
    time::Duration,
};

use kvrack_backend::{Buffer, ChunkId, Header, Result};
use kvrack_chunk::Meta;
use kvrack_index::{RankId, TierSet};
use kvrack_memory::Pool;
use tokio::{
    runtime::Handle,
    sync::{self, Notify, SetOnce, oneshot},
};

use crate::{
    lock::StateLock,
    marks::Marks,
    outage,
    policy_files::PolicyFile,
    state::{BATCH, State, closed},
    tier::Tier,
};

pub(crate) struct Hub {
    pub(crate) pool: Pool,
    /// Runs all I/O, so that none depends on the runtime of whoever asked for it.
    pub(crate) runtime: Handle,
    /// The fastest first.
    pub(crate) tiers: Arc<[Tier]>,
    /// It is never held across an `await`, and is taken before the pool's own lock.
    pub(crate) state: StateLock,
    /// Told when a write has ended, which may have made room in its queue and in the pool.
    pub(crate) progress: Notify,
    /// Told when a lease has ended, so that its chunks can make room in the pool. Every lookup does
    /// that, so it must not wake those who wait for a queue.
    pub(crate) released: Notify,
    pub(crate) closing: SetOnce<()>,
    /// Held by whoever evicts or moves chunks to make room in the pool.
    pub(crate) making_room: sync::Mutex<()>,
    /// Held by whoever copies chunks from a local tier to a slower one.
    pub(crate) repairing: Arc<sync::Mutex<()>>,
    /// The files of the marks, held while they are written.
    pub(crate) mark_files: sync::Mutex<Vec<PathBuf>>,
    /// By tier, the marks in its own store, held while they are read or written.
    pub(crate) stored_marks: Vec<sync::Mutex<StoredMarks>>,
    /// The tiers whose policies are saved, each with its file and what was last written to that.
    pub(crate) policy_files: sync::Mutex<Vec<(usize, PolicyFile, Vec<u8>)>>,
    /// Told when the marks have changed.
    pub(crate) marked: Notify,
    /// The bytes that one load may read ahead, and that one tier may be reading ahead for all.
    pub(crate) window: u64,
    /// What the pool has beyond the RAM tiers.
    pub(crate) staging: u64,
    /// Counts the chunks that may have been cached in a segment that was leaving the pool already.
    pub(crate) late_arrivals: AtomicU64,
}

/// By each of the tier's names, the marks that were last read or written, with their header.
pub(crate) type StoredMarks = BTreeMap<u8, (Header, Arc<Marks>)>;

impl Hub {
    pub(crate) fn new(
        pool: Pool,
        staging: u64,
        tiers: Arc<[Tier]>,
        state: StateLock,
        mark_files: Vec<PathBuf>,
    ) -> Self {
        let window = (staging / 2).max(1);
        state.lock().size_queues(window);
        Self {
            pool,
            runtime: Handle::current(),
            stored_marks: tiers.iter().map(|_| Default::default()).collect(),
            marked: Notify::new(),
            policy_files: Default::default(),
            tiers,
            state,
            progress: Notify::new(),
            released: Notify::new(),
            closing: SetOnce::new(),
            making_room: sync::Mutex::new(()),
            repairing: Arc::default(),
            mark_files: sync::Mutex::new(mark_files),
            window,
            staging,
            late_arrivals: AtomicU64::new(0),
        }
    }

    pub(crate) fn all_tiers(&self) -> TierSet {
        TierSet::above(self.tiers.len())
    }

    pub(crate) fn tiers_where(&self, test: impl Fn(&Tier) -> bool) -> TierSet {
        self.all_tiers().filter(|tier| test(&self.tiers[tier]))
    }

    /// The longest wait for room: by then every call that holds some has met its own deadline.
    pub(crate) fn longest_timeout(&self) -> Duration {
        self.tiers.iter().map(|tier| tier.timeout).max().unwrap_or_default()
    }

    pub(crate) fn marks(&self) -> Arc<Marks> {
        self.state.lock().marks.clone()
    }

    /// Replaces the marks, unless they are no longer the `old` ones.
    pub(crate) fn swap_marks(&self, old: &Arc<Marks>, new: Marks) -> bool {
        let (latest, mut state) = (new.latest_stamp(), self.state.lock());
        let is_current = Arc::ptr_eq(&state.marks, old);
        if is_current {
            state.marks = new.into();
            state.stamps.saw(latest);
            self.marked.notify_waiters();
        }
        is_current
    }

    /// Call it after a RAM tier was offered this buffer, so that a shrink of the pool looks for it.
    pub(crate) fn note_cached(&self, payload: &Buffer) {
        if self.pool.is_leaving(payload) {
            self.late_arrivals.fetch_add(1, Release);
        }
    }

    /// What `select` gives for the ranks of all chunks, a batch for each hold of the lock. So it may
    /// miss a chunk that comes meanwhile, and give one that has gone.
    pub(crate) fn walk<T>(
        &self,
        mut select: impl FnMut(&mut State, RankId) -> Option<T>,
    ) -> impl Iterator<Item = Vec<T>> {
        let mut next = 0;
        iter::from_fn(move || {
            let (mut state, mut found, mut seen) = (self.state.lock(), Vec::new(), 0);
            while seen < BATCH && next < state.index.entries().end() {
                let ranks = state.index.entries().rank_ids(ChunkId(next));
                found.extend(ranks.inspect(|_| seen += 1).filter_map(|id| select(&mut state, id)));
                (next, seen) = (next + 1, seen + 1);
            }
            (seen > 0).then_some(found)
        })
    }

    /// Describes each record of a tier, with no origin, as [`walk`](Self::walk) finds them.
    pub(crate) fn records_in(&self, tier: usize) -> impl Iterator<Item = Meta> {
        let describe = move |state: &mut State, id| {
            let entries = state.index.entries();
            entries.rank(id).holders().contains(tier).then(|| entries.describe(id))?
        };
        self.walk(describe).flatten()
    }

    /// Queues a flush of each of `tiers`, which also waits `for_debts`, or else only for what is in
    /// the queue. The future gives their results, by tier.
    pub(crate) fn queue_flushes(
        &self,
        state: &mut State,
        tiers: TierSet,
        for_debts: bool,
    ) -> impl Future<Output = Vec<(usize, Result<()>)>> + use<> {
        let mut replies = Vec::new();
        for tier in (tiers - state.ram()).filter(|tier| !self.tiers[tier].read_only).iter() {
            let (reply, answer) = oneshot::channel();
            if let Err(error) = state.check_open() {
                let _ = reply.send(Err(error));
            } else if !state.writable().contains(tier) {
                let _ = reply.send(Err(outage::unavailable(state, tier)));
            } else {
                state.retry_leftovers(tier, usize::MAX);
                let traffic = &mut state.traffic[tier];
                match for_debts && traffic.debts.ranks > 0 {
                    true => traffic.debts.hold_flush(reply),
                    false => traffic.queue.flush(reply),
                }
            }
            replies.push((tier, answer));
        }
        async {
            let mut results = Vec::new();
            for (tier, answer) in replies {
                results.push((tier, answer.await.unwrap_or_else(|_| Err(closed()))));
            }
            results
        }
    }

    /// Waits until `tiers` have done, or given up, all that is in their queues now.
    pub(crate) async fn settle(&self, tiers: TierSet) {
        let flushes = self.queue_flushes(&mut self.state.lock(), tiers, false);
        flushes.await;
    }

    pub(crate) fn begin_closing(&self, state: &mut State) {
        state.close();
        let _ = self.closing.set(());
        self.progress.notify_waiters();
    }
}
