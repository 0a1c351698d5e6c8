//! What a manager, its leases, its stores and its tasks share.

use std::{
    iter,
    path::PathBuf,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Key, Result};
use kvrack_lock::Mutex;
use kvrack_memory::Pool;
use tokio::{
    runtime::Handle,
    sync::{Notify, SetOnce, oneshot},
    time::Instant,
};

use crate::{
    state::{STRIDE, State, TierSet},
    tier::Tier,
};

pub(crate) struct Hub {
    pub(crate) pool: Pool,
    /// Runs all I/O, so that none depends on the runtime of whoever asked for it.
    pub(crate) runtime: Handle,
    pub(crate) opened: Instant,
    /// The fastest first.
    pub(crate) tiers: Arc<[Tier]>,
    /// It is never held across an `await`, and is taken before the pool's own lock.
    pub(crate) state: Mutex<State>,
    /// Told when a write has ended, which may have made room in its queue and in the pool.
    pub(crate) progress: Notify,
    /// Told when a lease has ended, so that its chunks can make room in the pool. Every lookup does
    /// that, so it must not wake those who wait for a queue.
    pub(crate) released: Notify,
    pub(crate) closing: SetOnce<()>,
    /// Held by whoever evicts or moves chunks to make room in the pool.
    pub(crate) making_room: tokio::sync::Mutex<()>,
    /// The files of the marks, held while they are written.
    pub(crate) mark_files: tokio::sync::Mutex<Vec<PathBuf>>,
    /// The bytes that one load may read ahead, and that one tier may be reading ahead for all.
    pub(crate) window: u64,
    /// What the pool has beyond the tiers that keep its buffers.
    pub(crate) staging: u64,
    /// By tier.
    pub(crate) resizing: Vec<Resizing>,
    /// Held by whoever changes the pool's capacity or empties its leaving segments.
    pub(crate) resizing_pool: tokio::sync::Mutex<()>,
    /// What each tier is growing to, or 0. It is taken before `state`.
    pub(crate) growing: Mutex<Vec<u64>>,
    /// Counts the puts that have cached a chunk in a segment that was leaving the pool already.
    pub(crate) stragglers: AtomicU64,
}

/// Orders the resizes of one tier.
pub(crate) struct Resizing {
    /// Held for as long as the caller of a resize waits.
    pub(crate) caller: tokio::sync::Mutex<()>,
    /// Held by whoever works on a resize.
    pub(crate) turn: Arc<tokio::sync::Mutex<Turn>>,
}

pub(crate) struct Turn {
    /// The capacity that the backend has agreed to.
    pub(crate) agreed: u64,
    /// The number of the latest resize, which alone may go on.
    pub(crate) generation: u64,
}

impl Resizing {
    fn of(tier: &Tier) -> Self {
        let turn = Turn { agreed: tier.capacity(), generation: 0 };
        Self { caller: tokio::sync::Mutex::new(()), turn: Arc::new(turn.into()) }
    }
}

impl Hub {
    pub(crate) fn new(
        pool: Pool,
        staging: u64,
        mut state: State,
        mark_files: Vec<PathBuf>,
    ) -> Self {
        let tiers = state.tiers.clone();
        let window = (staging / 2).max(1);
        state.fit_lanes(window);
        Self {
            pool,
            runtime: Handle::current(),
            opened: Instant::now(),
            staging,
            resizing: tiers.iter().map(Resizing::of).collect(),
            resizing_pool: tokio::sync::Mutex::new(()),
            growing: Mutex::new(vec![0; tiers.len()]),
            stragglers: AtomicU64::new(0),
            tiers,
            state: Mutex::new(state),
            progress: Notify::new(),
            released: Notify::new(),
            closing: SetOnce::new(),
            making_room: tokio::sync::Mutex::new(()),
            mark_files: tokio::sync::Mutex::new(mark_files),
            window,
        }
    }

    pub(crate) fn tiers_where(&self, test: impl Fn(&Tier) -> bool) -> TierSet {
        (0..self.tiers.len()).filter(|tier| test(&self.tiers[*tier])).collect()
    }

    pub(crate) fn all_tiers(&self) -> TierSet {
        TierSet::above(self.tiers.len())
    }

    /// The key and the length of each chunk of a tier. It takes the lock for a stride at a time, so
    /// it may miss a chunk that comes meanwhile, and give one that has gone.
    pub(crate) fn chunks_in(&self, tier: usize) -> impl Iterator<Item = (Key, usize)> {
        let mut next = Some(0);
        let strides = iter::from_fn(move || {
            let stride: Vec<_> = self.state.lock().index.chunks_from(next?).take(STRIDE).collect();
            next = stride.get(STRIDE - 1).map(|(id, ..)| id + 1);
            Some(stride)
        });
        let held = strides.flatten().filter(move |(_, _, holders, _)| holders.contains(tier));
        held.map(|(_, key, _, len)| (key, len as usize))
    }

    /// The longest wait for room: by then every call that holds some has met its own deadline.
    pub(crate) fn patience(&self) -> Duration {
        self.tiers.iter().map(|tier| tier.timeout).max().unwrap_or_default()
    }

    /// Queues a flush of each of `tiers`. The future gives their results, by tier.
    pub(crate) fn queue_flushes(
        &self,
        state: &mut State,
        tiers: TierSet,
    ) -> impl Future<Output = Vec<(usize, Result<()>)>> + use<> {
        let mut replies = Vec::new();
        for tier in tiers.iter() {
            let (reply, answer) = oneshot::channel();
            if state.closed {
                drop(reply);
            } else if state.ready.contains(tier) {
                state.retry_leftovers(tier, usize::MAX);
                state.lanes[tier].queue.flush(reply);
            } else {
                let _ = reply.send(Err(state.unavailable(tier)));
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

    /// Waits until `tiers` have done, or given up, all that is queued for them now.
    pub(crate) async fn settle(&self, tiers: TierSet) {
        let flushes = self.queue_flushes(&mut self.state.lock(), tiers);
        flushes.await;
    }

    pub(crate) fn begin_closing(&self, state: &mut State) {
        state.close();
        let _ = self.closing.set(());
        self.progress.notify_waiters();
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the storage manager is closed")
}
