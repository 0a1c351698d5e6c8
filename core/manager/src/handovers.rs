//! The chunks that RAM keeps for another engine to load, and those that it must not keep for long.
//!
//! Nobody tells a prefiller that its decoder is done, or will never come. So both end with time.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Duration,
};

use kvrack_backend::{ChunkId, Key};
use kvrack_index::Index;

/// How long a chunk that was stored for a handover is safe from eviction.
const PIN_TIME: Duration = Duration::from_secs(30);
/// How long a chunk of a transient namespace is kept.
const TRANSIENT_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Handovers {
    /// By the order in which they were last pinned, each with its deadline and the bytes of all its ranks.
    pinned: BTreeMap<u64, (Duration, ChunkId, u64)>,
    /// Each chunk's place among those.
    places: HashMap<ChunkId, u64>,
    next_place: u64,
    pinned_bytes: u64,
    /// The most bytes that are pinned. Past it the oldest pins end early.
    pub(crate) limit: u64,
    /// The earliest deadline first.
    transient: VecDeque<(Duration, Key)>,
}

impl Handovers {
    pub(crate) fn pin(&mut self, index: &mut Index, id: ChunkId) {
        let ranks = index.entries().ranks(id);
        let longest = ranks.iter().map(|rank| rank.bytes()).max().unwrap_or(0);
        let bytes = (longest * ranks.len()) as u64;
        let earlier = self.places.insert(id, self.next_place);
        match earlier.and_then(|place| self.pinned.remove(&place)) {
            Some((.., bytes)) => self.pinned_bytes -= bytes,
            None => index.add_lease(id),
        }
        self.pinned.insert(self.next_place, (index.now().real + PIN_TIME, id, bytes));
        self.next_place += 1;
        self.pinned_bytes += bytes;
        self.end_pins(index);
    }

    /// Ends the pins that are due or over the limit.
    pub(crate) fn end_pins(&mut self, index: &mut Index) {
        while let Some(oldest) = self.pinned.first_entry()
            && (oldest.get().0 <= index.now().real || self.pinned_bytes > self.limit)
        {
            let (_, id, bytes) = oldest.remove();
            self.places.remove(&id);
            self.pinned_bytes -= bytes;
            index.end_lease(id);
        }
    }

    pub(crate) fn add_transient(&mut self, key: Key, now: Duration) {
        self.transient.push_back((now + TRANSIENT_TIME, key));
    }

    /// The chunks that are pinned, the oldest pin first.
    pub(crate) fn pinned(&self) -> impl Iterator<Item = ChunkId> {
        self.pinned.values().map(|(_, id, _)| *id)
    }

    /// Each transient rank with the time that it has left, the shortest first.
    pub(crate) fn transient(&self, now: Duration) -> impl Iterator<Item = (Duration, Key)> {
        self.transient.iter().map(move |(until, key)| (until.saturating_sub(now), *key))
    }

    /// Adds what [`transient`](Self::transient) has given in another manager, in that order.
    pub(crate) fn resume_transient(&mut self, key: Key, now: Duration, left: Duration) {
        self.transient.push_back((now + left.min(TRANSIENT_TIME), key));
    }

    /// The next transient rank whose time has run out. It may have left the index already.
    pub(crate) fn pop_expired(&mut self, now: Duration) -> Option<Key> {
        self.transient.pop_front_if(|(until, _)| *until <= now).map(|(_, key)| key)
    }
}
