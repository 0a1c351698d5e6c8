//! One call's transfers. An engine cuts them into pieces, and each piece holds the [`Batch`], which
//! keeps the buffers and files alive and answers when the last piece is gone.

use std::{fs::File, io, mem, ptr::NonNull, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Location};
use kvrack_lock::Mutex;
use tokio::sync::oneshot;

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a file to a buffer.
    Read,
    /// From a buffer to a file.
    Write,
}

/// The memory of a transfer.
pub enum Payload {
    /// What is written to the file.
    Source(Buffer),
    /// What the file is read into.
    Target(BufferMut),
}

impl Payload {
    /// Where it is, and its span.
    pub fn memory(&self) -> (Location, NonNull<[u8]>) {
        match self {
            Self::Source(buffer) => (buffer.location(), buffer.span()),
            Self::Target(buffer) => (buffer.location(), buffer.span()),
        }
    }
}

/// One payload's way between a buffer and a data file.
///
/// The buffer is [aligned](Buffer::is_aligned), `offset` and `len` are multiples of
/// [`ALIGNMENT`](kvrack_backend::ALIGNMENT), and `len` is within the buffer's span.
pub struct Transfer {
    /// The data file. A store has one for each folder, for as long as it is open.
    pub file: Arc<File>,
    /// Where in the file.
    pub offset: u64,
    /// How many bytes to move, from the start of the buffer's span.
    pub len: usize,
    /// The memory.
    pub buffer: Payload,
}

/// A transfer's buffer, unless it was [abandoned](Batch::abandon), and how many bytes were moved.
pub(crate) type Moved = (Option<Payload>, io::Result<usize>);

/// Transfers that all go the same way. It touches neither their files nor their bytes.
pub struct Batch {
    direction: Direction,
    transfers: Vec<Transfer>,
    counts: Mutex<Vec<io::Result<usize>>>,
    abandoned: Mutex<Vec<usize>>,
    reply: Option<oneshot::Sender<Vec<Moved>>>,
}

impl Batch {
    /// The batch, and its answer, which comes once the last handle to it has dropped.
    pub fn new(transfers: Vec<Transfer>) -> (Arc<Self>, impl Future<Output = Vec<Moved>>) {
        let reads = transfers.iter().all(|it| matches!(it.buffer, Payload::Target(_)));
        let direction = if reads { Direction::Read } else { Direction::Write };
        let (reply, answer) = oneshot::channel();
        let counts = Mutex::new(transfers.iter().map(|_| Ok(0)).collect());
        let batch =
            Self { direction, transfers, counts, abandoned: Mutex::default(), reply: Some(reply) };
        (Arc::new(batch), async { answer.await.unwrap_or_default() })
    }

    /// It is `Read` only if each buffer is the sole handle to its memory.
    pub fn direction(&self) -> Direction {
        self.direction
    }

    /// The transfers, whose positions here are their numbers.
    pub fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }

    /// Each transfer that lies within host memory, with its number and its first byte. The others
    /// fail.
    pub fn on_host(&self) -> impl Iterator<Item = (usize, &Transfer, NonNull<u8>)> {
        self.transfers.iter().enumerate().filter_map(|(index, transfer)| {
            let (location, span) = transfer.buffer.memory();
            if location == Location::Host && transfer.len <= span.len() {
                return Some((index, transfer, span.cast()));
            }
            let message = "the backend takes only buffers in host memory";
            self.add(index, Err(io::Error::new(io::ErrorKind::Unsupported, message)));
            None
        })
    }

    /// Adds to what a transfer has moved. After an error the transfer keeps that.
    pub fn add(&self, transfer: usize, count: io::Result<usize>) {
        let total = &mut self.counts.lock()[transfer];
        if let Ok(so_far) = *total {
            *total = count.map(|count| so_far + count);
        }
    }

    /// Keeps the buffers and files of these transfers for good, since their I/O may never end.
    pub fn abandon(&self, transfers: &[usize]) {
        self.abandoned.lock().extend(transfers);
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let buffers = self.transfers.drain(..).enumerate().map(|(index, transfer)| {
            if self.abandoned.get_mut().contains(&index) {
                mem::forget(transfer);
                return None;
            }
            Some(transfer.buffer)
        });
        let moved = buffers.zip(mem::take(self.counts.get_mut())).collect();
        if let Some(reply) = self.reply.take() {
            // If no one waits any more, the buffers end here.
            let _ = reply.send(moved);
        }
    }
}
