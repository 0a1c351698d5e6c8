//! A run of blocks in one data file.

use std::{num::NonZeroU32, ops::Range};

use crate::format::BLOCK;

/// Where a payload lies, in twelve bytes, since the index has one for each record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C, packed(4))]
pub(crate) struct Extent {
    /// The folder in the top byte and the first block below it.
    address: u64,
    pub(crate) len: NonZeroU32,
}

impl Extent {
    /// `start` must be a block that a file can have.
    pub(crate) fn new(folder: usize, start: u64, len: NonZeroU32) -> Self {
        Self { address: (folder as u64) << 56 | start, len }
    }

    pub(crate) fn folder(self) -> usize {
        (self.address >> 56) as usize
    }

    pub(crate) fn padded_len(self) -> usize {
        (blocks_for(self.len) * BLOCK) as usize
    }

    pub(crate) fn blocks(self) -> Range<u64> {
        let start = self.address & ((1 << 56) - 1);
        start..start + blocks_for(self.len)
    }
}

pub(crate) fn blocks_for(len: NonZeroU32) -> u64 {
    u64::from(len.get()).div_ceil(BLOCK)
}
