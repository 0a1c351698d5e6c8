//! One gather or scatter at a time, by the copy engine or by a kernel.

use std::{any::Any, iter, mem, sync::Arc};

use kvrack_kernels::Run;

use crate::{
    Cause, Device, DeviceMemory, DevicePages, Error, Event, PinnedMemory, Result, Stream,
    kernel::{Kernel, THREADS, parameter},
    memory::host,
};

const PTX: &str = concat!(include_str!("paged.ptx"), "\0");
/// The multiprocessors that one launch takes from the model.
const BLOCKS: u32 = 2;
/// The most rows, blocks and pieces of a launch, added up. Engines have some hundreds.
const TABLE: usize = 32 << 10;
/// The kernels count a chunk's bytes in 32 bits.
const KERNEL_BYTES: usize = 1 << 31;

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
    /// Host memory that may not be pinned.
    Pageable,
    /// Host memory that is pinned and mapped for every device.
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
    /// What must have happened before either side is touched.
    pub after: Vec<Arc<Event>>,
    /// Runs that are shorter than this on average go through a kernel, where one can reach them.
    pub kernel_threshold: usize,
}

impl Task {
    /// The bytes that one block takes in one row.
    fn cell(&self) -> usize {
        self.pages.strides.block_bytes() / self.pages.strides.rows().len() / self.pages.starts.len()
    }

    fn check(&self) -> Result<()> {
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

    fn suits_kernel(&self) -> Result<bool> {
        let (strides, blocks) = (&self.pages.strides, self.block_ids.len());
        let entries = self.pages.starts.len() * strides.rows().len() + strides.pieces().len();
        if strides.width() >= self.kernel_threshold
            || entries + blocks > TABLE
            || self.chunk_blocks.saturating_mul(strides.block_bytes()) >= KERNEL_BYTES
        {
            return Ok(false);
        }
        let most_runs = blocks * strides.block_bytes() / self.kernel_threshold;
        Ok(strides.runs(&self.block_ids)?.nth(most_runs).is_some())
    }

    /// The longest copies of `(to, from, len)`.
    fn copies(&self) -> Result<impl Iterator<Item = (u64, u64, usize)>> {
        let cell = self.cell();
        let (row, pitch) = (self.block_ids.len() * cell, self.chunk_blocks * cell);
        Ok(self.pages.strides.runs(&self.block_ids)?.flat_map(move |mut run: Run| {
            iter::from_fn(move || {
                // In a part of a chunk, one row's end is not next to the following row's start.
                let within = run.position % row;
                let len = if row == pitch { run.len } else { run.len.min(row - within) };
                let packed = run.position / row * pitch + self.skipped * cell + within;
                let packed = self.chunk + packed as u64;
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

/// A stream, with all that a copy needs, so that none allocates.
pub struct Lane {
    stream: Stream,
    gather: Kernel,
    scatter: Kernel,
    /// The kernel's table is written here, and copied to the device ahead of the launch.
    draft: PinnedMemory,
    table: DeviceMemory,
    /// The owner of a chunk whose copy is not known to have ended.
    stranded: Option<Box<dyn Any + Send>>,
}

impl Lane {
    /// Lanes that can run at the same time.
    pub fn several(device: &Device, count: usize) -> Result<Vec<Self>> {
        let [gather, scatter] = Kernel::load(device, PTX, [c"kvrack_gather", c"kvrack_scatter"])?;
        let lane = |_| {
            let (stream, len) = (device.stream()?, TABLE * size_of::<u64>());
            let (draft, table) = (device.allocate_pinned(len)?, device.allocate(len)?);
            Ok(Self { stream, gather, scatter, draft, table, stranded: None })
        };
        (0..count).map(lane).collect()
    }

    /// Copies, sleeps until that has ended, and gives the chunk's `owner` back.
    ///
    /// After an error too, the device is done with both sides, unless every way of waiting fails,
    /// as in a context that is lost. The lane then keeps `owner` and starts nothing more until a
    /// wait succeeds.
    ///
    /// # Safety
    ///
    /// The pages are live memory of this lane's device. The chunk is where the task says for as
    /// long as `owner` lives. From the task's events until the return, nothing else writes either
    /// side, or reads the one that is written.
    pub unsafe fn run<T: Send + 'static>(&mut self, task: &Task, owner: T) -> Result<T> {
        task.check()?;
        let _bound = self.stream.device.bind()?;
        if self.stranded.is_some() {
            self.stream.drain()?;
            self.stranded = None;
        }
        // SAFETY: the caller's promise, since every way out of here waits or keeps `owner`.
        let queued = unsafe { self.queue(task) };
        let ended = self.stream.finish();
        if let Err(error) = &ended
            && self.stream.drain().is_err()
        {
            self.stranded = Some(Box::new(owner));
            return Err(error.clone());
        }
        queued.and(ended).map(|()| owner)
    }

    unsafe fn queue(&mut self, task: &Task) -> Result<()> {
        let device = self.stream.device;
        for event in &task.after {
            self.stream.wait_for(event)?;
        }
        if task.padding > 0 {
            let len = task.chunk_blocks * task.pages.strides.block_bytes();
            // SAFETY: the padding belongs to the chunk.
            unsafe { self.stream.zero(task.chunk + len as u64, task.padding) }?;
        }
        let for_kernel = match task.place {
            Place::Pinned if task.suits_kernel()? => Some(device.mapped(task.chunk)?),
            Place::Device(it) if it == device.ordinal() && task.suits_kernel()? => Some(task.chunk),
            // The driver would wait for the events within a pageable copy, and spin.
            Place::Pageable if !task.after.is_empty() => self.stream.finish().map(|()| None)?,
            _ => None,
        };
        // SAFETY: the ids are checked, so all that is touched is the task's.
        unsafe {
            match for_kernel {
                Some(chunk) => self.launch(task, chunk),
                None => self.stream.copy_all(task.copies()?),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run). The task is checked, and suits the kernel.
    unsafe fn launch(&mut self, task: &Task, chunk: u64) -> Result<()> {
        let DevicePages { strides, starts } = &*task.pages;
        let rows = starts.iter().flat_map(|start| strides.rows().map(move |at| start + at as u64));
        let blocks = task.block_ids.iter().map(|&id| u64::from(id) * strides.block_stride() as u64);
        let entries: Vec<_> =
            rows.chain(blocks).chain(strides.pieces().map(|at| at as u64)).collect();
        let table = self.table.address();
        // SAFETY: both tables have room for these entries, and the launch before has ended.
        unsafe {
            host::<u64>(self.draft.address()).copy_from(entries.as_ptr(), entries.len());
            self.stream.copy(table, self.draft.address(), size_of_val(&*entries))?;
        }

        // A warp for a piece, or more where each thread still gets four words.
        let words = strides.width().div_ceil(16);
        let team = (words / 4).max(words.min(32)).next_power_of_two().min(THREADS as usize);
        let chunk = chunk + (task.skipped * task.cell()) as u64;
        let pitch = (task.chunk_blocks * task.cell()) as u32;
        let (rows, pieces) = (starts.len() * strides.rows().len(), strides.pieces().len());
        let counts = [rows, task.block_ids.len(), pieces, strides.width(), team].map(|n| n as u32);
        let mut parameters = vec![parameter(&chunk), parameter(&pitch), parameter(&table)];
        parameters.extend(counts.iter().map(parameter));
        let kernel = match task.direction {
            Direction::Gather => self.gather,
            Direction::Scatter => self.scatter,
        };
        // SAFETY: these are the parameters of both kernels, and they describe the task.
        unsafe { kernel.launch(&self.stream, BLOCKS, &mut parameters) }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        mem::forget(self.stranded.take());
    }
}
