//! `lru`, `fifo` and `mru`: one list, with the latest at its front.

use std::time::Duration;

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Parent, Reason};

use super::{lineage::Lineage, list::List};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    /// A chunk always stands behind its parent, so a prompt is evicted from its end and what
    /// survives of it is a prefix.
    Lru,
    Fifo,
    Mru,
}

pub(super) struct Ordered {
    order: Order,
    list: List,
    lineage: Lineage,
    /// `mru` spares it, or a full tier would never take another chunk.
    newest: Option<ChunkId>,
}

impl Ordered {
    pub(super) fn new(order: Order) -> Self {
        Self { order, list: List::default(), lineage: Lineage::default(), newest: None }
    }

    fn move_to_front(&mut self, id: &ChunkId) {
        self.list.remove(*id);
        self.list.push_front(*id);
    }
}

impl EvictionPolicy for Ordered {
    fn insert(&mut self, chunk: &Candidate, _: Duration) {
        self.newest = Some(chunk.id);
        let was_awaited = self.lineage.insert(chunk);
        match (self.order, chunk.parent) {
            // Its children went to the front, so the head of their prompt must pass them.
            (Order::Lru, Parent::Held(parent)) if was_awaited => {
                self.list.push_front(chunk.id);
                self.lineage.up_from(parent).iter().for_each(|id| self.move_to_front(id));
            }
            (Order::Lru, Parent::Held(parent)) => self.list.insert_behind(parent, chunk.id),
            (Order::Lru, Parent::Absent) => self.list.push_back(chunk.id),
            _ => self.list.push_front(chunk.id),
        }
    }

    fn restore(&mut self, chunk: &Candidate, _: Duration) {
        self.lineage.insert(chunk);
        self.list.push_back(chunk.id);
    }

    fn touch(&mut self, chain: &[ChunkId], _: Duration) {
        match self.order {
            Order::Lru => chain.iter().rev().for_each(|id| self.move_to_front(id)),
            Order::Mru => chain.iter().for_each(|id| self.move_to_front(id)),
            Order::Fifo => {}
        }
    }

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        match self.order {
            Order::Lru | Order::Fifo => {
                let victim = self.list.back_to_front().find(|id| evictable(*id))?;
                // Those behind it are in use. Left there, every eviction would walk past them.
                while let Some(in_use) = self.list.back().filter(|id| *id != victim) {
                    self.move_to_front(&in_use);
                }
                Some(victim)
            }
            Order::Mru => (self.list.front_to_back().filter(|id| Some(*id) != self.newest))
                .chain(self.newest)
                .find(|id| evictable(*id)),
        }
    }

    fn remove(&mut self, id: ChunkId, _: Reason, _: Duration) {
        self.newest.take_if(|newest| *newest == id);
        self.lineage.remove(id);
        self.list.remove(id);
    }
}
