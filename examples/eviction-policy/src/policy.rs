//! Gives up the chunk with the fewest hits. Counts never age, so it suits a steady set of prompts.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use kvrack::backend::{Candidate, ChunkId, EvictionPolicy, Parent, Reason};

/// The least goes first. A chunk has no more hits than its parent and lies deeper, so a prompt loses
/// its end before its start, without which the rest would be of no use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    hits: u64,
    depth: Reverse<u32>,
    since: Duration,
    id: ChunkId,
}

#[derive(Default)]
pub struct FewestHits {
    ranks: HashMap<ChunkId, Rank>,
    order: BTreeSet<Rank>,
}

impl EvictionPolicy for FewestHits {
    fn insert(&mut self, chunk: &Candidate, now: Duration) {
        let depth = match chunk.parent {
            Parent::Held(parent) => self.ranks.get(&parent).map_or(0, |rank| rank.depth.0 + 1),
            _ => 0,
        };
        let rank = Rank { hits: 0, depth: Reverse(depth), since: now, id: chunk.id };
        self.ranks.insert(chunk.id, rank);
        self.order.insert(rank);
    }

    fn touch(&mut self, chain: &[ChunkId], _now: Duration) {
        for id in chain {
            let Some(rank) = self.ranks.get_mut(id) else { continue };
            self.order.remove(rank);
            rank.hits += 1;
            self.order.insert(*rank);
        }
    }

    /// A store is no hit.
    fn extend(&mut self, _chain: &[ChunkId], _now: Duration) {}

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, _now: Duration) -> Option<ChunkId> {
        self.order.iter().map(|rank| rank.id).find(|id| evictable(*id))
    }

    fn remove(&mut self, id: ChunkId, _reason: Reason, _now: Duration) {
        if let Some(rank) = self.ranks.remove(&id) {
            self.order.remove(&rank);
        }
    }
}
