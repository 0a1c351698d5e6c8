//! One call's transfers: cuts them into pieces, keeps their buffers and files alive for as long as
//! any piece exists, and answers when the last is gone.
#![allow(unsafe_code)]

use std::{io, mem, os::fd::AsRawFd, ptr::NonNull, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Location};
use kvrack_lock::Mutex;
use kvrack_store::Transfer;
use tokio::sync::oneshot;

use super::{
    Queue,
    piece::{Direction, Piece, Tally},
};

/// A buffer whose type says which way its bytes may go.
pub(super) trait Payload: Send + Sync + 'static {
    const DIRECTION: Direction;

    /// The span, if the CPU can address it.
    fn host_span(&self) -> Option<NonNull<[u8]>>;
}

impl Payload for Buffer {
    const DIRECTION: Direction = Direction::Write;

    fn host_span(&self) -> Option<NonNull<[u8]>> {
        (self.location() == Location::Host).then(|| self.span())
    }
}

impl Payload for BufferMut {
    const DIRECTION: Direction = Direction::Read;

    fn host_span(&self) -> Option<NonNull<[u8]>> {
        (self.location() == Location::Host).then(|| self.span())
    }
}

type Answers<B> = Vec<(B, io::Result<usize>)>;

struct Batch<B> {
    transfers: Vec<Transfer<B>>,
    counts: Mutex<Vec<io::Result<usize>>>,
    reply: Option<oneshot::Sender<Answers<B>>>,
}

pub(super) async fn run<B: Payload>(queue: &impl Queue, transfers: Vec<Transfer<B>>) -> Answers<B> {
    if transfers.is_empty() {
        return Vec::new();
    }
    let (reply, answers) = oneshot::channel();
    let counts = Mutex::new(transfers.iter().map(|_| Ok(0)).collect());
    queue.submit(cut(Arc::new(Batch { transfers, counts, reply: Some(reply) })));
    answers.await.unwrap_or_default()
}

/// Splits long transfers, so that the device works on their parts at once, and joins short ones
/// that are neighbours in a file, so that they cost one request.
fn cut<B: Payload>(batch: Arc<Batch<B>>) -> Vec<Piece> {
    let mut in_file_order: Vec<_> = batch.transfers.iter().enumerate().collect();
    in_file_order.sort_by_key(|(_, transfer)| (transfer.file.as_raw_fd(), transfer.offset));

    let mut pieces: Vec<Piece> = Vec::new();
    for (index, Transfer { file, offset, len, buffer, .. }) in in_file_order {
        let Some(span) = buffer.host_span().filter(|span| *len <= span.len()) else {
            let message = "the disk backend takes only buffers in host memory";
            batch.add(index, Err(io::Error::new(io::ErrorKind::Unsupported, message)));
            continue;
        };
        for done in (0..*len).step_by(Piece::MAX_LEN) {
            let (fd, offset) = (file.as_raw_fd(), offset + done as u64);
            let len = Piece::MAX_LEN.min(len - done);
            let mut piece = pieces
                .pop_if(|last| last.can_append(fd, offset, len))
                .unwrap_or_else(|| Piece::new(batch.clone(), B::DIRECTION, fd, offset));
            // SAFETY: the bytes are within the span. The piece holds the batch, which holds the
            // file and the buffer and touches neither. A read has a `BufferMut`, the only handle
            // to its memory, and no two parts of it overlap.
            unsafe { piece.append(index, span.cast::<u8>().add(done), len) };
            pieces.push(piece);
        }
    }
    take_turns(pieces)
}

/// Interleaves the pieces of different files, which keeps the disks of all folders busy.
fn take_turns(pieces: Vec<Piece>) -> Vec<Piece> {
    let turns =
        pieces.chunk_by(|a, b| a.fd() == b.fd()).flat_map(|of_one_file| 0..of_one_file.len());
    let mut numbered: Vec<_> = turns.collect::<Vec<_>>().into_iter().zip(pieces).collect();
    numbered.sort_by_key(|&(turn, _)| turn);
    numbered.into_iter().map(|(_, piece)| piece).collect()
}

impl<B: Payload> Tally for Batch<B> {
    fn add(&self, index: usize, count: io::Result<usize>) {
        let total = &mut self.counts.lock()[index];
        if let Ok(so_far) = *total {
            *total = count.map(|count| so_far + count);
        }
    }
}

impl<B> Drop for Batch<B> {
    fn drop(&mut self) {
        let buffers = mem::take(&mut self.transfers).into_iter().map(|transfer| transfer.buffer);
        let answers = buffers.zip(mem::take(self.counts.get_mut())).collect();
        if let Some(reply) = self.reply.take() {
            // If no one waits any more, the buffers end here.
            let _ = reply.send(answers);
        }
    }
}
