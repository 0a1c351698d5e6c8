//! The cached chunks, as trees of prompts whose leaves can be sampled.

use std::collections::HashMap;

use kvrack_backend::{ChunkId, Parent};
use kvrack_collections::{PagedVec, SparseArray};

const NONE: u32 = u32::MAX;
const MOST_AWAITED: usize = 1024;
const MOST_CHILDREN: usize = 16;

#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) fingerprint: u32,
    /// The number of its last visit.
    pub(super) visit: u32,
    /// Rises from one chunk to the next that enters.
    pub(super) serial: u32,
    /// What it is worth, and until when that need not be worked out again.
    pub(super) worth: f32,
    pub(super) fresh_until: u64,
    /// `NONE` once it has left. It stays for as long as it has children.
    id: u32,
    parent: u32,
    children: u32,
    /// Its place among the leaves.
    leaf: u32,
}

#[derive(Default)]
pub(super) struct Forest {
    /// One more than the place of each id's node, or 0. Ids are those of all tiers, so most may
    /// have none.
    places: SparseArray<u32>,
    nodes: PagedVec<Node>,
    free: PagedVec<u32>,
    serial: u32,
    /// Chunks that a faster tier has yet to demote, each with its children and their fingerprints.
    awaited: HashMap<ChunkId, Vec<(ChunkId, u32)>>,
    pub(super) leaves: PagedVec<u32>,
}

impl Forest {
    pub(super) fn len(&self) -> usize {
        (self.nodes.len() - self.free.len()) as usize
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ChunkId> {
        self.nodes.iter().filter(|node| node.id != NONE).map(|node| ChunkId(node.id))
    }

    pub(super) fn node(&mut self, id: ChunkId) -> Option<&mut Node> {
        self.nodes.get_mut(self.place_of(id))
    }

    fn place_of(&self, id: ChunkId) -> u32 {
        self.places[id.0].checked_sub(1).unwrap_or(NONE)
    }

    pub(super) fn is_leaf(&mut self, id: ChunkId) -> bool {
        self.node(id).is_some_and(|node| node.leaf != NONE)
    }

    pub(super) fn insert(&mut self, id: ChunkId, parent: Parent, fingerprint: u32, visit: u32) {
        let parent = match parent {
            Parent::Held(parent) => self.place_of(parent),
            Parent::Above(parent) => {
                if self.awaited.len() >= MOST_AWAITED {
                    self.awaited.clear();
                }
                let children = self.awaited.entry(parent).or_default();
                children.truncate(MOST_CHILDREN - 1);
                children.push((id, fingerprint));
                NONE
            }
            _ => NONE,
        };
        self.serial = self.serial.wrapping_add(1);
        let mut node = Node {
            fingerprint,
            visit,
            serial: self.serial,
            worth: 0.0,
            fresh_until: 0,
            id: id.0,
            parent,
            children: 0,
            leaf: NONE,
        };
        if let Some(above) = self.nodes.get_mut(parent) {
            above.children += 1;
            node.share_worth(above);
            self.unlist(parent);
        }
        let place = self.free.pop().unwrap_or_else(|| self.nodes.push(node));
        for (child, fingerprint) in self.awaited.remove(&id).into_iter().flatten() {
            // Ids are reused, so the fingerprint says whether it is still that child.
            let is_it = |node: &&mut Node| node.fingerprint == fingerprint && node.parent == NONE;
            if let Some(child) = self.node(child).filter(is_it) {
                child.parent = place;
                node.children += 1;
            }
        }
        self.places[id.0] = place + 1;
        self.nodes.get_mut(place).into_iter().for_each(|vacant| *vacant = node);
        if node.children == 0 {
            self.list(place);
        }
    }

    /// Gives its parent, if that has become a leaf.
    pub(super) fn remove(&mut self, id: ChunkId) -> Option<ChunkId> {
        let (node, place) = (*self.node(id)?, self.place_of(id));
        self.unlist(place);
        self.node(id)?.id = NONE;
        self.places[id.0] = 0;
        if node.children == 0 {
            self.free.push(place);
        }

        let above = self.nodes.get_mut(node.parent)?;
        above.children -= 1;
        above.share_worth(&node);
        match (above.children, above.id) {
            (0, NONE) => _ = self.free.push(node.parent),
            (0, _) => return self.list(node.parent),
            _ => {}
        }
        None
    }

    fn list(&mut self, place: u32) -> Option<ChunkId> {
        let node = self.nodes.get_mut(place)?;
        node.leaf = self.leaves.push(node.id);
        Some(ChunkId(node.id))
    }

    /// The last leaf takes its place in the list.
    fn unlist(&mut self, place: u32) -> Option<()> {
        let leaf = std::mem::replace(&mut self.nodes.get_mut(place)?.leaf, NONE);
        let last = (leaf != NONE).then(|| self.leaves.pop())??;
        *self.leaves.get_mut(leaf)? = last;
        self.node(ChunkId(last))?.leaf = leaf;
        Some(())
    }
}

impl Node {
    pub(super) fn has_parent(&self) -> bool {
        self.parent != NONE
    }

    /// The chunks of one visit are all worth the same.
    fn share_worth(&mut self, other: &Self) {
        if self.visit == other.visit {
            (self.worth, self.fresh_until) = (other.worth, other.fresh_until);
        }
    }
}
