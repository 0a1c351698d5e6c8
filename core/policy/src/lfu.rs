//! `lfu`: the chunk with the fewest hits goes first, and of those the one unused for longest.

use std::{collections::BTreeMap, time::Duration};

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Reason};
use kvrack_collections::SparseArray;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    hits: u32,
    last_use: i64,
}

#[derive(Default)]
pub(super) struct Lfu {
    by_rank: BTreeMap<Rank, ChunkId>,
    ranks: SparseArray<Rank>,
    uses: i64,
    /// It is spared, or a tier whose chunks all had a hit would never take another.
    newest: Option<ChunkId>,
}

impl Lfu {
    /// `direction` is 1 for a use after all others, and -1 for one before them.
    fn rank(&mut self, id: ChunkId, hits: u32, direction: i64) {
        self.uses += 1;
        let rank = Rank { hits, last_use: self.uses * direction };
        self.ranks[id.0] = rank;
        self.by_rank.insert(rank, id);
    }
}

impl EvictionPolicy for Lfu {
    fn insert(&mut self, chunk: &Candidate, _: Duration) {
        self.newest = Some(chunk.id);
        self.rank(chunk.id, 0, 1);
    }

    fn restore(&mut self, chunk: &Candidate, _: Duration) {
        self.rank(chunk.id, 0, -1);
    }

    fn touch(&mut self, chain: &[ChunkId], _: Duration) {
        for id in chain.iter().rev() {
            let old = self.ranks[id.0];
            self.by_rank.remove(&old);
            self.rank(*id, old.hits.saturating_add(1), 1);
        }
    }

    fn extend(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        let others = self.by_rank.values().copied().filter(|id| Some(*id) != self.newest);
        others.chain(self.newest).find(|id| evictable(*id))
    }

    fn remove(&mut self, id: ChunkId, _: Reason, _: Duration) {
        self.newest.take_if(|newest| *newest == id);
        self.by_rank.remove(&self.ranks[id.0]);
    }
}
