//! The allocator: where each payload goes, and what keeps the files within the capacity.
//! It only keeps the books and plans; `room` makes the system calls.
//!
//! A block of a data file is *taken* by a record, *idle* (free, but still backed by the file
//! system) or a *hole*. A full cache only moves blocks between taken and idle. Idle blocks become
//! holes when their bytes are needed elsewhere, so fragments never stop a record that fits.
//!
//! A block is also *dirty* from the end of its record until it is overwritten, erased or a hole.

use std::{
    collections::HashMap,
    mem,
    num::NonZeroU32,
    ops::Range,
    time::{Duration, Instant},
};

use kvrack_backend::Footprint;
use kvrack_collections::FreeSpace;

use crate::{
    block_set::BlockSet,
    data::Erased,
    extent::{Extent, blocks_for},
    format::{BLOCK, SLOT_LEN},
    health::{Condition, Health},
};

/// What the file system may spend on mapping one block, in a file that is all fragments.
const MAPPING: u64 = 32;
/// Vacant slots that a table may keep uncharged, so that it is not compacted for every record.
const SPARE_SLOTS: u64 = 128;
/// The spare slots, the table's first and last page, the folder itself, and the roots of the maps.
const PER_FOLDER: u64 = 64 << 10;
/// A file grows by as much as it has, within these numbers of blocks. Growing stalls its I/O.
const GROWTH: Range<u64> = (4 << 20) / BLOCK..(1 << 30) / BLOCK;
/// The fewest blocks worth a punch, where there is a choice.
const LEAST_PUNCH: u64 = (1 << 20) / BLOCK;
/// The most bytes that a resize gives back in one step, during which no record is committed.
const RESIZE_STEP: u64 = 256 << 20;
/// Past the last block that a file can have.
const END: u64 = i64::MAX as u64 / BLOCK;
/// How long new records avoid a folder after an error. Failed writes would keep it the emptiest.
const AVOIDANCE: Duration = Duration::from_secs(10);

pub(crate) fn footprint(folders: usize) -> Footprint {
    let fixed = PER_FOLDER * folders as u64;
    Footprint { block: BLOCK, per_block: MAPPING, per_record: SLOT_LEN as u64, fixed }
}

fn charge_for(len: NonZeroU32) -> u64 {
    footprint(0).of(len.get() as usize)
}

/// The next thing to do for a record that has no extent yet.
pub(crate) enum Step {
    /// Nothing: this is its extent.
    Taken(Extent),
    /// Back this extent and this many blocks after it, and report to [`Space::grown`], or to
    /// [`Space::not_grown`].
    Grow(Extent, u64),
    /// Give bytes back to the file system first.
    Shrink(Shrink),
    /// Nothing helps.
    Stuck,
}

/// A way to give bytes back to the file system.
pub(crate) enum Shrink {
    /// Make a hole of these blocks of this folder, and report to [`Space::punched`].
    Punch(usize, Range<u64>),
    /// Compact this folder's table, and report to [`Space::set_slots`].
    Compact(usize),
}

/// Dirty blocks to erase, and then to report to [`Space::end_erasure`].
pub(crate) struct Erasure {
    pub(crate) folder: usize,
    pub(crate) blocks: Range<u64>,
    /// The idle range around them. All of it is set aside, so that no record lands at an odd place
    /// in it and leaves fragments.
    idle: Range<u64>,
}

/// One folder's share of the space.
#[derive(Default)]
struct Area {
    idle: FreeSpace,
    holes: FreeSpace,
    /// Blocks that are not holes.
    backed: u64,
    /// Extents taken. Each has a slot, or is about to.
    records: u64,
    slots: u64,
    can_punch: bool,
    avoided_until: Option<Instant>,
    health: Health,
    /// The blocks that have become dirty since the last wipe began.
    dirty: BlockSet,
    /// Those that were dirty when it began, and still are.
    to_wipe: BlockSet,
}

impl Area {
    fn mark_clean(&mut self, blocks: &Range<u64>) {
        self.dirty.remove(blocks);
        self.to_wipe.remove(blocks);
    }

    fn is_in_use(&self) -> bool {
        self.health.condition == Condition::InUse
    }

    fn is_sound(&self) -> bool {
        self.avoided_until.is_none_or(|until| until <= Instant::now())
    }

    fn has_slots_to_spare(&self) -> bool {
        self.slots > self.records + SPARE_SLOTS
    }

    /// The bytes that its files take, beyond the fixed part.
    fn usage(&self) -> u64 {
        let slots = self.records.max(self.slots.saturating_sub(SPARE_SLOTS));
        self.backed * (BLOCK + MAPPING) + slots * SLOT_LEN as u64
    }

    /// What one more record adds to the table's usage.
    fn slot_cost(&self) -> i64 {
        if self.has_slots_to_spare() { 0 } else { SLOT_LEN as i64 }
    }

    /// The longest idle range that can be given back.
    fn punchable(&self) -> Option<Range<u64>> {
        let tail = self.holes.by_len().next_back()?.start;
        self.idle.by_len().rev().find(|idle| self.can_punch || idle.end == tail)
    }
}

/// Reads in flight on one extent.
#[derive(Default)]
struct Pin {
    readers: usize,
    freed: bool,
}

#[derive(Default)]
pub(crate) struct Space {
    /// The capacity without its fixed part.
    room: u64,
    /// What the files may take. It is the room, but a resize lowers it only step by step, since
    /// otherwise each put would wait until the files had come all the way down.
    limit: u64,
    /// The footprints of all records, those being written included.
    admitted: u64,
    areas: Vec<Area>,
    pins: HashMap<Extent, Pin>,
}

impl Space {
    pub(crate) fn new(room: u64) -> Self {
        Self { room, limit: room, ..Self::default() }
    }

    /// Adds a folder whose data file has this many blocks, all of which count as idle and dirty.
    pub(crate) fn add_folder(&mut self, blocks: u64, can_punch: bool) {
        let mut area = Area { backed: blocks, can_punch, ..Area::default() };
        area.idle.free(0..blocks);
        area.dirty.insert(0..blocks);
        area.holes.free(blocks..END);
        self.areas.push(area);
    }

    /// Takes the extent of a record found at start, unless another has part of it.
    pub(crate) fn restore(&mut self, extent: Extent) -> bool {
        let area = &mut self.areas[extent.folder()];
        let taken = area.idle.take(extent.blocks());
        if taken {
            area.mark_clean(&extent.blocks());
            area.records += 1;
            self.admitted += charge_for(extent.len);
        }
        taken
    }

    /// Counts a new record against the capacity, if it fits. It then needs an extent, or
    /// [`withdraw`](Self::withdraw).
    pub(crate) fn admit(&mut self, len: NonZeroU32) -> bool {
        let fits = self.admitted + charge_for(len) <= self.room;
        self.admitted += if fits { charge_for(len) } else { 0 };
        fits
    }

    pub(crate) fn withdraw(&mut self, len: NonZeroU32) {
        self.admitted -= charge_for(len);
    }

    pub(crate) fn room(&self) -> u64 {
        self.room
    }

    /// A smaller room holds for new records at once, and for the files after
    /// [`lower_limit`](Self::lower_limit).
    pub(crate) fn set_room(&mut self, room: u64) {
        (self.room, self.limit) = (room, room.max(self.room));
    }

    /// Goes back to the room from before a resize.
    pub(crate) fn restore_room(&mut self, room: u64) {
        (self.room, self.limit) = (room, room);
    }

    pub(crate) fn records_fit(&self) -> bool {
        self.admitted <= self.room
    }

    /// The footprints of all records but those that only wait for their last read to end.
    pub(crate) fn staying(&self) -> u64 {
        let leaving = self.pins.iter().filter(|(_, pin)| pin.freed);
        self.admitted - leaving.map(|(extent, _)| charge_for(extent.len)).sum::<u64>()
    }

    /// The bytes that the files of the folders in use take, beyond the fixed part.
    pub(crate) fn usage(&self) -> u64 {
        self.in_use().map(|(_, area)| area.usage()).sum()
    }

    pub(crate) fn condition(&self, folder: usize) -> Condition {
        self.areas[folder].health.condition
    }

    pub(crate) fn health(&mut self, folder: usize) -> &mut Health {
        &mut self.areas[folder].health
    }

    /// Gives a folder a `condition` in which it is passed over, unless it is the last one in use.
    pub(crate) fn take_out_of_use(&mut self, folder: usize, condition: Condition) -> bool {
        let has_other = self.in_use().any(|(other, _)| other != folder);
        if has_other {
            self.areas[folder].health.condition = condition;
        }
        has_other
    }

    /// Sends new records elsewhere for a while, as long as another folder remains.
    pub(crate) fn avoid(&mut self, folder: usize, failed_at: Instant) {
        self.areas[folder].avoided_until = Some(failed_at + AVOIDANCE);
    }

    /// Whether the files are over the capacity, and some can shrink only from their end.
    pub(crate) fn is_slow_to_shrink(&self) -> bool {
        self.usage() > self.room && self.areas.iter().any(|area| !area.can_punch)
    }

    /// An extent that needs no system call, unless growing would spread the records better.
    pub(crate) fn take_idle(&mut self, len: NonZeroU32, may_grow: &[bool]) -> Option<Extent> {
        let (slack, emptiest) = (self.slack(), self.emptiest(may_grow));
        let candidates = match emptiest {
            Some(folder) if slack >= self.growth_cost(folder, len) => folder..folder + 1,
            _ => 0..self.areas.len(),
        };
        let has_choice = emptiest.is_some_and(|folder| self.areas[folder].is_sound());
        emptiest.into_iter().chain(candidates).find_map(|folder| {
            let area = &mut self.areas[folder];
            let may_take =
                area.is_in_use() && slack >= area.slot_cost() && (area.is_sound() || !has_choice);
            let start = may_take.then(|| area.idle.allocate(blocks_for(len)))??;
            area.records += 1;
            Some(Extent::new(folder, start, len))
        })
    }

    /// The lowest idle extent, whatever the slack, so that the ends of the files come free.
    fn take_lowest(&mut self, len: NonZeroU32) -> Option<Extent> {
        let lowest = |(folder, area): (usize, &Area)| {
            let long_enough = area.idle.by_len().filter(|it| it.end - it.start >= blocks_for(len));
            Some((!area.is_sound(), long_enough.map(|idle| idle.start).min()?, folder))
        };
        let (_, start, folder) = self.in_use().filter_map(lowest).min()?;
        let extent = Extent::new(folder, start, len);
        self.areas[folder].idle.take(extent.blocks());
        self.areas[folder].records += 1;
        Some(extent)
    }

    /// The next step towards an extent for an admitted record.
    pub(crate) fn plan(&mut self, len: NonZeroU32, may_grow: &[bool]) -> Step {
        if let Some(extent) = self.take_idle(len, may_grow) {
            return Step::Taken(extent);
        }
        let Some(folder) = self.emptiest(may_grow) else { return Step::Stuck };
        let left = self.slack() - self.growth_cost(folder, len);
        if left < 0 {
            // Without holes, the files can be over the capacity with nothing to give back.
            let shrink = self.shrink(left.unsigned_abs()).map(Step::Shrink);
            return shrink
                .or_else(|| self.take_lowest(len).map(Step::Taken))
                .unwrap_or(Step::Stuck);
        }
        // Blocks that are backed ahead must not undo a resize's steps.
        let left = left.unsigned_abs().saturating_sub(self.limit - self.room);
        // Growing by whole records of this size leaves no useless remainder.
        let affordable = left / self.areas.len() as u64 / charge_for(len);
        let (area, blocks) = (&mut self.areas[folder], blocks_for(len));
        let wanted = area.backed.max(4 * blocks).clamp(GROWTH.start, GROWTH.end) / blocks;
        let ahead = wanted.min(affordable) * blocks;
        let Some(start) = area.holes.allocate(blocks + ahead) else { return Step::Stuck };
        area.backed += blocks + ahead;
        area.records += 1;
        Step::Grow(Extent::new(folder, start, len), ahead)
    }

    /// The extent of a [`Step::Grow`] is backed, and so are `ahead` of the `planned` blocks after it.
    pub(crate) fn grown(&mut self, extent: Extent, ahead: u64, planned: u64) {
        let (folder, end) = (extent.folder(), extent.blocks().end);
        self.punched(folder, end..end + ahead, false);
        self.punched(folder, end + ahead..end + planned, true);
    }

    /// Takes back a [`Step::Grow`].
    pub(crate) fn not_grown(&mut self, extent: Extent, planned: u64) {
        let blocks = extent.blocks();
        self.areas[extent.folder()].records -= 1;
        self.punched(extent.folder(), blocks.start..blocks.end + planned, true);
    }

    /// A step towards the capacity, for files that a larger capacity left behind.
    pub(crate) fn shrink_to_fit(&mut self) -> Option<Shrink> {
        // Until enough records are removed, every step would be needed again after the next.
        let over = self.slack() < 0 && self.records_fit();
        over.then(|| self.shrink(u64::MAX))?
    }

    /// A step towards a smaller room, after which the files keep to what the steps so far have left.
    pub(crate) fn lower_limit(&mut self) -> Option<Shrink> {
        let usage = self.usage();
        self.limit = self.limit.min(usage).max(self.room);
        (usage > self.room).then(|| self.shrink(RESIZE_STEP.min(usage - self.room)))?
    }

    /// A step that gives back much for one system call. Punching a hole can take a millisecond,
    /// and a store can have a million fragments.
    pub(crate) fn trim(&mut self) -> Option<Shrink> {
        self.punch(LEAST_PUNCH, u64::MAX).or_else(|| self.compact())
    }

    /// A step towards giving back `bytes`, unless there is nothing left to give.
    fn shrink(&mut self, bytes: u64) -> Option<Shrink> {
        self.punch(1, bytes.div_ceil(BLOCK).max(LEAST_PUNCH)).or_else(|| self.compact())
    }

    /// Sets aside up to `most` blocks of the longest idle range, if that has `least`.
    fn punch(&mut self, least: u64, most: u64) -> Option<Shrink> {
        let areas = self.in_use();
        let (folder, idle) = (areas.filter_map(|(folder, area)| Some((folder, area.punchable()?))))
            .filter(|(_, idle)| idle.end - idle.start >= least)
            .max_by_key(|(folder, idle)| (self.areas[*folder].is_sound(), idle.end - idle.start))?;
        let blocks = idle.start.max(idle.end.saturating_sub(most))..idle.end;
        self.areas[folder].idle.take(blocks.clone());
        Some(Shrink::Punch(folder, blocks))
    }

    fn compact(&self) -> Option<Shrink> {
        self.in_use().find(|(_, area)| area.has_slots_to_spare()).map(|it| Shrink::Compact(it.0))
    }

    /// Blocks that were set aside have become a hole, or else are idle.
    pub(crate) fn punched(&mut self, folder: usize, blocks: Range<u64>, is_hole: bool) {
        let area = &mut self.areas[folder];
        if is_hole {
            area.mark_clean(&blocks);
            area.backed -= blocks.end - blocks.start;
            area.holes.free(blocks);
        } else {
            area.idle.free(blocks);
        }
    }

    pub(crate) fn set_slots(&mut self, folder: usize, slots: u32) {
        self.areas[folder].slots = slots.into();
    }

    /// Ends a record. Its extent is reused once nothing reads it.
    pub(crate) fn free(&mut self, extent: Extent) {
        self.areas[extent.folder()].dirty.insert(extent.blocks());
        if let Some(pin) = self.pins.get_mut(&extent) {
            pin.freed = true;
            return;
        }
        let area = &mut self.areas[extent.folder()];
        area.idle.free(extent.blocks());
        area.records -= 1;
        self.withdraw(extent.len);
    }

    /// Keeps an extent from reuse until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, extent: Extent) {
        self.pins.entry(extent).or_default().readers += 1;
    }

    pub(crate) fn unpin(&mut self, extent: Extent) {
        let Some(pin) = self.pins.get_mut(&extent) else { return };
        pin.readers -= 1;
        if pin.readers == 0 && self.pins.remove(&extent).is_some_and(|pin| pin.freed) {
            self.free(extent);
        }
    }

    /// A new payload has replaced all that was in its extent.
    pub(crate) fn overwritten(&mut self, extent: Extent) {
        self.areas[extent.folder()].mark_clean(&extent.blocks());
    }

    /// Fixes the blocks that a wipe must see clean, so that it ends while removals go on.
    pub(crate) fn begin_wipe(&mut self) {
        for area in &mut self.areas {
            let left_by_a_failure = mem::replace(&mut area.to_wipe, mem::take(&mut area.dirty));
            left_by_a_failure.ranges().for_each(|blocks| area.to_wipe.insert(blocks));
        }
    }

    pub(crate) fn is_wiped(&self) -> bool {
        self.in_use().all(|(_, area)| area.to_wipe.is_empty())
    }

    /// Sets aside up to `most` of the wipe's blocks. Those that are not idle have I/O in flight.
    pub(crate) fn next_erasure(&mut self, most: u64) -> Option<Erasure> {
        self.areas.iter_mut().enumerate().filter(|(_, area)| area.is_in_use()).find_map(
            |(folder, area)| {
                let idle_in = |dirty: Range<u64>| area.idle.overlapping(dirty).next();
                let (idle, dirty) = area
                    .to_wipe
                    .ranges()
                    .find_map(|dirty| Some((idle_in(dirty.clone())?, dirty)))?;
                let start = dirty.start.max(idle.start);
                area.idle.take(idle.clone());
                Some(Erasure {
                    folder,
                    blocks: start..dirty.end.min(idle.end).min(start + most),
                    idle,
                })
            },
        )
    }

    /// `erased` is `None` after a failure.
    pub(crate) fn end_erasure(&mut self, erasure: Erasure, erased: Option<Erased>) {
        let Erasure { folder, blocks, idle } = erasure;
        let area = &mut self.areas[folder];
        area.idle.free(idle);
        match erased {
            Some(Erased::Zeroed) => area.mark_clean(&blocks),
            Some(Erased::Punched) => {
                area.idle.take(blocks.clone());
                self.punched(folder, blocks, true);
            }
            None => {}
        }
    }

    /// Whether every folder's file system punches holes.
    pub(crate) fn can_punch(&self) -> bool {
        self.areas.iter().all(|area| area.can_punch)
    }

    fn in_use(&self) -> impl Iterator<Item = (usize, &Area)> {
        self.areas.iter().enumerate().filter(|(_, area)| area.is_in_use())
    }

    /// The bytes by which the files may still grow.
    fn slack(&self) -> i64 {
        self.limit as i64 - self.usage() as i64
    }

    fn growth_cost(&self, folder: usize, len: NonZeroU32) -> i64 {
        (blocks_for(len) * (BLOCK + MAPPING)) as i64 + self.areas[folder].slot_cost()
    }

    fn emptiest(&self, may_grow: &[bool]) -> Option<usize> {
        let areas = self.in_use().filter(|&(folder, _)| may_grow[folder]);
        areas
            .min_by_key(|(_, area)| (!area.is_sound(), area.backed - area.idle.total()))
            .map(|(folder, _)| folder)
    }
}

#[cfg(test)]
mod tests;
