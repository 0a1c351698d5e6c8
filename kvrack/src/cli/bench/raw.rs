//! The baseline for a disk: O_DIRECT on one file, from several threads, and nothing else.

use std::{
    fs::File,
    hint::black_box,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Instant,
};

use kvrack_backend::{Buffer, BufferMut, Result};
use kvrack_kernels::checksum;

use super::{
    args::MIB,
    setup::{direct_file, pooled},
};

const THREAD_COUNTS: [usize; 3] = [4, 16, 64];
const MOST_IN_FLIGHT: usize = 512 * MIB;

pub(super) struct RawFile {
    file: File,
    chunks: Vec<Buffer>,
    /// One for each thread to read into.
    buffers: Vec<BufferMut>,
    writers: usize,
    readers: usize,
    /// Whether it also copies and sums each chunk, as kvrack must.
    pub(super) checked: bool,
}

impl RawFile {
    /// A file for `data`, with as many threads for each way as suit this disk best.
    pub(super) fn create(path: &Path, data: &[u8], chunk_bytes: usize) -> Result<Self> {
        let file = direct_file(path)?;
        let most = (MOST_IN_FLIGHT.min(data.len()) / chunk_bytes).min(THREAD_COUNTS[2]);
        let (chunks, buffers) = pooled(data, chunk_bytes, most)?;
        let mut raw = Self { file, chunks, buffers, writers: 1, readers: 1, checked: false };
        raw.write_and_flush()?;
        raw.writers = fastest(|threads| {
            raw.writers = threads;
            raw.write_and_flush()
        })?;
        raw.readers = fastest(|threads| {
            raw.readers = threads;
            raw.read()
        })?;
        Ok(raw)
    }

    pub(super) fn write_and_flush(&mut self) -> Result<()> {
        let checked = self.checked;
        self.each_chunk(self.writers, |file, at, chunk, buffer| {
            if !checked {
                return file.write_all_at(chunk, at);
            }
            buffer.copy_from_slice(chunk);
            black_box(checksum(&[buffer]));
            file.write_all_at(buffer, at)
        })?;
        Ok(self.file.sync_data()?)
    }

    pub(super) fn read(&mut self) -> Result<()> {
        let checked = self.checked;
        self.each_chunk(self.readers, |file, at, _, buffer| {
            file.read_exact_at(buffer, at)?;
            black_box(checked.then(|| checksum(&[buffer])));
            Ok(())
        })
    }

    fn each_chunk(
        &mut self,
        threads: usize,
        work: impl Fn(&File, u64, &[u8], &mut [u8]) -> io::Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let run = |buffer: &mut BufferMut| -> Result<()> {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(chunk) = self.chunks.get(index) else { return Ok(()) };
                work(
                    &self.file,
                    (index * chunk.len()) as u64,
                    chunk.bytes()?,
                    buffer.bytes_mut()?,
                )?;
            }
        };
        thread::scope(|scope| {
            let buffers = self.buffers.iter_mut().take(threads);
            let threads: Vec<_> = buffers.map(|buffer| scope.spawn(|| run(buffer))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}

/// The number of threads that takes the least time over three tries of each.
fn fastest(mut run: impl FnMut(usize) -> Result<()>) -> Result<usize> {
    let mut totals = THREAD_COUNTS.map(|threads| (0, threads));
    for _ in 0..3 {
        for (nanos, threads) in &mut totals {
            let start = Instant::now();
            run(*threads)?;
            *nanos += start.elapsed().as_nanos();
        }
    }
    totals.sort_unstable();
    Ok(totals[0].1)
}
