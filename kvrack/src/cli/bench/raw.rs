//! The baseline for a disk: O_DIRECT on one file, from several threads, and nothing else.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use kvrack_backend::{BufferMut, Error, Result};
use rustix::fs::OFlags;

const THREADS: usize = 4;

pub(super) struct RawFile {
    file: File,
    chunk_bytes: usize,
    /// One for each thread to read into.
    buffers: Vec<BufferMut>,
}

impl RawFile {
    pub(super) fn create(path: &Path, chunk_bytes: usize) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create_new(true).custom_flags(OFlags::DIRECT.bits() as i32);
        let file = options.open(path).map_err(|error| {
            Error::input(format!("--dir: {error}; give a folder on a disk that allows O_DIRECT"))
        })?;
        let buffers = (0..THREADS).map(|_| BufferMut::zeroed(chunk_bytes)).collect();
        Ok(Self { file, chunk_bytes, buffers })
    }

    /// `data` must be aligned.
    pub(super) fn write_and_flush(&mut self, data: &[u8]) -> Result<()> {
        self.each_chunk(data.len(), |file, at, buffer| {
            file.write_all_at(&data[at..][..buffer.len()], at as u64)
        })?;
        Ok(self.file.sync_data()?)
    }

    pub(super) fn read(&mut self, bytes: usize) -> Result<()> {
        self.each_chunk(bytes, |file, at, buffer| file.read_exact_at(buffer, at as u64))
    }

    fn each_chunk(
        &mut self,
        bytes: usize,
        work: impl Fn(&File, usize, &mut [u8]) -> io::Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let run = |buffer: &mut BufferMut| -> Result<()> {
            loop {
                match next.fetch_add(self.chunk_bytes, Ordering::Relaxed) {
                    at if at < bytes => work(&self.file, at, buffer.bytes_mut()?)?,
                    _ => return Ok(()),
                }
            }
        };
        thread::scope(|scope| {
            let threads: Vec<_> =
                self.buffers.iter_mut().map(|it| scope.spawn(|| run(it))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
