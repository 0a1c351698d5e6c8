//! One gather or scatter, and whether the copy engine or a kernel should make it.

use std::{iter, ops::Range, sync::Arc};

use kvrack_kernels::Run;

use crate::{Cause, Device, DevicePages, Error, Result, memory::rest_of_piece};

/// The most entries in a launch's table: one for each row and piece, and two for each block.
pub(crate) const TABLE: usize = 32 << 10;
/// The most that one launch copies, and the size of each stream's bounce buffer.
pub const BOUNCE_BYTES: usize = 16 << 20;
/// With two launches at a time, this keeps a PCIe 5 link busy.
const MULTIPROCESSORS: u32 = 4;

/// The choice between the copy engine and a kernel. What is `None` has a default for each direction.
///
/// The defaults were measured on an H100 and an H200, where the copy engine is slow only with short runs.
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
    Host,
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
    /// The length of the chunk, without its padding.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_blocks.saturating_mul(self.pages.strides.block_bytes())
    }

    /// The bytes that one block takes in one row.
    pub(crate) fn cell(&self) -> usize {
        self.pages.strides.block_bytes() / self.pages.strides.rows().len() / self.pages.starts.len()
    }

    /// The bytes of one row of the chunk.
    pub(crate) fn pitch(&self) -> usize {
        self.chunk_blocks.saturating_mul(self.cell())
    }

    fn rows(&self) -> usize {
        self.pages.starts.len() * self.pages.strides.rows().len()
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
        self.tuning.multiprocessors.unwrap_or(MULTIPROCESSORS)
    }

    /// Nobody waits for a store, and a kernel costs the model four times as much for each byte. So a
    /// store takes one only where the copy engine would fall far behind.
    fn kernel_threshold(&self, device: &Device) -> usize {
        self.tuning.kernel_threshold.unwrap_or(match self.direction {
            Direction::Gather if device.batch_copy().is_some() => 4 << 10,
            _ => 48 << 10,
        })
    }

    pub(crate) fn suits_kernel(&self, device: &Device) -> Result<bool> {
        let (strides, blocks) = (&self.pages.strides, self.block_ids.len());
        let is_within_reach = match self.place {
            // The bounce buffer would overwrite the blocks that are not gathered.
            Place::Host => self.direction == Direction::Scatter || blocks == self.chunk_blocks,
            Place::Device(ordinal) => ordinal == device.ordinal(),
        };
        let threshold = self.kernel_threshold(device);
        if !is_within_reach
            || strides.width() >= threshold
            || self.pitch() > BOUNCE_BYTES
            || self.chunks_in_the_table() == 0
        {
            return Ok(false);
        }
        let most_runs = blocks * strides.block_bytes() / threshold;
        Ok(strides.runs(&self.block_ids)?.nth(most_runs).is_some())
    }

    pub(crate) fn shares_a_launch_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.pages, &other.pages)
            && (self.direction, self.chunk_blocks) == (other.direction, other.chunk_blocks)
    }

    fn chunks_in_the_table(&self) -> usize {
        TABLE.saturating_sub(self.rows() + self.pages.strides.pieces().len())
            / 2
            / self.chunk_blocks
    }

    /// For a task that suits the kernel: how many like it one launch can copy.
    pub(crate) fn chunks_in_a_launch(&self) -> usize {
        (BOUNCE_BYTES / self.chunk_bytes()).clamp(1, self.chunks_in_the_table())
    }

    /// The rows of each launch. There is more than one if the chunk is longer than the bounce buffer.
    pub(crate) fn row_ranges(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (rows, each) = (self.rows(), BOUNCE_BYTES / self.pitch());
        (0..rows).step_by(each).map(move |first| first..rows.min(first + each))
    }

    /// The copies of `(to, from, len)` between a range of the chunk and one on the device. The driver
    /// refuses a copy that spans two registrations.
    pub(crate) fn split(
        &self,
        mut packed: u64,
        mut other: u64,
        mut len: usize,
    ) -> impl Iterator<Item = (u64, u64, usize)> + use<> {
        let (direction, place) = (self.direction, self.place);
        iter::from_fn(move || {
            let piece = if place == Place::Host { len.min(rest_of_piece(packed)) } else { len };
            let copy = match direction {
                Direction::Gather => (packed, other, piece),
                Direction::Scatter => (other, packed, piece),
            };
            (packed, other, len) = (packed + piece as u64, other + piece as u64, len - piece);
            (piece > 0).then_some(copy)
        })
    }

    /// The longest copies of `(to, from, len)` between the pages and the chunk.
    pub(crate) fn copies(&self) -> Result<impl Iterator<Item = (u64, u64, usize)>> {
        let (cell, pitch) = (self.cell(), self.pitch());
        let row = self.block_ids.len() * cell;
        let parts = move |mut run: Run| {
            iter::from_fn(move || {
                // In a part of a chunk, one row's end is not next to the following row's start.
                let within = run.position % row;
                let len = if row == pitch { run.len } else { run.len.min(row - within) };
                let packed = run.position / row * pitch + self.skipped * cell + within;
                let paged = self.pages.starts[run.allocation] + run.offset as u64;
                (run.position, run.offset) = (run.position + len, run.offset + len);
                run.len -= len;
                (len > 0).then(|| self.split(self.chunk + packed as u64, paged, len))
            })
        };
        Ok(self.pages.strides.runs(&self.block_ids)?.flat_map(parts).flatten())
    }
}
