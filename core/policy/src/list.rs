//! A doubly linked list of chunk ids, at eight bytes each.

use std::iter;

use kvrack_backend::ChunkId;
use kvrack_collections::SparseArray;

#[derive(Clone, Copy, Default)]
struct Node {
    ahead: u32,
    behind: u32,
}

/// A ring through node 0, which stands for both ends. Chunk `n` has node `n + 1`.
#[derive(Default)]
pub(super) struct List(SparseArray<Node>);

impl List {
    pub(super) fn push_front(&mut self, id: ChunkId) {
        self.link(0, id);
    }

    pub(super) fn push_back(&mut self, id: ChunkId) {
        self.link(self.0[0].ahead, id);
    }

    pub(super) fn insert_behind(&mut self, other: ChunkId, id: ChunkId) {
        self.link(other.0 + 1, id);
    }

    #[inline]
    pub(super) fn remove(&mut self, id: ChunkId) {
        let Node { ahead, behind } = self.0[id.0 + 1];
        self.0[ahead].behind = behind;
        self.0[behind].ahead = ahead;
    }

    pub(super) fn back(&self) -> Option<ChunkId> {
        self.back_to_front().next()
    }

    pub(super) fn front_to_back(&self) -> impl Iterator<Item = ChunkId> {
        self.walk(|node| node.behind)
    }

    pub(super) fn back_to_front(&self) -> impl Iterator<Item = ChunkId> {
        self.walk(|node| node.ahead)
    }

    fn walk(&self, step: fn(Node) -> u32) -> impl Iterator<Item = ChunkId> {
        let mut at = 0;
        iter::from_fn(move || {
            at = step(self.0[at]);
            at.checked_sub(1).map(ChunkId)
        })
    }

    #[inline]
    fn link(&mut self, ahead: u32, id: ChunkId) {
        let (node, behind) = (id.0 + 1, self.0[ahead].behind);
        self.0[node] = Node { ahead, behind };
        self.0[ahead].behind = node;
        self.0[behind].ahead = node;
    }
}
