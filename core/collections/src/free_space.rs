//! A best-fit allocator of ranges.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

/// The free ranges of some address space. Neighbours merge, and ranges in use cost no memory.
///
/// Sizes are exact. An allocator with size classes could not give a freed chunk's hole to the
/// next chunk of the same size, which is nearly all that a full cache does.
#[derive(Default)]
pub struct FreeSpace {
    end_by_start: BTreeMap<u64, u64>,
    by_len: BTreeSet<(u64, u64)>,
    total: u64,
}

impl FreeSpace {
    /// The sum of all free ranges.
    pub fn total(&self) -> u64 {
        self.total
    }

    /// The free ranges, the shortest first.
    pub fn by_len(&self) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.by_len.iter().map(|&(len, start)| start..start + len)
    }

    /// The free ranges that have at least `len`, the shortest first.
    pub fn at_least(&self, len: u64) -> impl Iterator<Item = Range<u64>> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The whole free ranges that have a part in `range`, the lowest first.
    pub fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let around = self.last_from(range.start).filter(|free| range.start < free.end);
        let from = around.map_or(range.start, |free| free.start);
        self.end_by_start.range(from..range.end).map(|(&start, &end)| start..end)
    }

    /// Takes `len` from the start of the shortest range that has as much, and gives that start.
    pub fn allocate(&mut self, len: u64) -> Option<u64> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        self.take(start..start + len).then_some(start)
    }

    /// Takes exactly `range`, if all of it is free.
    pub fn take(&mut self, range: Range<u64>) -> bool {
        let Some(around) = self.last_from(range.start).filter(|free| range.end <= free.end) else {
            return false;
        };
        self.unlink(&around);
        self.link(around.start..range.start);
        self.link(range.end..around.end);
        true
    }

    /// Adds `range`, no part of which may be free already.
    pub fn free(&mut self, mut range: Range<u64>) {
        if let Some(before) = self.last_from(range.start).filter(|free| free.end == range.start) {
            self.unlink(&before);
            range.start = before.start;
        }
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.unlink(&(range.end..end));
            range.end = end;
        }
        self.link(range);
    }

    /// The last free range that starts at or before `position`.
    fn last_from(&self, position: u64) -> Option<Range<u64>> {
        self.end_by_start.range(..=position).next_back().map(|(&start, &end)| start..end)
    }

    fn link(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_len.insert((range.end - range.start, range.start));
            self.total += range.end - range.start;
        }
    }

    fn unlink(&mut self, range: &Range<u64>) {
        self.end_by_start.remove(&range.start);
        self.by_len.remove(&(range.end - range.start, range.start));
        self.total -= range.end - range.start;
    }
}

#[cfg(test)]
mod tests {
    use super::FreeSpace;

    #[test]
    fn never_overlaps_and_fails_only_when_no_run_is_long_enough() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut space, mut used, mut held) = (FreeSpace::default(), [false; 200], Vec::new());
        space.free(0..200);
        for _ in 0..5000 {
            let len = random.usize(1..30);
            if let Some(start) = space.allocate(len as u64) {
                let cells = &mut used[start as usize..][..len];
                assert!(!cells.contains(&true));
                cells.fill(true);
                held.push(start..start + len as u64);
            } else {
                assert!(used.windows(len).all(|run| run.contains(&true)));
                let range = held.swap_remove(random.usize(..held.len()));
                used[range.start as usize..range.end as usize].fill(false);
                space.free(range);
            }
            assert_eq!(space.total(), used.iter().filter(|used| !**used).count() as u64);
        }
    }
}
