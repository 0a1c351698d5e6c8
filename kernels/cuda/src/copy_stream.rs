//! One gather or scatter at a time, by the copy engine or by a kernel.

use std::{any::Any, mem};

use crate::{
    Device, DeviceMemory, DevicePages, Direction, PinnedMemory, Place, Result, Stream, Task,
    kernel::{Kernel, THREADS, parameter},
    memory::host,
    task::TABLE,
};

const PTX: &str = concat!(include_str!("paged.ptx"), "\0");

/// A stream, with all that a copy needs, so that none allocates.
pub struct CopyStream {
    stream: Stream,
    gather: Kernel,
    scatter: Kernel,
    /// The kernel's table is written here, and copied to the device ahead of the launch.
    draft: PinnedMemory,
    table: DeviceMemory,
    /// The owner of a chunk whose copy is not known to have ended.
    stranded: Option<Box<dyn Any + Send>>,
}

impl CopyStream {
    /// Streams that can run at the same time.
    pub fn several(device: &Device, count: usize) -> Result<Vec<Self>> {
        let [gather, scatter] = Kernel::load(device, PTX, [c"kvrack_gather", c"kvrack_scatter"])?;
        let stream = |_| {
            let (stream, len) = (device.stream()?, TABLE * size_of::<u64>());
            let (draft, table) = (device.allocate_pinned(len)?, device.allocate(len)?);
            Ok(Self { stream, gather, scatter, draft, table, stranded: None })
        };
        (0..count).map(stream).collect()
    }

    /// Copies, sleeps until that has ended, and gives the chunk's `owner` back.
    ///
    /// After an error too, the device is done with both sides, unless every way of waiting fails,
    /// as in a context that is lost. The stream then keeps `owner` and starts nothing more until a
    /// wait succeeds.
    ///
    /// # Safety
    ///
    /// The pages are live memory of this stream's device. The chunk is where the task says for as
    /// long as `owner` lives. Until the return, nothing else writes either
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
        if task.padding > 0 {
            // SAFETY: the padding belongs to the chunk.
            unsafe { self.stream.zero(task.chunk + task.chunk_bytes() as u64, task.padding) }?;
        }
        // SAFETY: the ids are checked, so all that is touched is the task's.
        unsafe {
            match (task.suits_kernel(&device)?, task.place) {
                (true, Place::Pinned) => self.launch(task, device.mapped(task.chunk)?),
                (true, _) => self.launch(task, task.chunk),
                (false, _) => self.stream.copy_all(task.copies()?),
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
        unsafe { kernel.launch(&self.stream, task.multiprocessors(), &mut parameters) }
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        mem::forget(self.stranded.take());
    }
}
