//! One gather or scatter, and whether the copy engine or a kernel should make it.

use std::{iter, sync::Arc};

use kvrack_kernels::Run;

use crate::{Cause, Device, DevicePages, Error, Result, memory::rest_of_piece};

/// The most rows, blocks and pieces of a launch, added up. Engines have some hundreds.
pub(crate) const TABLE: usize = 32 << 10;
/// The kernels count a chunk's bytes in 32 bits.
const KERNEL_BYTES: usize = 1 << 31;

/// The choice between the copy engine and a kernel. What is `None` has a default for each direction.
///
/// The defaults follow vLLM's tuning on an H100: a kernel pays only for loads of short runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// Runs that are shorter than this on average go through a kernel, where one can reach them.
    pub kernel_threshold: Option<usize>,
    /// The multiprocessors that one launch takes from the model.
    pub multiprocessors: Option<u32>,
}

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the pages to the chunk.
    Gather,
    /// From the chunk to the pages.
    Scatter,
}

/// What kind of memory a chunk is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Host memory of which any part may or may not be [registered](Device::register).
    Pageable,
    /// Host memory that is all registered.
    Pinned,
    /// Memory of the device with this ordinal.
    Device(u32),
}

/// A copy between some blocks and as many neighbouring blocks of a chunk.
#[derive(Debug)]
pub struct Task {
    /// Which way.
    pub direction: Direction,
    /// The engine's side.
    pub pages: Arc<DevicePages>,
    /// Its blocks.
    pub block_ids: Vec<u32>,
    /// Where the chunk starts.
    pub chunk: u64,
    /// What kind of memory that is.
    pub place: Place,
    /// How many blocks the chunk has.
    pub chunk_blocks: usize,
    /// How many of them come before the first that is copied.
    pub skipped: usize,
    /// The bytes after a chunk on a device that are to be zeroed.
    pub padding: usize,
    /// How it is copied.
    pub tuning: Tuning,
}

impl Task {
    pub(crate) fn chunk_bytes(&self) -> usize {
        self.chunk_blocks.saturating_mul(self.pages.strides.block_bytes())
    }

    /// The bytes that one block takes in one row.
    pub(crate) fn cell(&self) -> usize {
        self.pages.strides.block_bytes() / self.pages.strides.rows().len() / self.pages.starts.len()
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.direction {
            Direction::Gather => self.pages.strides.check_source(&self.block_ids)?,
            Direction::Scatter => self.pages.strides.check_destination(&self.block_ids)?,
        }
        let (count, Self { skipped, chunk_blocks, .. }) = (self.block_ids.len(), self);
        if !(1..=chunk_blocks.saturating_sub(*skipped)).contains(&count) {
            let message = format!("a chunk of {chunk_blocks} blocks lacks {count} after {skipped}");
            return Err(Error::new(Cause::Refused, message));
        }
        Ok(())
    }

    pub(crate) fn multiprocessors(&self) -> u32 {
        self.tuning.multiprocessors.unwrap_or(match self.direction {
            Direction::Gather => 2,
            Direction::Scatter => 12,
        })
    }

    /// Nobody waits for a store, so it takes multiprocessors from the model only where the copy
    /// engine would need tens of thousands of copies for a chunk, or a driver call for each page.
    fn kernel_threshold(&self, device: &Device) -> usize {
        self.tuning.kernel_threshold.unwrap_or(match self.direction {
            Direction::Gather if device.batch_copy().is_some() => 4 << 10,
            _ => 28 << 10,
        })
    }

    /// Whether the chunk is one range of addresses for the kernels of `device`.
    fn is_within_reach(&self, device: &Device) -> bool {
        match self.place {
            Place::Pageable => false,
            Place::Pinned => {
                device.uses_host_addresses || self.chunk_bytes() <= rest_of_piece(self.chunk)
            }
            Place::Device(ordinal) => ordinal == device.ordinal(),
        }
    }

    pub(crate) fn suits_kernel(&self, device: &Device) -> Result<bool> {
        let (strides, blocks) = (&self.pages.strides, self.block_ids.len());
        let entries = self.pages.starts.len() * strides.rows().len() + strides.pieces().len();
        let threshold = self.kernel_threshold(device);
        if !self.is_within_reach(device)
            || strides.width() >= threshold
            || entries + blocks > TABLE
            || self.chunk_bytes() >= KERNEL_BYTES
        {
            return Ok(false);
        }
        let most_runs = blocks * strides.block_bytes() / threshold;
        Ok(strides.runs(&self.block_ids)?.nth(most_runs).is_some())
    }

    /// The longest copies of `(to, from, len)`. The driver refuses one that spans two registrations.
    pub(crate) fn copies(&self) -> Result<impl Iterator<Item = (u64, u64, usize)>> {
        let cell = self.cell();
        let (row, pitch) = (self.block_ids.len() * cell, self.chunk_blocks * cell);
        Ok(self.pages.strides.runs(&self.block_ids)?.flat_map(move |mut run: Run| {
            iter::from_fn(move || {
                // In a part of a chunk, one row's end is not next to the following row's start.
                let within = run.position % row;
                let mut len = if row == pitch { run.len } else { run.len.min(row - within) };
                let packed = run.position / row * pitch + self.skipped * cell + within;
                let packed = self.chunk + packed as u64;
                if !matches!(self.place, Place::Device(_)) {
                    len = len.min(rest_of_piece(packed));
                }
                let paged = self.pages.starts[run.allocation] + run.offset as u64;
                (run.position, run.offset) = (run.position + len, run.offset + len);
                run.len -= len;
                (len > 0).then_some(match self.direction {
                    Direction::Gather => (packed, paged, len),
                    Direction::Scatter => (paged, packed, len),
                })
            })
        }))
    }
}
