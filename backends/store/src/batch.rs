//! For an engine that cuts a call's transfers into pieces. Each piece holds the call's [`Batch`],
//! which keeps its buffers and files alive, and answers when the last piece is gone.

use std::{io, mem, ptr::NonNull, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Location};
use kvrack_lock::Mutex;
use tokio::sync::oneshot;

use crate::{Moved, Transfer};

/// Which way bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From a file to a buffer.
    Read,
    /// From a buffer to a file.
    Write,
}

/// A buffer whose type says which way its bytes may go.
pub trait Payload: Send + Sync + 'static {
    /// Only the sole handle to its memory is read into.
    const DIRECTION: Direction;

    /// Where it is, and its span.
    fn memory(&self) -> (Location, NonNull<[u8]>);
}

impl Payload for Buffer {
    const DIRECTION: Direction = Direction::Write;

    fn memory(&self) -> (Location, NonNull<[u8]>) {
        (self.location(), self.span())
    }
}

impl Payload for BufferMut {
    const DIRECTION: Direction = Direction::Read;

    fn memory(&self) -> (Location, NonNull<[u8]>) {
        (self.location(), self.span())
    }
}

/// A [`Batch`] as its pieces see it, whatever its direction.
pub trait Tally: Send + Sync {
    /// Adds to what a transfer has moved. After an error the transfer keeps that.
    fn add(&self, transfer: usize, count: io::Result<usize>);
}

/// One call's transfers. It touches neither their files nor their bytes.
pub struct Batch<B> {
    transfers: Vec<Transfer<B>>,
    counts: Mutex<Vec<io::Result<usize>>>,
    reply: Option<oneshot::Sender<Moved<B>>>,
}

impl<B: Payload> Batch<B> {
    /// The batch, and its answer, which comes once the last handle to it has dropped.
    pub fn new(transfers: Vec<Transfer<B>>) -> (Arc<Self>, impl Future<Output = Moved<B>>) {
        let (reply, answer) = oneshot::channel();
        let counts = Mutex::new(transfers.iter().map(|_| Ok(0)).collect());
        let batch = Arc::new(Self { transfers, counts, reply: Some(reply) });
        (batch, async { answer.await.unwrap_or_default() })
    }

    /// Each transfer that lies within host memory, with its number and its first byte. The others
    /// fail.
    pub fn on_host(&self) -> impl Iterator<Item = (usize, &Transfer<B>, NonNull<u8>)> {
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
}

impl<B: Payload> Tally for Batch<B> {
    fn add(&self, transfer: usize, count: io::Result<usize>) {
        let total = &mut self.counts.lock()[transfer];
        if let Ok(so_far) = *total {
            *total = count.map(|count| so_far + count);
        }
    }
}

impl<B> Drop for Batch<B> {
    fn drop(&mut self) {
        let buffers = mem::take(&mut self.transfers).into_iter().map(|transfer| transfer.buffer);
        let moved = buffers.zip(mem::take(self.counts.get_mut())).collect();
        if let Some(reply) = self.reply.take() {
            // If no one waits any more, the buffers end here.
            let _ = reply.send(moved);
        }
    }
}
