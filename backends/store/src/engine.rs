//! The part of a store that moves payloads.

use std::{fs::File, io, path::Path, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Info, Result, Segment, async_trait};

/// One payload's way between a buffer and a data file.
///
/// The buffer is [aligned](Buffer::is_aligned), `offset` and `len` are multiples of
/// [`ALIGNMENT`](kvrack_backend::ALIGNMENT), and `len` is within the buffer's span.
#[derive(Debug)]
#[non_exhaustive]
pub struct Transfer<B> {
    /// The data file. A store has one for each folder, for as long as it is open.
    pub file: Arc<File>,
    /// Where in the file.
    pub offset: u64,
    /// How many bytes to move, from the start of the buffer's span.
    pub len: usize,
    /// The memory.
    pub buffer: B,
}

/// Each buffer of a call, and how many of its bytes were moved.
pub type Moved<B> = Vec<(B, io::Result<usize>)>;

/// Moves payloads between buffers and files.
///
/// # Contract
///
/// - Each transfer gets one result, in order: how many bytes were moved. The store takes any
///   count but [`Transfer::len`] for a failure.
/// - A call returns only when all of its I/O has ended, and never blocks the thread.
/// - The store polls every call to its end, unless the runtime shuts down. Even then, the engine
///   must hold each [`Transfer`] until the I/O on it has ended.
/// - When the store closes, the engine drops before the files do, on a thread that may block.
#[async_trait]
pub trait IoEngine: Send + Sync + 'static {
    /// Writes each buffer to its file.
    async fn write(&self, transfers: Vec<Transfer<Buffer>>) -> Vec<io::Result<usize>>;

    /// Fills each buffer from its file, and hands it back.
    async fn read(&self, transfers: Vec<Transfer<BufferMut>>) -> Moved<BufferMut>;

    /// Adds its own limits, abilities and notices, after every file is attached.
    fn describe(&self, _info: &mut Info) {}

    /// Prepares the data file of the folder at `path`. An error stops start-up.
    async fn attach(&self, _path: &Path, _file: &Arc<File>) -> Result<()> {
        Ok(())
    }

    /// See [`Backend::register`](kvrack_backend::Backend::register).
    async fn register(&self, _segment: Segment) -> Result<()> {
        Ok(())
    }

    /// See [`Backend::unregister`](kvrack_backend::Backend::unregister).
    async fn unregister(&self, _segment: u64) -> Result<()> {
        Ok(())
    }
}
