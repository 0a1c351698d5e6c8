//! The time to live: when each chunk of a tier is due to leave.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use kvrack_backend::{ChunkId, Reason};

use super::State;
use crate::chunk::Stamp;

/// How many chunks leave a tier in one hold of the lock. Lookups pass over those that remain.
const STRIDE: usize = 1024;

/// Times are nanoseconds on the manager's clock.
pub(super) struct Deadlines {
    ttl: Duration,
    by_id: Vec<u64>,
    in_order: BTreeSet<(u64, ChunkId)>,
}

impl Deadlines {
    pub(super) fn new(ttl: Duration) -> Self {
        Self { ttl, by_id: Vec::new(), in_order: BTreeSet::new() }
    }

    /// How long a record with this stamp has left, by the wall clock.
    pub(super) fn left(&self, stamp: Stamp) -> Duration {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.ttl.saturating_sub(now.saturating_sub(Duration::from_nanos(stamp)))
    }

    pub(super) fn renew(&mut self, id: ChunkId, now: Duration) {
        self.set(id, now.saturating_add(self.ttl));
    }

    pub(super) fn set(&mut self, id: ChunkId, deadline: Duration) {
        self.remove(id);
        let at = id.0 as usize;
        self.by_id.resize(self.by_id.len().max(at + 1), 0);
        self.by_id[at] = nanos(deadline);
        self.in_order.insert((nanos(deadline), id));
    }

    pub(super) fn remove(&mut self, id: ChunkId) {
        if let Some(deadline) = self.by_id.get(id.0 as usize) {
            self.in_order.remove(&(*deadline, id));
        }
    }

    /// For a chunk that the tier holds.
    pub(super) fn is_overdue(&self, id: ChunkId, now: Duration) -> bool {
        self.by_id.get(id.0 as usize).is_some_and(|deadline| *deadline <= nanos(now))
    }

    pub(super) fn overdue(&self, now: Duration) -> impl Iterator<Item = ChunkId> {
        self.in_order.range(..=(nanos(now), ChunkId(u32::MAX))).map(|(_, id)| *id)
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl State {
    /// Takes overdue chunks out of a tier, but for leased ones, and says whether more may be left.
    pub(crate) fn drop_overdue(&mut self, tier: usize) -> bool {
        let keys = if self.closed { Vec::new() } else { self.index.overdue(tier, STRIDE) };
        for key in &keys {
            self.discard(tier, *key, Reason::Expired);
        }
        keys.len() == STRIDE
    }

    pub(crate) fn drop_all_overdue(&mut self) {
        for tier in self.index.with_ttl.iter() {
            self.drop_overdue(tier);
        }
    }
}
