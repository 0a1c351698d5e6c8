//! The two I/O engines. Both cut a batch of transfers into pieces, and differ only in the queue
//! that runs them.

mod cut;
mod piece;
mod ring;
mod threads;

use std::io;

use kvrack_backend::{Buffer, BufferMut, async_trait};
use kvrack_store::{Batch, IoEngine, Moved, Payload, Transfer};

use self::piece::Piece;
pub(crate) use self::{ring::Ring, threads::Threads};

/// Runs pieces in the background. Dropping a queue waits for those that it has started.
trait Queue: Send + Sync + 'static {
    /// Takes pieces, and drops each when its I/O has ended.
    fn submit(&self, pieces: Vec<Piece>);
}

/// An engine over [`Ring`] or [`Threads`].
pub(crate) struct Engine<Q>(pub(crate) Q);

#[async_trait]
impl<Q: Queue> IoEngine for Engine<Q> {
    async fn write(&self, transfers: Vec<Transfer<Buffer>>) -> Vec<io::Result<usize>> {
        run(&self.0, transfers).await.into_iter().map(|(_, count)| count).collect()
    }

    async fn read(&self, transfers: Vec<Transfer<BufferMut>>) -> Moved<BufferMut> {
        run(&self.0, transfers).await
    }
}

async fn run<B: Payload>(queue: &impl Queue, transfers: Vec<Transfer<B>>) -> Moved<B> {
    if transfers.is_empty() {
        return Vec::new();
    }
    let (batch, moved) = Batch::new(transfers);
    queue.submit(cut::cut(batch));
    moved.await
}
