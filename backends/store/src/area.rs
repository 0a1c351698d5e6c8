//! The allocator's books on one folder.

use std::{ops::Range, time::Instant};

use kvrack_collections::FreeSpace;

use crate::format::{BLOCK, SLOT_LEN};

/// What the file system may spend on mapping one block, in a file that is all fragments.
pub(crate) const MAPPING: u64 = 32;
/// Vacant slots that a table may keep uncharged, so that it is not compacted for every record.
const SPARE_SLOTS: u64 = 128;

/// One folder's share of the space.
#[derive(Default)]
pub(crate) struct Area {
    pub(crate) idle: FreeSpace,
    pub(crate) holes: FreeSpace,
    /// Blocks that are not holes.
    pub(crate) backed: u64,
    /// Extents taken. Each has a slot, or is about to.
    pub(crate) records: u64,
    pub(crate) slots: u64,
    pub(crate) can_punch: bool,
    pub(crate) avoided_until: Option<Instant>,
}

impl Area {
    pub(crate) fn is_sound(&self) -> bool {
        self.avoided_until.is_none_or(|until| until <= Instant::now())
    }

    pub(crate) fn has_slots_to_spare(&self) -> bool {
        self.slots > self.records + SPARE_SLOTS
    }

    /// The bytes that its files take, beyond the fixed part.
    pub(crate) fn usage(&self) -> u64 {
        let slots = self.records.max(self.slots.saturating_sub(SPARE_SLOTS));
        self.backed * (BLOCK + MAPPING) + slots * SLOT_LEN as u64
    }

    /// What one more record adds to the table's usage.
    pub(crate) fn slot_cost(&self) -> i64 {
        if self.has_slots_to_spare() { 0 } else { SLOT_LEN as i64 }
    }

    /// The longest idle range that can be given back.
    pub(crate) fn punchable(&self) -> Option<Range<u64>> {
        let tail = self.holes.by_len().next_back()?.start;
        self.idle.by_len().rev().find(|idle| self.can_punch || idle.end == tail)
    }
}
