//! When each chunk of a tier with a time to live is due to leave.

use std::{collections::BTreeSet, mem, time::Duration};

use kvrack_backend::ChunkId;
use kvrack_collections::SparseArray;

/// The deadline of a chunk whose time does not run.
const NEVER: u64 = u64::MAX;

/// Times are nanoseconds on the policies' clock.
pub(crate) struct Deadlines {
    pub(crate) ttl: Duration,
    by_id: SparseArray<u64>,
    in_order: BTreeSet<(u64, ChunkId)>,
}

impl Deadlines {
    pub(crate) fn new(ttl: Duration) -> Self {
        Self { ttl, by_id: SparseArray::default(), in_order: BTreeSet::new() }
    }

    /// Starts the time of a chunk that has this `age` already.
    pub(crate) fn start(&mut self, id: ChunkId, now: Duration, age: Duration) {
        if self.by_id[id.0] == NEVER {
            return;
        }
        self.remove(id);
        self.by_id[id.0] = nanos(now.saturating_add(self.ttl.saturating_sub(age)));
        self.in_order.insert((self.by_id[id.0], id));
    }

    /// Stops a chunk's time until it is [removed](Self::remove).
    pub(crate) fn suspend(&mut self, id: ChunkId) {
        self.remove(id);
        self.by_id[id.0] = NEVER;
    }

    pub(crate) fn remove(&mut self, id: ChunkId) {
        self.in_order.remove(&(mem::take(&mut self.by_id[id.0]), id));
    }

    /// For a chunk that the tier holds.
    pub(crate) fn is_overdue(&self, id: ChunkId, now: Duration) -> bool {
        self.by_id[id.0] <= nanos(now)
    }

    /// How much of its time a chunk that the tier holds has used up.
    pub(crate) fn age(&self, id: ChunkId, now: Duration) -> Duration {
        self.ttl.saturating_sub(Duration::from_nanos(self.by_id[id.0]).saturating_sub(now))
    }

    pub(crate) fn overdue(&self, now: Duration) -> impl Iterator<Item = ChunkId> {
        self.in_order.range(..=(nanos(now), ChunkId(u32::MAX))).map(|(_, id)| *id)
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
