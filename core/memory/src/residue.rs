//! Which bytes of the pool may still hold what a buffer once held. It only keeps the books.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
};

use crate::block::address;

/// The unit in which free memory is dirty or clean, and in which a wipe takes it out of use.
const GRANULE: u64 = 1 << 20;
/// A batch from the quarantine ends once it has this many bytes. So it has at most 1,024 buffers.
const BATCH: u64 = 4 << 20;
/// The most threads that zero the quarantine, and the most that zero free memory.
pub(crate) const THREADS: usize = 4;
/// Each further thread starts when this much more is in quarantine.
const BACKLOG_PER_THREAD: u64 = 256 << 20;

/// For each segment, the granules in which a buffer has been released since they were last wiped.
#[derive(Default)]
pub(crate) struct DirtyMap(BTreeMap<u64, Box<[bool]>>);

impl DirtyMap {
    /// A new segment is all zeros.
    pub(crate) fn add(&mut self, segment: u64, len: u64) {
        self.0.insert(segment, vec![false; len.div_ceil(GRANULE) as usize].into());
    }

    pub(crate) fn remove(&mut self, segment: u64) {
        self.0.remove(&segment);
    }

    pub(crate) fn mark(&mut self, range: &Range<u64>) {
        self.granules(range).fill(true);
    }

    pub(crate) fn touches(&mut self, range: &Range<u64>) -> bool {
        self.granules(range).contains(&true)
    }

    /// The segments that have a dirty granule.
    pub(crate) fn segments(&self) -> Vec<u64> {
        self.0.iter().filter(|(_, dirty)| dirty.contains(&true)).map(|(id, _)| *id).collect()
    }

    /// Counts as clean the first dirty granule from the address `from` to the end of its segment.
    pub(crate) fn take_next(&mut self, from: u64) -> Option<Range<u64>> {
        let (segment, first) = (from >> 32, (offset(from) / GRANULE) as usize);
        let granules = self.0.get_mut(&segment)?.iter_mut().enumerate();
        let (number, dirty) = granules.skip(first).find(|(_, dirty)| **dirty)?;
        *dirty = false;
        let start = address(segment, number as u64 * GRANULE);
        Some(start..start + GRANULE)
    }

    fn granules(&mut self, range: &Range<u64>) -> &mut [bool] {
        let (first, end) = (offset(range.start) / GRANULE, offset(range.end).div_ceil(GRANULE));
        let granules = self.0.get_mut(&(range.start >> 32));
        granules.and_then(|all| all.get_mut(first as usize..end as usize)).unwrap_or_default()
    }
}

fn offset(address: u64) -> u64 {
    address & u64::from(u32::MAX)
}

/// Released buffers that must be zeroed before they are free. They are numbered as they arrive.
#[derive(Default)]
pub(crate) struct Quarantine {
    waiting: VecDeque<Range<u64>>,
    /// The number of the first that waits.
    next: u64,
    /// The first number of each batch that is being zeroed.
    in_progress: BTreeSet<u64>,
    /// Of those that wait, and of those that are being zeroed.
    bytes: u64,
    threads: usize,
}

/// Buffers that one thread zeroes in one go.
pub(crate) struct Batch {
    first: u64,
    pub(crate) ranges: Vec<Range<u64>>,
}

impl Quarantine {
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Says whether the caller must start a thread, which ends with [`leave`](Self::leave).
    pub(crate) fn push(&mut self, range: Range<u64>) -> bool {
        self.bytes += range.end - range.start;
        self.waiting.push_back(range);
        let needs_thread =
            self.threads < THREADS && self.bytes > self.threads as u64 * BACKLOG_PER_THREAD;
        self.threads += usize::from(needs_thread);
        needs_thread
    }

    /// Lets a thread end, unless a buffer waits.
    pub(crate) fn leave(&mut self) -> bool {
        let may_leave = self.waiting.is_empty();
        if may_leave {
            self.threads -= 1;
            self.waiting = VecDeque::new();
        }
        may_leave
    }

    pub(crate) fn take_batch(&mut self) -> Option<Batch> {
        let (mut ranges, mut bytes) = (Vec::new(), 0);
        while let Some(range) = self.waiting.pop_front_if(|_| bytes < BATCH) {
            bytes += range.end - range.start;
            ranges.push(range);
        }
        if ranges.is_empty() {
            return None;
        }
        let first = self.next;
        self.next += ranges.len() as u64;
        self.in_progress.insert(first);
        Some(Batch { first, ranges })
    }

    pub(crate) fn finish(&mut self, batch: &Batch) {
        self.in_progress.remove(&batch.first);
        self.bytes -= batch.ranges.iter().map(|range| range.end - range.start).sum::<u64>();
    }

    /// How many buffers have ever arrived.
    pub(crate) fn arrived(&self) -> u64 {
        self.next + self.waiting.len() as u64
    }

    /// Every buffer with a lower number than this has been zeroed.
    pub(crate) fn zeroed(&self) -> u64 {
        self.in_progress.first().copied().unwrap_or(self.next)
    }
}
