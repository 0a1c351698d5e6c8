//! Gathers and scatters, by the copy engine alone or with a kernel's help.
//!
//! A kernel never touches host memory, since its slow accesses hold up the model's own: on an H100
//! they made a decode step take up to several times as long. So it packs pages into a bounce buffer
//! on the device, or unpacks them from there, and the copy engine moves that across the link.

use std::{any::Any, mem, ops::Range};

use crate::{
    Device, DeviceMemory, DevicePages, Direction, PinnedMemory, Place, Result, Stream, Task,
    kernel::{Kernel, THREADS, parameter},
    memory::host,
    task::{BOUNCE_BYTES, TABLE},
};

const PTX: &str = concat!(include_str!("paged.ptx"), "\0");

/// A stream, with all the memory that a copy needs, so that none allocates any on the device.
pub struct CopyStream {
    stream: Stream,
    gather: Kernel,
    scatter: Kernel,
    /// The kernel's table is written here, and copied to the device ahead of the launch.
    draft: PinnedMemory,
    table: DeviceMemory,
    bounce: DeviceMemory,
    /// The owner of chunks whose copy is not known to have ended.
    stranded: Option<Box<dyn Any + Send>>,
}

impl CopyStream {
    /// Streams that can run at the same time.
    pub fn several(device: &Device, count: usize) -> Result<Vec<Self>> {
        let [gather, scatter] = Kernel::load(device, PTX, [c"kvrack_gather", c"kvrack_scatter"])?;
        let stream = |_| {
            let (stream, len) = (device.stream()?, TABLE * size_of::<u64>());
            let (draft, table) = (device.allocate_pinned(len)?, device.allocate(len)?);
            let bounce = device.allocate(BOUNCE_BYTES)?;
            Ok(Self { stream, gather, scatter, draft, table, bounce, stranded: None })
        };
        (0..count).map(stream).collect()
    }

    /// Copies, sleeps until that has ended, and gives the chunks' `owner` back.
    ///
    /// After an error too, the device is done with both sides, unless every way of waiting fails,
    /// as in a context that is lost. The stream then keeps `owner` and starts nothing more until a
    /// wait succeeds.
    ///
    /// # Safety
    ///
    /// The pages are live memory of this stream's device. Each chunk is where its task says for as
    /// long as `owner` lives. Until the return, nothing else writes either side, or reads the one
    /// that is written.
    pub unsafe fn run<T: Send + 'static>(&mut self, tasks: &[Task], owner: T) -> Result<T> {
        tasks.iter().try_for_each(Task::check)?;
        let _bound = self.stream.device.bind()?;
        if self.stranded.is_some() {
            self.stream.drain()?;
            self.stranded = None;
        }
        // SAFETY: the caller's promise, since every way out of here waits or keeps `owner`.
        let queued = unsafe { self.queue(tasks) };
        let ended = self.stream.finish();
        if let Err(error) = &ended
            && self.stream.drain().is_err()
        {
            self.stranded = Some(Box::new(owner));
            return Err(error.clone());
        }
        queued.and(ended).map(|()| owner)
    }

    /// # Safety
    ///
    /// As for [`run`](Self::run), and the tasks are checked.
    unsafe fn queue(&mut self, tasks: &[Task]) -> Result<()> {
        let (mut by_kernel, mut copies) = (Vec::new(), Vec::new());
        for task in tasks {
            if task.padding > 0 {
                // SAFETY: the padding belongs to the chunk.
                unsafe { self.stream.zero(task.chunk + task.chunk_bytes() as u64, task.padding) }?;
            }
            match task.suits_kernel(&self.stream.device)? {
                true => by_kernel.push(task),
                false => copies.push(task.copies()?),
            }
        }
        // SAFETY: the ids are checked, so all that is touched is the tasks'.
        unsafe { self.stream.copy_all(copies.into_iter().flatten()) }?;

        let alike = by_kernel.chunk_by(|one, next| one.shares_a_launch_with(next));
        let groups = alike.flat_map(|tasks| tasks.chunks(tasks[0].chunks_in_a_launch()));
        let launches = groups.flat_map(|tasks| tasks[0].row_ranges().map(move |it| (tasks, it)));
        for (number, (tasks, rows)) in launches.enumerate() {
            if number > 0 {
                // The launch before may not have read the draft yet.
                self.stream.finish()?;
            }
            // SAFETY: as above.
            unsafe { self.through_kernel(tasks, rows) }?;
        }
        Ok(())
    }

    /// Queues the copy of some rows of chunks that share a launch.
    ///
    /// # Safety
    ///
    /// As for [`queue`](Self::queue). They fit the table and the bounce buffer, and no earlier launch
    /// is under way.
    unsafe fn through_kernel(&mut self, tasks: &[&Task], rows: Range<usize>) -> Result<()> {
        let (first, mut copies, mut cells) = (tasks[0], Vec::new(), Vec::new());
        let (offset, len) = ((rows.start * first.pitch()) as u64, rows.len() * first.pitch());
        for (slot, task) in tasks.iter().enumerate() {
            let mut start = task.chunk + offset;
            if task.place == Place::Host {
                let bounce = self.bounce.address() + (slot * len) as u64;
                copies.extend(task.split(start, bounce, len));
                start = bounce;
            }
            let blocks = task.skipped..task.skipped + task.block_ids.len();
            cells.extend(blocks.map(|block| start + (block * task.cell()) as u64));
        }
        // SAFETY: the caller's promise. The stream runs these in order.
        unsafe {
            if first.direction == Direction::Scatter {
                self.stream.copy_all(copies.drain(..))?;
            }
            self.launch(tasks, rows, cells)?;
            self.stream.copy_all(copies.into_iter())
        }
    }

    /// `cells` has the address of each block in the first of the `rows`.
    ///
    /// # Safety
    ///
    /// As for [`through_kernel`](Self::through_kernel).
    unsafe fn launch(
        &mut self,
        tasks: &[&Task],
        rows: Range<usize>,
        cells: Vec<u64>,
    ) -> Result<()> {
        let (task, DevicePages { strides, starts }) = (tasks[0], &*tasks[0].pages);
        let all = starts.iter().flat_map(|start| strides.rows().map(move |at| start + at as u64));
        let ids = tasks.iter().flat_map(|task| &task.block_ids);
        let counts = [rows.len(), cells.len(), strides.pieces().len()];
        let entries: Vec<_> = (all.skip(rows.start).take(rows.len()))
            .chain(ids.map(|&id| u64::from(id) * strides.block_stride() as u64))
            .chain(cells)
            .chain(strides.pieces().map(|at| at as u64))
            .collect();
        assert!(entries.len() <= TABLE);
        let table = self.table.address();
        // SAFETY: both tables have room for these entries, and the launch before has ended.
        unsafe {
            host::<u64>(self.draft.address()).copy_from(entries.as_ptr(), entries.len());
            self.stream.copy(table, self.draft.address(), size_of_val(&*entries))?;
        }

        // A warp for a piece, or more where each thread still gets four words.
        let words = strides.width().div_ceil(16);
        let team = (words / 4).max(words.min(32)).next_power_of_two().min(THREADS as usize);
        let [pitch, width, team] = [task.pitch(), strides.width(), team].map(|it| it as u32);
        let counts = counts.map(|count| count as u32);
        let mut parameters = vec![parameter(&pitch), parameter(&table)];
        parameters.extend(counts.iter().chain([&width, &team]).map(parameter));
        let kernel = match task.direction {
            Direction::Gather => self.gather,
            Direction::Scatter => self.scatter,
        };
        // SAFETY: these are the parameters of both kernels, and they describe the tasks.
        unsafe { kernel.launch(&self.stream, task.multiprocessors(), &mut parameters) }
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        mem::forget(self.stranded.take());
    }
}
