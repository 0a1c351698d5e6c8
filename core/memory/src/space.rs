//! The pool's books: which segments there are, and which of their bytes are free.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
    sync::{Arc, Weak},
};

use kvrack_backend::{ALIGNMENT, MAX_PAYLOAD};
use kvrack_collections::FreeSpace;

use crate::{
    block::{Block, Segment},
    elastic::{PageBudget, Pages},
    residue::{Batch, DirtyMap, Quarantine},
};

/// Segments are about this share of the capacity: few enough for a file descriptor each, and small
/// enough that a lightly used pool takes little.
pub(crate) const SEGMENTS: u64 = 64;
pub(crate) const MAX_SEGMENT: u64 = MAX_PAYLOAD as u64;

/// The most free ranges that one look for those of a node goes through, from each end.
const MOST_SEARCHED: usize = 256;

/// The bytes that a buffer of `len` takes.
pub(crate) fn padded(len: usize) -> u64 {
    len.max(1).next_multiple_of(ALIGNMENT) as u64
}

pub(crate) struct Space {
    /// Its limit is the capacity.
    budget: PageBudget,
    segments: BTreeMap<u64, Arc<Segment>>,
    /// Each segment's part of the budget. One that has none is leaving, and gives out nothing more.
    pages: BTreeMap<u64, Pages>,
    free: FreeSpace,
    /// Ranges that are being emptied, and the parts of them that are empty already.
    fenced: Vec<Range<u64>>,
    withheld: Vec<Range<u64>>,
    /// The empty parts of the segments that are leaving.
    vacated: FreeSpace,
    /// With the buffers in quarantine.
    pub(crate) used: u64,
    dirty: DirtyMap,
    /// The granules whose free parts are being zeroed. They stay in the lists above, since a range
    /// that is cut in two would put later buffers at odd offsets, where fewer of them fit.
    zeroing: Vec<Range<u64>>,
    pub(crate) is_being_wiped: bool,
    /// The starts of the buffers that go into quarantine when they are released.
    marked: BTreeSet<u64>,
    pub(crate) quarantine: Quarantine,
    /// Segments that have been taken out, and may still have their pages.
    taken_out: Vec<Weak<Segment>>,
    /// While the pool is frozen, the buffers that have dropped. Another process may be using them.
    deferred: Option<Vec<Range<u64>>>,
}

/// A segment, one of its granules, and the free parts of that.
type Zeroing = (Arc<Segment>, Range<u64>, Vec<Range<u64>>);

impl Space {
    pub(crate) fn new(budget: PageBudget) -> Self {
        let (segments, pages, free, fenced, withheld, vacated, used) = Default::default();
        let (dirty, zeroing, is_being_wiped, marked, quarantine, taken_out) = Default::default();
        Self {
            budget,
            segments,
            pages,
            free,
            fenced,
            withheld,
            vacated,
            used,
            dirty,
            zeroing,
            is_being_wiped,
            marked,
            quarantine,
            taken_out,
            deferred: None,
        }
    }

    pub(crate) fn add(&mut self, segment: Segment, pages: Pages) {
        self.free.free(segment.addresses());
        self.dirty.add(segment.id, segment.len());
        self.pages.insert(segment.id, pages);
        self.segments.insert(segment.id, Arc::new(segment));
        // The capacity may have shrunk while it was on its way.
        self.fit();
    }

    /// Adds another process's segment with all of it in use. None of its bytes is known to be zero.
    pub(crate) fn add_used(&mut self, segment: Segment, is_leaving: bool) {
        let pages = self.budget.try_take(self.count(segment.len())).ok().filter(|_| !is_leaving);
        self.pages.extend(pages.map(|pages| (segment.id, pages)));
        self.used += segment.len();
        self.dirty.add(segment.id, segment.len());
        self.dirty.mark(&segment.addresses());
        self.segments.insert(segment.id, Arc::new(segment));
    }

    /// From now on no byte of a segment is written, given out or discarded, until [`thaw`](Self::thaw).
    pub(crate) fn freeze(&mut self) {
        self.deferred.get_or_insert_default();
    }

    /// Gives the buffers that have dropped meanwhile, which are yet to be released.
    pub(crate) fn thaw(&mut self) -> Vec<Range<u64>> {
        self.deferred.take().unwrap_or_default()
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.deferred.is_some()
    }

    /// Whether a wipe is writing to free memory now.
    pub(crate) fn is_zeroing(&self) -> bool {
        !self.zeroing.is_empty()
    }

    /// Every range that no buffer has, whether or not it can be given out.
    pub(crate) fn unused_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.by_len().chain(self.vacated.by_len()).chain(self.withheld.iter().cloned())
    }

    /// The starts of the buffers that are to be zeroed when they drop.
    pub(crate) fn marked(&self) -> impl Iterator<Item = u64> {
        self.marked.iter().copied()
    }

    /// All segments, leaving or not, oldest first.
    pub(crate) fn segments(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.values()
    }

    pub(crate) fn segment(&self, id: u64) -> Option<Arc<Segment>> {
        self.segments.get(&id).cloned()
    }

    /// Takes out empty segments that add up to `bytes`, if there are as many.
    pub(crate) fn retire(&mut self, bytes: u64) -> Option<Vec<Arc<Segment>>> {
        let (mut retired, mut total) = (Vec::new(), 0);
        for segment in self.segments.values().filter(|_| self.deferred.is_none()) {
            let is_wanted = total < bytes && !overlaps(&self.zeroing, &segment.addresses());
            if is_wanted && self.free.take(segment.addresses()) {
                total += segment.len();
                retired.push(segment.clone());
            }
        }
        if total < bytes {
            retired.iter().for_each(|segment| self.free.free(segment.addresses()));
            return None;
        }
        for segment in &retired {
            self.segments.remove(&segment.id);
            self.pages.remove(&segment.id);
        }
        self.note_taken_out(&retired);
        Some(retired)
    }

    fn note_taken_out(&mut self, segments: &[Arc<Segment>]) {
        self.taken_out.retain(|segment| segment.strong_count() > 0);
        for segment in segments {
            self.dirty.remove(segment.id);
            self.taken_out.push(Arc::downgrade(segment));
        }
    }

    /// The segments that have been taken out, and not yet discarded.
    pub(crate) fn just_retired(&self) -> Vec<Arc<Segment>> {
        self.taken_out.iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) fn allocate(&mut self, len: usize, node: Option<u32>) -> Option<Block> {
        let start = match self.is_being_wiped {
            false => {
                self.allocate_on(padded(len), node).or_else(|| self.free.allocate(padded(len)))?
            }
            true => self.allocate_during_wipe(padded(len))?,
        };
        let segment = self.segments.get(&(start >> 32))?.clone();
        self.used += padded(len);
        Some(Block { segment, offset: start as u32, len: len as u32 })
    }

    /// Best fit within a node. Among very many free ranges it sees only the shortest and the longest.
    fn allocate_on(&mut self, len: u64, node: Option<u32>) -> Option<u64> {
        let (node, longest) = (node?, self.free.by_len().rev().take(MOST_SEARCHED));
        let mut ranges = self.free.at_least(len).take(MOST_SEARCHED).chain(longest);
        let start = ranges.find(|it| it.end - it.start >= len && self.is_on(it, node))?.start;
        drop(ranges);
        self.free.take(start..start + len).then_some(start)
    }

    fn is_on(&self, range: &Range<u64>, node: u32) -> bool {
        self.segments.get(&(range.start >> 32)).is_some_and(|segment| segment.node == Some(node))
    }

    /// Best fit, but it skips whole buffers' lengths to get past a granule that is being zeroed.
    fn allocate_during_wipe(&mut self, len: u64) -> Option<u64> {
        let place_in = |free: Range<u64>| {
            let starts = (free.start..=free.end - len).step_by(len as usize);
            starts.map(|start| start..start + len).find(|it| !overlaps(&self.zeroing, it))
        };
        let range = self.free.at_least(len).find_map(place_in)?;
        self.free.take(range.clone());
        if self.dirty.touches(&range) {
            self.marked.insert(range.start);
        }
        Some(range.start)
    }

    /// Whether a buffer of `len` that has no place may get one when some zeroing has ended.
    pub(crate) fn awaits_wipe(&self, len: u64) -> bool {
        // An empty segment could make way for a longer one.
        let is_in_empty_segment = |granule: &Range<u64>| {
            let whole = self.segments.get(&(granule.start >> 32)).map(|it| it.addresses());
            self.free.overlapping(granule.clone()).next() == whole
        };
        self.quarantine.bytes() > 0
            || self.free.at_least(len).next().is_some()
            || self.zeroing.iter().any(is_in_empty_segment)
    }

    /// Says whether the caller must start a thread that zeroes the quarantine.
    pub(crate) fn release(&mut self, range: Range<u64>) -> bool {
        if let Some(deferred) = &mut self.deferred {
            deferred.push(range);
            return false;
        } else if self.marked.remove(&range.start) {
            return self.quarantine.push(range);
        }
        self.dirty.mark(&range);
        self.make_free(range);
        false
    }

    pub(crate) fn wipe_on_release(&mut self, start: u64) {
        self.marked.insert(start);
    }

    /// Buffers to zero, and the segment of each.
    pub(crate) fn take_quarantined(&mut self) -> Option<(Batch, Vec<Option<Arc<Segment>>>)> {
        let batch = self.quarantine.take_batch()?;
        let segments = batch.ranges.iter().map(|range| self.segment(range.start >> 32)).collect();
        Some((batch, segments))
    }

    pub(crate) fn free_quarantined(&mut self, batch: Batch) {
        self.quarantine.finish(&batch);
        batch.ranges.into_iter().for_each(|range| self.make_free(range));
    }

    pub(crate) fn dirty_segments(&self) -> Vec<u64> {
        self.dirty.segments()
    }

    /// Takes the next dirty granule of a segment out of use, from the address `from` on, until
    /// [`end_zeroing`](Self::end_zeroing).
    pub(crate) fn begin_zeroing(&mut self, from: u64) -> Option<Zeroing> {
        let segment = self.segment(from >> 32).filter(|_| !self.is_frozen())?;
        let granule = self.dirty.take_next(from)?;
        let free = (self.free.overlapping(granule.clone()))
            .chain(self.vacated.overlapping(granule.clone()))
            .chain(self.withheld.iter().cloned())
            .map(|range| range.start.max(granule.start)..range.end.min(granule.end))
            .filter(|part| !part.is_empty())
            .collect();
        self.zeroing.push(granule.clone());
        Some((segment, granule, free))
    }

    pub(crate) fn end_zeroing(&mut self, granule: &Range<u64>) {
        self.zeroing.retain(|other| other != granule);
    }

    pub(crate) fn make_free(&mut self, range: Range<u64>) {
        self.used -= range.end - range.start;
        if self.is_leaving(range.start >> 32) {
            self.vacated.free(range);
        } else if overlaps(&self.fenced, &range) {
            self.withheld.push(range);
        } else {
            self.free.free(range);
        }
    }

    pub(crate) fn free_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.free.by_len()
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.bytes(self.budget.usage().limit)
    }

    /// All segments, leaving or not.
    pub(crate) fn mapped(&self) -> u64 {
        self.segments.values().map(|segment| segment.len()).sum()
    }

    /// What it may still grow by.
    pub(crate) fn unmapped(&self) -> u64 {
        let usage = self.budget.usage();
        self.bytes(usage.limit.saturating_sub(usage.used))
    }

    /// Takes up to `bytes` of the capacity, for a segment that is about to be mapped.
    pub(crate) fn claim(&self, bytes: u64) -> Option<Pages> {
        let pages = self.budget.try_take(self.count(bytes.min(self.unmapped()))).ok();
        pages.filter(|pages| pages.count() > 0)
    }

    /// What it can give out now, on one node or on any.
    pub(crate) fn available(&self, node: Option<u32>) -> u64 {
        let Some(node) = node else { return self.free.total() };
        let longest = self.free.by_len().rev().take(MOST_SEARCHED);
        longest.filter(|range| self.is_on(range, node)).map(|range| range.end - range.start).sum()
    }

    /// What buffers could still take of the capacity.
    pub(crate) fn spare(&self) -> u64 {
        let in_leaving = self.leaving_bytes() - self.vacated.total();
        self.capacity().saturating_sub(self.used - in_leaving)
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

    pub(crate) fn is_leaving(&self, segment: u64) -> bool {
        !self.pages.contains_key(&segment)
    }

    pub(crate) fn leaving_bytes(&self) -> u64 {
        self.mapped() - self.staying().map(|segment| segment.len()).sum::<u64>()
    }

    /// Whether no segment is leaving, or will have to when it has come.
    pub(crate) fn is_within_capacity(&self) -> bool {
        self.pages.len() == self.segments.len() && !self.is_overdrawn()
    }

    /// Leaving segments stay after all if they fit the new capacity.
    pub(crate) fn set_capacity(&mut self, capacity: u64) {
        self.budget.set_limit(self.count(capacity));
        for (&id, segment) in &self.segments {
            if self.is_leaving(id)
                && let Ok(pages) = self.budget.try_take(self.count(segment.len()))
            {
                self.pages.insert(id, pages);
                transfer(&mut self.vacated, &mut self.free, |other| other == id);
            }
        }
        self.fit();
    }

    /// Makes the emptiest segments leave, until the rest fit the capacity. The slivers that small
    /// growths have added go first: best fit keeps them full, so they would pile up, a file each.
    fn fit(&mut self) {
        if !self.is_overdrawn() {
            return;
        }
        let mut free = BTreeMap::<u64, u64>::new();
        for range in self.free.by_len().chain(self.withheld.iter().cloned()) {
            *free.entry(range.start >> 32).or_default() += range.end - range.start;
        }
        let used = |segment: &Segment| segment.len() - free.get(&segment.id).unwrap_or(&0);
        let long = (self.capacity() / SEGMENTS).min(MAX_SEGMENT) / 2;
        let mut staying: Vec<_> =
            self.staying().map(|it| (it.len() >= long, used(it), it.id)).collect();
        staying.sort_unstable();
        for (.., id) in staying {
            if self.is_overdrawn() {
                self.pages.remove(&id);
            }
        }
        let is_leaving = |id| !self.pages.contains_key(&id);
        transfer(&mut self.free, &mut self.vacated, is_leaving);
        for range in self.withheld.extract_if(.., |range| is_leaving(range.start >> 32)) {
            self.vacated.free(range);
        }
    }

    /// Takes out the leaving segments that are empty.
    pub(crate) fn take_vacated(&mut self) -> Vec<Arc<Segment>> {
        let is_vacated = |_: &u64, it: &mut Arc<Segment>| {
            self.deferred.is_none()
                && !overlaps(&self.zeroing, &it.addresses())
                && self.vacated.take(it.addresses())
        };
        let vacated: Vec<_> = self.segments.extract_if(.., is_vacated).map(|(_, it)| it).collect();
        self.note_taken_out(&vacated);
        vacated
    }

    fn is_overdrawn(&self) -> bool {
        let usage = self.budget.usage();
        usage.used > usage.limit
    }

    fn bytes(&self, pages: usize) -> u64 {
        pages as u64 * self.budget.page_size() as u64
    }

    fn count(&self, bytes: u64) -> usize {
        bytes as usize / self.budget.page_size()
    }

    pub(crate) fn staying(&self) -> impl Iterator<Item = &Arc<Segment>> {
        self.segments.values().filter(|segment| !self.is_leaving(segment.id))
    }
}

/// Moves the ranges of the segments that are `chosen`.
fn transfer(from: &mut FreeSpace, to: &mut FreeSpace, chosen: impl Fn(u64) -> bool) {
    for range in from.by_len().filter(|range| chosen(range.start >> 32)).collect::<Vec<_>>() {
        from.take(range.clone());
        to.free(range);
    }
}

pub(crate) fn overlaps(ranges: &[Range<u64>], other: &Range<u64>) -> bool {
    ranges.iter().any(|range| range.start < other.end && other.start < range.end)
}

#[cfg(test)]
mod tests {
    use tokio::runtime::Handle;

    use crate::{Pool, PoolOptions, Shortage};

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn a_granule_that_is_being_zeroed_delays_only_what_has_no_other_place() {
        let options = PoolOptions { capacity: 6 << 20, preallocate: true, ..Default::default() };
        let pool = Pool::new(&options, Handle::current()).unwrap();
        drop(pool.reserve(MIB));
        let granule = {
            let space = &mut pool.0.state.lock().space;
            space.is_being_wiped = true;
            space.begin_zeroing(0).unwrap().1
        };
        let second_half = pool.reserve(3 * MIB).unwrap();
        assert_eq!(second_half.placement().unwrap().offset, 3 * MIB as u64);
        assert_eq!(pool.reserve(3 * MIB).err(), Some(Shortage::Growing));
        assert_eq!(pool.reserve(3 * MIB + 1).err(), Some(Shortage::Full));
        pool.0.state.lock().space.end_zeroing(&granule);
        assert!(pool.reserve(3 * MIB).is_ok());
    }
}
