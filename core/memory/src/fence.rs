//! Makes one long run out of scattered free space, by choosing which buffers should move.
//!
//! Evicting until a long run happens to come free would empty a cache of small chunks.

use std::{ops::Range, sync::Arc};

use kvrack_backend::Buffer;

use crate::{
    Pool,
    block::address,
    pool::Shared,
    space::{overlaps, padded},
};

/// Looking at this many buffers takes about as long as clearing one run.
const PIECES_A_RUN: usize = 1024;
const MOST_RUNS: usize = 64;

/// A part of the pool from which no buffer is given out until this drops. A pool has one at a time.
pub struct Fence {
    pool: Arc<Shared>,
    ranges: Vec<Range<u64>>,
}

/// A free range, or a buffer that can move at the cost of copying it.
struct Piece {
    range: Range<u64>,
    cost: u64,
}

impl Pool {
    /// Fences off the part that gives room for `len` bytes with the least moving, if there is one
    /// that holds only buffers from `movable`. Once its buffers are dropped, and then the fence,
    /// there is that room.
    ///
    /// Going through many buffers takes longer than moving a few. So among those it fences off room
    /// for several such buffers at once, up to half of what is free.
    pub fn fence<'a>(
        &self,
        len: usize,
        movable: impl IntoIterator<Item = &'a Buffer>,
    ) -> Option<Fence> {
        let len = padded(len);
        // Moving a buffer that is as long would need the very room that is being made.
        let mut pieces: Vec<_> = (movable.into_iter().filter_map(addresses))
            .map(|range| Piece { cost: range.end - range.start, range })
            .filter(|piece| piece.cost < len)
            .collect();
        let (segments, unmapped) = {
            let space = &self.0.state.lock().space;
            pieces.retain(|piece| !space.is_leaving(piece.range.start >> 32));
            pieces.extend(space.free_ranges().map(|range| Piece { range, cost: 0 }));
            (space.staying().map(|segment| segment.addresses()).collect(), space.unmapped())
        };
        pieces.sort_unstable_by_key(|piece| piece.range.start);
        let free = pieces.iter().filter(|it| it.cost == 0).map(|it| it.range.end - it.range.start);
        let count = (pieces.len() / PIECES_A_RUN).min((free.sum::<u64>() / 2 / len) as usize);
        let mut ranges = cheapest_runs(&pieces, len, count.clamp(1, MOST_RUNS));
        if ranges.is_empty() {
            ranges = cheapest_segments(&pieces, segments, len.saturating_sub(unmapped))?;
        }
        self.0.state.lock().space.fence(&ranges);
        Some(Fence { pool: self.0.clone(), ranges })
    }
}

impl Fence {
    /// Whether `buffer` is one of those that have to go.
    pub fn encloses(&self, buffer: &Buffer) -> bool {
        addresses(buffer).is_some_and(|range| overlaps(&self.ranges, &range))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.pool.state.lock().space.unfence();
        self.pool.changed.notify_waiters();
    }
}

fn addresses(buffer: &Buffer) -> Option<Range<u64>> {
    let start = buffer.placement().map(|at| address(at.segment, at.offset))?;
    Some(start..start + padded(buffer.len()))
}

/// Up to `count` runs that do not overlap, each of adjoining pieces that are at least `len` long.
fn cheapest_runs(pieces: &[Piece], len: u64, count: usize) -> Vec<Range<u64>> {
    let mut candidates = Vec::new();
    for run in pieces.chunk_by(|a, b| a.range.end == b.range.start) {
        let (mut first, mut cost) = (0, 0);
        for last in run {
            cost += last.cost;
            while first < run.len() && run[first].range.start + len <= last.range.end {
                candidates.push(Piece { range: run[first].range.start..last.range.end, cost });
                cost -= run[first].cost;
                first += 1;
            }
        }
    }
    candidates.sort_by_key(|run| run.cost);
    let mut runs = Vec::new();
    for Piece { range, .. } in candidates {
        if runs.len() < count && !overlaps(&runs, &range) {
            runs.push(range);
        }
    }
    runs
}

/// Whole segments that add up to `bytes`, and can then make way for a longer one.
fn cheapest_segments(
    pieces: &[Piece],
    segments: Vec<Range<u64>>,
    bytes: u64,
) -> Option<Vec<Range<u64>>> {
    let mut whole: Vec<_> = (pieces.chunk_by(|a, b| a.range.end == b.range.start))
        .map(|run| Piece {
            range: run[0].range.start..run[run.len() - 1].range.end,
            cost: run.iter().map(|piece| piece.cost).sum(),
        })
        .filter(|run| segments.contains(&run.range))
        .collect();
    whole.sort_unstable_by_key(|segment| segment.cost);
    let mut total = 0;
    let last = whole.iter().position(|segment| {
        total += segment.range.end - segment.range.start;
        total >= bytes
    })?;
    Some(whole.into_iter().take(last + 1).map(|segment| segment.range).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cheapest_runs_come_first_and_never_overlap() {
        let piece = |(at, cost)| Piece { range: at..at + 1, cost };
        let pieces: Vec<_> = (0..).zip([1, 1, 1, 0, 1, 1, 0, 0, 1]).map(piece).collect();
        assert_eq!(cheapest_runs(&pieces, 2, 3), [6..8, 2..4, 0..2]);
        assert_eq!(cheapest_runs(&pieces, 10, 3), []);
    }
}
