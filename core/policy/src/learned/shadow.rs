//! What `lru` would hold in the same tier: the chunks of the latest visits, as many as fit.
//!
//! A visit is named by how many have come after it.

use super::window::Window;

/// The most visits by which the edge moves at a time. It catches up with later requests.
const MOST_STEPS: usize = 4096;

#[derive(Default)]
pub(super) struct Shadow {
    /// For each visit, its chunks that have had no later one. The latest is last.
    live: Window<u32>,
    /// How many of the latest visits fit whole, and their chunks.
    visits: u32,
    chunks: usize,
    /// The share of the visit before those that fits too.
    partial: f32,
}

impl Shadow {
    /// The share of a visit's chunks that `lru` would hold.
    pub(super) fn share_of(&self, behind: u32) -> f32 {
        if behind == self.visits { self.partial } else { f32::from(behind < self.visits) }
    }

    /// Whether it knows where `lru` would evict. If not, that is before the oldest visit.
    pub(super) fn is_full(&self) -> bool {
        (self.visits as usize) < self.live.len()
    }

    /// Adds the latest visit, and keeps at `most` so many.
    pub(super) fn push(&mut self, chunks: usize, most: usize) {
        if self.live.len() >= most && !self.is_full() && self.visits > 0 {
            self.drop_oldest();
        }
        self.live.push(0, most);
        self.visits += 1;
        self.add(0, chunks);
    }

    pub(super) fn add(&mut self, behind: u32, chunks: usize) {
        self.change(behind, |live| live.saturating_add(chunks as u32));
    }

    /// One of a visit's chunks is used again.
    pub(super) fn take_one(&mut self, behind: u32) {
        self.change(behind, |live| live.saturating_sub(1));
    }

    /// Moves the edge to where a tier of this many chunks has it.
    pub(super) fn fit(&mut self, capacity: usize) {
        for _ in 0..MOST_STEPS {
            match self.live(self.visits) {
                _ if self.chunks > capacity => self.drop_oldest(),
                Some(more) if self.chunks + more <= capacity => {
                    (self.visits, self.chunks) = (self.visits + 1, self.chunks + more);
                }
                more => {
                    let room = (capacity - self.chunks) as f32;
                    self.partial = more.map_or(0.0, |more| room / more as f32);
                    return;
                }
            }
        }
    }

    fn drop_oldest(&mut self) {
        self.visits -= 1;
        self.chunks -= self.live(self.visits).unwrap_or(0);
    }

    fn change(&mut self, behind: u32, change: impl Fn(u32) -> u32) {
        let Some(live) = self.position(behind).and_then(|at| self.live.get_mut(at)) else { return };
        let old = std::mem::replace(live, change(*live));
        if behind < self.visits {
            self.chunks = self.chunks + *live as usize - old as usize;
        }
    }

    fn live(&self, behind: u32) -> Option<usize> {
        self.live.get(self.position(behind)?).map(|live| *live as usize)
    }

    fn position(&self, behind: u32) -> Option<usize> {
        self.live.len().checked_sub(behind as usize + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_the_latest_chunks_and_a_reuse_makes_room_for_older_ones() {
        let mut shadow = Shadow::default();
        [4, 4, 2].into_iter().for_each(|chunks| shadow.push(chunks, 3));
        shadow.fit(7);
        assert_eq!([0, 1, 2, 3].map(|behind| shadow.share_of(behind)), [1.0, 1.0, 0.25, 0.0]);
        (0..3).for_each(|_| shadow.take_one(1));
        shadow.fit(7);
        assert_eq!((shadow.share_of(2), shadow.is_full()), (1.0, false));
        shadow.push(1, 3);
        assert_eq!(shadow.chunks, 4);
    }
}
