//! The pool's books: which segments there are, and which of their bytes are free.

use std::{collections::BTreeMap, mem, ops::Range, sync::Arc};

use kvrack_backend::ALIGNMENT;
use kvrack_collections::FreeSpace;

use crate::block::{Block, Segment};

/// All segments share one address space. They lie far apart in it, so their ranges never merge.
pub(crate) fn address(segment: u64, offset: u64) -> u64 {
    segment << 32 | offset
}

/// The bytes that a buffer of `len` takes.
pub(crate) fn padded(len: usize) -> u64 {
    len.max(1).next_multiple_of(ALIGNMENT) as u64
}

#[derive(Default)]
pub(crate) struct Space {
    segments: BTreeMap<u64, Arc<Segment>>,
    free: FreeSpace,
    /// Ranges that are being emptied, and the parts of them that are empty already.
    fenced: Vec<Range<u64>>,
    withheld: Vec<Range<u64>>,
    pub(crate) mapped: u64,
    pub(crate) used: u64,
}

impl Space {
    pub(crate) fn add(&mut self, segment: Segment) {
        self.mapped += segment.mapping.len() as u64;
        self.free.free(segment.addresses());
        self.segments.insert(segment.id, Arc::new(segment));
    }

    pub(crate) fn segment(&self, id: u64) -> Option<Arc<Segment>> {
        self.segments.get(&id).cloned()
    }

    /// Takes out empty segments that add up to `bytes`, if there are as many.
    pub(crate) fn retire(&mut self, bytes: u64) -> Option<Vec<Arc<Segment>>> {
        let (mut retired, mut total) = (Vec::new(), 0);
        for segment in self.segments.values() {
            if total < bytes && self.free.take(segment.addresses()) {
                total += segment.mapping.len() as u64;
                retired.push(segment.clone());
            }
        }
        if total < bytes {
            retired.iter().for_each(|segment| self.free.free(segment.addresses()));
            return None;
        }
        for segment in &retired {
            self.segments.remove(&segment.id);
        }
        self.mapped -= total;
        Some(retired)
    }

    pub(crate) fn allocate(&mut self, len: usize) -> Option<Block> {
        let start = self.free.allocate(padded(len))?;
        let segment = self.segments.get(&(start >> 32))?.clone();
        self.used += padded(len);
        Some(Block { segment, offset: start as u32, len: len as u32 })
    }

    pub(crate) fn release(&mut self, range: Range<u64>) {
        self.used -= range.end - range.start;
        if overlaps(&self.fenced, &range) {
            self.withheld.push(range);
        } else {
            self.free.free(range);
        }
    }

    pub(crate) fn free_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.by_len()
    }

    pub(crate) fn segment_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.segments.values().map(|segment| segment.addresses())
    }

    /// Gives out nothing in `ranges` until [`unfence`](Self::unfence).
    pub(crate) fn fence(&mut self, ranges: &[Range<u64>]) {
        let inside: Vec<_> = self.free.by_len().filter(|free| overlaps(ranges, free)).collect();
        for range in inside {
            self.free.take(range.clone());
            self.withheld.push(range);
        }
        self.fenced.extend_from_slice(ranges);
    }

    pub(crate) fn unfence(&mut self) {
        self.fenced.clear();
        for range in mem::take(&mut self.withheld) {
            self.free.free(range);
        }
    }
}

pub(crate) fn overlaps(ranges: &[Range<u64>], other: &Range<u64>) -> bool {
    ranges.iter().any(|range| range.start < other.end && other.start < range.end)
}
