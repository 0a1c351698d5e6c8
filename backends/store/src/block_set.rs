//! A set of block numbers, kept as ranges.

use std::{collections::BTreeMap, ops::Range};

/// Unlike `FreeSpace`, it takes ranges that overlap those that it has, or that it lacks in part.
#[derive(Default)]
pub(crate) struct BlockSet {
    /// No two ranges overlap or adjoin.
    end_by_start: BTreeMap<u64, u64>,
}

impl BlockSet {
    pub(crate) fn is_empty(&self) -> bool {
        self.end_by_start.is_empty()
    }

    /// The lowest first.
    pub(crate) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.end_by_start.iter().map(|(&start, &end)| start..end)
    }

    pub(crate) fn insert(&mut self, mut blocks: Range<u64>) {
        if blocks.is_empty() {
            return;
        }
        while let Some(other) = self.last_in(0..blocks.end + 1).filter(|it| it.end >= blocks.start)
        {
            self.end_by_start.remove(&other.start);
            blocks = blocks.start.min(other.start)..blocks.end.max(other.end);
        }
        self.end_by_start.insert(blocks.start, blocks.end);
    }

    pub(crate) fn remove(&mut self, blocks: &Range<u64>) {
        if blocks.is_empty() {
            return;
        }
        while let Some(other) = self.last_in(0..blocks.end).filter(|it| it.end > blocks.start) {
            self.end_by_start.remove(&other.start);
            let rests = [other.start..blocks.start, blocks.end..other.end];
            let rests = rests.into_iter().filter(|rest| !rest.is_empty());
            self.end_by_start.extend(rests.map(|rest| (rest.start, rest.end)));
        }
    }

    /// The last range that starts in `starts`.
    fn last_in(&self, starts: Range<u64>) -> Option<Range<u64>> {
        self.end_by_start.range(starts).next_back().map(|(&start, &end)| start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_bitmap_for_any_three_changes() {
        let ranges: Vec<_> =
            (0..6).flat_map(|start| (start..7).map(move |end| start..end)).collect();
        let changes: Vec<_> = ranges.iter().flat_map(|it| [(it, true), (it, false)]).collect();
        let count = changes.len();
        for case in 0..count.pow(3) {
            let (mut set, mut bits) = (BlockSet::default(), [false; 7]);
            for (range, is_in) in [1, count, count * count].map(|it| changes[case / it % count]) {
                if is_in {
                    set.insert(range.clone())
                } else {
                    set.remove(range)
                }
                bits[range.start as usize..range.end as usize].fill(is_in);
            }
            assert!(set.ranges().flatten().eq((0..7).filter(|block| bits[*block as usize])));
            assert!(set.ranges().zip(set.ranges().skip(1)).all(|(a, b)| a.end < b.start));
        }
    }
}
