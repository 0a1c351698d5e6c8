//! The time to live: when each chunk of a tier is due to leave.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use kvrack_backend::{ChunkId, Key, Reason};

use super::Index;
use crate::{
    chunk::Stamp,
    state::{STRIDE, State},
};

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

impl Index {
    /// Starts a chunk's time to live in a tier again, if it is there.
    pub(crate) fn stored_again(&mut self, tier: usize, key: &Key) {
        if self.with_ttl.contains(tier)
            && let Some(id) = self.id_in(tier, key)
            && let Some(deadlines) = &mut self.shelves[tier].deadlines
        {
            deadlines.renew(id, self.clock.now());
        }
    }

    /// Starts the time to live of these chunks again, wherever it has not run out.
    pub(super) fn keep_alive(&mut self, ids: &[ChunkId]) {
        for tier in self.with_ttl.iter() {
            let Some(deadlines) = &mut self.shelves[tier].deadlines else { continue };
            let now = self.clock.now();
            for id in ids {
                let is_held = self.entries.at(id.0).is_some_and(|it| it.1.holders.contains(tier));
                if is_held && !deadlines.is_overdue(*id, now) {
                    deadlines.renew(*id, now);
                }
            }
        }
    }

    pub(crate) fn is_overdue(&self, tier: usize, key: &Key) -> bool {
        let held = self.shelves[tier].deadlines.as_ref().zip(self.id_in(tier, key));
        held.is_some_and(|(deadlines, id)| deadlines.is_overdue(id, self.clock.now()))
    }

    /// Up to `count` chunks that have outlived a tier's `ttl` and have no lease.
    fn overdue(&mut self, tier: usize, count: usize) -> Vec<Key> {
        self.expire_leases();
        let ids = self.shelves[tier].deadlines.iter().flat_map(|it| it.overdue(self.clock.now()));
        let free = ids.filter_map(|id| self.entries.at(id.0)).filter(|it| it.1.leases == 0);
        free.map(|(key, _)| Key::new(*key)).take(count).collect()
    }
}

impl State {
    /// Takes overdue chunks out of a tier, but for leased ones, and says whether more may be left.
    /// Lookups pass over those that are.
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
