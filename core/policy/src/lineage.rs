//! Each chunk's parent, at four bytes each, for a tier that gets children before their parents.

use std::{collections::HashSet, iter};

use kvrack_backend::{Candidate, ChunkId, Parent};
use kvrack_collections::SparseArray;

#[derive(Default)]
pub(super) struct Lineage {
    /// By id, one more than the parent's id, or 0 if the chunk is not held. A chunk with no parent
    /// names itself.
    parents: SparseArray<u32>,
    /// The chunks of a faster tier that have a child here.
    awaited: HashSet<ChunkId>,
}

impl Lineage {
    /// Says whether a child has come before the chunk.
    pub(super) fn insert(&mut self, chunk: &Candidate) -> bool {
        self.parents[chunk.id.0] = 1 + match chunk.parent {
            Parent::Held(parent) => parent.0,
            Parent::Above(parent) => {
                self.awaited.insert(parent);
                parent.0
            }
            _ => chunk.id.0,
        };
        self.awaited.remove(&chunk.id)
    }

    pub(super) fn remove(&mut self, id: ChunkId) {
        self.parents[id.0] = 0;
    }

    /// A chunk, its parent and so on, as far as the tier holds them.
    pub(super) fn up_from(&self, id: ChunkId) -> Vec<ChunkId> {
        let parent = |id: &ChunkId| self.parents[id.0].checked_sub(1).map(ChunkId);
        // The id of a parent that has left may have gone to any chunk, even to a descendant.
        let mut seen = HashSet::new();
        let is_new = |id: &ChunkId| parent(id).is_some() && seen.insert(*id);
        iter::successors(Some(id), parent).take_while(is_new).collect()
    }
}
