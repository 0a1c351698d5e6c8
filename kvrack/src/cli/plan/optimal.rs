//! The most hits that any policy could have: Belady's rule, which gives up what is needed last.
//!
//! A cached chunk stands for the place in the trace at which it is next asked for. Places order
//! chunks by request and then by depth, so a chunk goes before its parent, and hits are prefixes.

use std::{collections::BinaryHeap, mem, ops::Range};

use super::Workload;

/// What the command calls this rule, among the policies.
pub(super) const OPTIMAL: &str = "optimal";
const NEVER: u32 = u32::MAX;

/// For each place in the trace, the next one that has the same chunk.
pub(super) struct Future(Vec<u32>);

impl Future {
    pub(super) fn of(workload: &Workload) -> Self {
        let mut first = vec![NEVER; workload.keys.len()];
        let mut next = vec![NEVER; workload.chunks.len()];
        for (place, chunk) in workload.chunks.iter().enumerate().rev() {
            next[place] = mem::replace(&mut first[*chunk as usize], place as u32);
        }
        Self(next)
    }
}

pub(super) struct Optimal<'a> {
    next: &'a [u32],
    capacity: usize,
    /// Whether the cache holds a chunk for this place.
    awaits: Vec<bool>,
    held: usize,
    /// The places that it holds chunks for, above some that have passed.
    places: BinaryHeap<u32>,
}

impl<'a> Optimal<'a> {
    pub(super) fn new(Future(next): &'a Future, capacity: usize) -> Self {
        Self { next, capacity, awaits: vec![false; next.len()], held: 0, places: [].into() }
    }

    /// Serves the next request, and says how many of its chunks hit.
    pub(super) fn serve(&mut self, request: Range<usize>) -> usize {
        let hits = self.awaits[request.clone()].iter().take_while(|awaits| **awaits).count();
        self.held -= hits;
        for &next in self.next[request.clone()].iter().take_while(|next| **next != NEVER) {
            self.awaits[next as usize] = true;
            self.places.push(next);
            self.held += 1;
        }
        while self.held > self.capacity
            && let Some(farthest) = self.places.pop()
        {
            self.awaits[farthest as usize] = false;
            self.held -= 1;
        }
        if self.places.len() > 2 * self.held {
            self.places.retain(|place| *place as usize >= request.end);
        }
        hits
    }
}
