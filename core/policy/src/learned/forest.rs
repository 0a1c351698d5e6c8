//! The cached chunks, as trees of prompts whose leaves can be drawn by lot.

use std::collections::HashMap;

use kvrack_backend::{ChunkId, Parent};

const NONE: u32 = u32::MAX;
const MOST_AWAITED: usize = 1024;
const MOST_CHILDREN: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) print: u32,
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
    /// The place of each id's node. Ids are those of all tiers, so most may have none.
    places: Vec<u32>,
    nodes: Vec<Node>,
    free: Vec<u32>,
    serial: u32,
    /// Chunks that a faster tier has yet to hand down, each with its children and their prints.
    awaited: HashMap<ChunkId, Vec<(ChunkId, u32)>>,
    pub(super) leaves: Vec<ChunkId>,
}

impl Forest {
    pub(super) fn len(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ChunkId> {
        self.nodes.iter().filter(|node| node.id != NONE).map(|node| ChunkId(node.id))
    }

    pub(super) fn node(&mut self, id: ChunkId) -> Option<&mut Node> {
        self.nodes.get_mut(*self.places.get(id.0 as usize)? as usize)
    }

    pub(super) fn is_leaf(&mut self, id: ChunkId) -> bool {
        self.node(id).is_some_and(|node| node.leaf != NONE)
    }

    pub(super) fn insert(&mut self, id: ChunkId, parent: Parent, print: u32, visit: u32) {
        let parent = match parent {
            Parent::Held(parent) => self.places.get(parent.0 as usize).copied().unwrap_or(NONE),
            Parent::Above(parent) => {
                if self.awaited.len() >= MOST_AWAITED {
                    self.awaited.clear();
                }
                let children = self.awaited.entry(parent).or_default();
                children.truncate(MOST_CHILDREN - 1);
                children.push((id, print));
                NONE
            }
            _ => NONE,
        };
        self.serial = self.serial.wrapping_add(1);
        let mut node = Node {
            print,
            visit,
            serial: self.serial,
            worth: 0.0,
            fresh_until: 0,
            id: id.0,
            parent,
            children: 0,
            leaf: NONE,
        };
        if let Some(above) = self.nodes.get_mut(parent as usize) {
            above.children += 1;
            node.share_worth(above);
            self.unlist(parent);
        }
        let place = self.free.pop().unwrap_or_else(|| {
            grow(&mut self.nodes, 1, node);
            self.nodes.len() as u32 - 1
        });
        self.nodes[place as usize] = node;
        let lacking = (id.0 as usize + 1).saturating_sub(self.places.len());
        grow(&mut self.places, lacking, NONE);
        self.places[id.0 as usize] = place;
        for (child, print) in self.awaited.remove(&id).into_iter().flatten() {
            // Ids are reused, so the print says whether it is still that child.
            let is_it =
                |node: &&mut Node| child != id && node.print == print && node.parent == NONE;
            if let Some(child) = self.node(child).filter(is_it) {
                child.parent = place;
                self.nodes[place as usize].children += 1;
            }
        }
        if self.nodes[place as usize].children == 0 {
            self.list(place);
        }
    }

    /// Gives its parent, if that has become a leaf.
    pub(super) fn remove(&mut self, id: ChunkId) -> Option<ChunkId> {
        let node = *self.node(id)?;
        let place = std::mem::replace(&mut self.places[id.0 as usize], NONE);
        self.unlist(place);
        self.nodes[place as usize].id = NONE;
        self.free.extend((node.children == 0).then_some(place));

        let above = self.nodes.get_mut(node.parent as usize)?;
        above.children -= 1;
        above.share_worth(&node);
        match (above.children, above.id) {
            (0, NONE) => self.free.push(node.parent),
            (0, _) => return Some(self.list(node.parent)),
            _ => {}
        }
        None
    }

    fn list(&mut self, place: u32) -> ChunkId {
        let node = &mut self.nodes[place as usize];
        node.leaf = self.leaves.len() as u32;
        self.leaves.push(ChunkId(node.id));
        ChunkId(node.id)
    }

    fn unlist(&mut self, place: u32) {
        let leaf = std::mem::replace(&mut self.nodes[place as usize].leaf, NONE);
        if leaf != NONE {
            self.leaves.swap_remove(leaf as usize);
            if let Some(moved) =
                self.leaves.get(leaf as usize).copied().and_then(|id| self.node(id))
            {
                moved.leaf = leaf;
            }
        }
    }
}

impl Node {
    /// The chunks of one visit are all worth the same.
    fn share_worth(&mut self, other: &Self) {
        if self.visit == other.visit {
            (self.worth, self.fresh_until) = (other.worth, other.fresh_until);
        }
    }
}

/// Takes an eighth more room where `Vec` would take twice as much.
fn grow<T: Clone>(items: &mut Vec<T>, more: usize, value: T) {
    if items.len() + more > items.capacity() {
        items.reserve_exact(more + items.len() / 8);
    }
    items.resize(items.len() + more, value);
}
