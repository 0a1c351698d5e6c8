//! Runs a gather or a scatter, in steps, over several threads.
#![allow(unsafe_code)]

use std::{
    io,
    marker::PhantomData,
    ops::Range,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering},
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Pages, Refusal, Span, stream::Instructions};

/// Sizes, in bytes, at which the way of copying changes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tuning {
    /// A smaller chunk may well be in the CPU's cache, and is copied plainly.
    pub(super) stream_from: usize,
    /// What repays the waking of one more thread.
    pub(super) thread_from: usize,
    /// What a thread claims at a time. A thread that starts late just claims fewer.
    pub(super) piece: usize,
    /// What a step copies for each thread.
    pub(super) step: usize,
}

const TUNING: Tuning =
    Tuning { stream_from: 128 << 10, thread_from: 1 << 20, piece: 256 << 10, step: 4 << 20 };

/// More than any memory bus can feed.
const MAX_THREADS: usize = 64;

/// Gathers and scatters. Any number of threads may use one at once.
#[derive(Debug)]
pub struct Copier {
    /// The threads besides the caller's.
    helpers: Option<ThreadPool>,
    pub(super) instructions: Instructions,
    pub(super) tuning: Tuning,
}

impl Copier {
    /// Copies with up to `threads` threads, from 1 to 64, of which one is the caller's.
    pub fn new(threads: usize) -> io::Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            let message = format!("cannot copy with {threads} threads; choose 1 to {MAX_THREADS}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads - 1)
            .thread_name(|index| format!("kvrack-copy-{index}"));
        Ok(Self {
            helpers: (threads > 1).then(|| pool.build()).transpose().map_err(io::Error::other)?,
            instructions: Instructions::available().next().unwrap_or(Instructions::Portable),
            tuning: TUNING,
        })
    }

    /// What large copies can use on this CPU, the fastest first.
    pub fn instruction_sets() -> impl Iterator<Item = &'static str> {
        Instructions::available().map(Instructions::name)
    }

    /// The same with another of the [instruction sets](Self::instruction_sets).
    pub fn using(self, name: &str) -> Option<Self> {
        let instructions = Instructions::available().find(|it| it.name() == name)?;
        Some(Self { instructions, ..self })
    }

    /// What large copies use on this CPU: `avx512`, `avx2` or `portable`.
    pub fn instruction_set(&self) -> &'static str {
        self.instructions.name()
    }

    /// Prepares to copy these blocks into `chunk`, which they must fill exactly.
    pub fn gather<'a>(
        &'a self,
        pages: &'a Pages<'a>,
        block_ids: &'a [u32],
        chunk: &'a mut [u8],
    ) -> Result<Transfer<'a>, Refusal> {
        pages.strides().check_source(block_ids)?;
        self.transfer(Direction::Gather, pages, block_ids, chunk.into())
    }

    /// Prepares to copy `chunk` into these blocks, which it must fill exactly.
    pub fn scatter<'a>(
        &'a self,
        pages: &'a mut Pages<'_>,
        block_ids: &'a [u32],
        chunk: &'a [u8],
    ) -> Result<Transfer<'a>, Refusal> {
        pages.strides().check_destination(block_ids)?;
        self.transfer(Direction::Scatter, pages, block_ids, chunk.into())
    }

    fn transfer<'a>(
        &'a self,
        direction: Direction,
        pages: &'a Pages<'a>,
        block_ids: &'a [u32],
        chunk: NonNull<[u8]>,
    ) -> Result<Transfer<'a>, Refusal> {
        let (len, wanted) = (chunk.len(), pages.strides().chunk_bytes(block_ids)?);
        if len != wanted {
            let count = block_ids.len();
            return Err(Refusal(format!(
                "the chunk has {len} bytes, but {count} blocks have {wanted}"
            )));
        }
        Ok(Transfer {
            copier: self,
            direction,
            pages,
            block_ids,
            chunk,
            done: 0,
            borrow: PhantomData,
        })
    }

    fn threads(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, ThreadPool::current_num_threads)
    }
}

#[derive(Clone, Copy, Debug)]
enum Direction {
    Gather,
    Scatter,
}

/// A checked copy. Memory is touched only during its calls, so it may be dropped between any two.
#[derive(Debug)]
#[must_use = "nothing is copied until `step` or `finish`"]
pub struct Transfer<'a> {
    copier: &'a Copier,
    direction: Direction,
    /// Borrowed exclusively for a scatter.
    pages: &'a Pages<'a>,
    block_ids: &'a [u32],
    /// Borrowed exclusively for a gather.
    chunk: NonNull<[u8]>,
    done: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: `chunk` stands for a borrowed slice, and the other fields are `Send`.
unsafe impl Send for Transfer<'_> {}
// SAFETY: only `step` shares it for copying, among threads that take disjoint parts.
unsafe impl Sync for Transfer<'_> {}

impl Transfer<'_> {
    /// Copies the next few megabytes, which takes about half a millisecond, and says whether any
    /// are left.
    pub fn step(&mut self) -> bool {
        let (tuning, threads) = (self.copier.tuning, self.copier.threads());
        let end = self.chunk.len().min(self.done + tuning.step * threads);
        let part = std::mem::replace(&mut self.done, end)..end;
        let threads = threads.min(part.len() / tuning.thread_from);
        match self.copier.helpers.as_ref().filter(|_| threads > 1) {
            // SAFETY: `self` is borrowed exclusively, so no other part is being copied.
            None => unsafe { self.copy(part) },
            Some(helpers) => {
                let next = AtomicUsize::new(part.start);
                let work = || {
                    while let start = next.fetch_add(tuning.piece, Ordering::Relaxed)
                        && start < end
                    {
                        // SAFETY: the counter gives each piece to one thread.
                        unsafe { self.copy(start..end.min(start + tuning.piece)) };
                    }
                };
                helpers.in_place_scope(|scope| {
                    (1..threads).for_each(|_| scope.spawn(|_| work()));
                    work();
                });
            }
        }
        end < self.chunk.len()
    }

    /// Copies all that is left.
    pub fn finish(mut self) {
        while self.step() {}
    }

    /// # Safety
    ///
    /// `part` is within the chunk, and no other thread is copying any of it.
    unsafe fn copy(&self, part: Range<usize>) {
        let streams = self.chunk.len() >= self.copier.tuning.stream_from;
        let instructions = if streams { self.copier.instructions } else { Instructions::Portable };
        let spans = self.pages.strides().runs_within(self.block_ids, part).map(|run| {
            let paged = self.pages.address(run);
            let packed = self.chunk.cast::<u8>().as_ptr().wrapping_add(run.position);
            match self.direction {
                Direction::Gather => Span { from: paged, to: packed, len: run.len },
                Direction::Scatter => Span { from: packed, to: paged, len: run.len },
            }
        });
        // SAFETY: ids and length were checked, so each run is within the chunk and its allocation.
        // The destination is borrowed exclusively, and no two bytes share one: strides and
        // allocations do not overlap, and a scatter names no block twice.
        unsafe { instructions.copy(spans) };
    }
}
