//! Cuts a batch into pieces. Each is one vectored read or write, which is resumed until it is whole
//! or can get no further.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::NonNull,
    sync::Arc,
};

use io_uring::{opcode, squeue, types::Fd};
use kvrack_store::{Batch, Direction, Transfer};

/// With parts of at least a block, this also keeps to the kernel's limit of 1024 parts.
const MAX_LEN: usize = 4 << 20;

/// Splits long transfers, so that the device works on their parts at once, and joins short ones
/// that are neighbours in a file, so that they cost one request.
pub(super) fn cut(batch: Arc<Batch>) -> Vec<Piece> {
    let mut in_file_order: Vec<_> = batch.on_host().collect();
    in_file_order.sort_by_key(|(_, transfer, _)| (transfer.file.as_raw_fd(), transfer.offset));

    let mut pieces: Vec<Piece> = Vec::new();
    for (index, Transfer { file, offset, len, .. }, start) in in_file_order {
        for done in (0..*len).step_by(MAX_LEN) {
            let (fd, offset) = (file.as_raw_fd(), offset + done as u64);
            let len = MAX_LEN.min(len - done);
            let mut piece = pieces
                .pop_if(|last| last.can_append(fd, offset, len))
                .unwrap_or_else(|| Piece::new(batch.clone(), fd, offset));
            // SAFETY: the bytes are within the span. The piece holds the batch, which holds the
            // file and the buffer and touches neither. A read has a `BufferMut`, the only handle
            // to its memory, and no two parts of it overlap.
            unsafe { piece.append(index, start.add(done), len) };
            pieces.push(piece);
        }
    }
    pieces
}

pub(super) struct Piece {
    batch: Arc<Batch>,
    fd: RawFd,
    /// Where in the file the rest goes, and how long that is.
    offset: u64,
    len: usize,
    /// The memory that is still to be moved, and the transfer that each part belongs to.
    parts: Vec<libc::iovec>,
    transfers: Vec<usize>,
    /// After an error each part is tried alone, so that a bad sector fails only its own transfer.
    one_by_one: bool,
}

// SAFETY: the pointers lead to memory that `batch` owns, and that may be sent.
unsafe impl Send for Piece {}

impl Piece {
    fn new(batch: Arc<Batch>, fd: RawFd, offset: u64) -> Self {
        let (parts, transfers) = Default::default();
        Self { batch, fd, offset, len: 0, parts, transfers, one_by_one: false }
    }

    pub(super) fn direction(&self) -> Direction {
        self.batch.direction()
    }

    pub(super) fn fd(&self) -> RawFd {
        self.fd
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    fn can_append(&self, fd: RawFd, offset: u64, len: usize) -> bool {
        (fd, offset) == (self.fd, self.offset + self.len as u64) && self.len + len <= MAX_LEN
    }

    /// # Safety
    ///
    /// For as long as the piece lives, its file must stay open and the bytes valid, and nothing
    /// else may write them. If the piece reads the file, nothing else may read them either.
    unsafe fn append(&mut self, transfer: usize, start: NonNull<u8>, len: usize) {
        self.parts.push(libc::iovec { iov_base: start.as_ptr().cast(), iov_len: len });
        self.transfers.push(transfer);
        self.len += len;
    }

    /// Tries to move the rest with one system call.
    pub(super) fn call(&mut self) -> io::Result<usize> {
        let call = match self.direction() {
            Direction::Read => libc::preadv,
            Direction::Write => libc::pwritev,
        };
        let (parts, count) = (self.parts.as_ptr(), self.parts_to_try() as i32);
        // SAFETY: `append` was promised that the file and the parts are fit for this.
        let moved = unsafe { call(self.fd, parts, count, self.offset as libc::off_t) };
        usize::try_from(moved).map_err(|_| io::Error::last_os_error())
    }

    /// A request to move the rest. It points into the piece's heap, so the piece may move, but
    /// must be neither changed nor dropped until the request has completed.
    pub(super) fn request(&self) -> squeue::Entry {
        let (fd, parts, count) = (Fd(self.fd), self.parts.as_ptr(), self.parts_to_try() as u32);
        match self.direction() {
            Direction::Read => opcode::Readv::new(fd, parts, count).offset(self.offset).build(),
            Direction::Write => opcode::Writev::new(fd, parts, count).offset(self.offset).build(),
        }
    }

    /// Takes the outcome of a try, and gives the piece back if it needs another.
    pub(super) fn advance(mut self, outcome: io::Result<usize>) -> Option<Self> {
        match outcome {
            // The end of the file. The transfers stay short.
            Ok(0) => None,
            Ok(moved) => {
                self.skip(moved);
                (self.len > 0).then_some(self)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Some(self),
            Err(_) if self.parts_to_try() > 1 => Some(Self { one_by_one: true, ..self }),
            Err(error) => {
                // A transfer keeps its error, whatever is added later.
                self.batch.add(*self.transfers.first()?, Err(error));
                self.skip(self.parts.first()?.iov_len);
                (self.len > 0).then_some(self)
            }
        }
    }

    fn parts_to_try(&self) -> usize {
        if self.one_by_one { 1 } else { self.parts.len() }
    }

    fn skip(&mut self, mut moved: usize) {
        for (part, &transfer) in self.parts.iter_mut().zip(&self.transfers) {
            let count = moved.min(part.iov_len);
            self.batch.add(transfer, Ok(count));
            part.iov_base = part.iov_base.wrapping_byte_add(count);
            part.iov_len -= count;
            self.offset += count as u64;
            self.len -= count;
            moved -= count;
        }
        let whole = self.parts.iter().take_while(|part| part.iov_len == 0).count();
        self.parts.drain(..whole);
        self.transfers.drain(..whole);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use kvrack_backend::BufferMut;
    use kvrack_store::Payload;

    use super::*;

    /// Has `drive` run one piece that reads `count` transfers of `len` bytes, from `offset` on.
    /// Gives each one's total, or `None` if it has failed, and the bytes of all.
    async fn read(
        (offset, count, len): (u64, usize, usize),
        drive: impl FnOnce(Piece),
    ) -> (Vec<Option<usize>>, Vec<u8>) {
        let mut file = Arc::new(tempfile::tempfile().unwrap());
        file.write_all(b"0123456789").unwrap();
        let transfer = |index| {
            let mut buffer = BufferMut::zeroed(len);
            buffer.bytes_mut().unwrap().fill(b'.');
            let (offset, buffer) = (offset + (index * len) as u64, Payload::Target(buffer));
            Transfer { file: file.clone(), offset, len, buffer }
        };
        let (batch, moved) = Batch::new((0..count).map(transfer).collect());
        let mut piece = Piece::new(batch.clone(), file.as_raw_fd(), offset);
        for (index, _, start) in batch.on_host() {
            // SAFETY: the piece holds the batch, which holds the file and the buffers.
            unsafe { piece.append(index, start, len) };
        }
        drop(batch);
        drive(piece);
        let (mut totals, mut bytes) = (Vec::new(), Vec::new());
        for (buffer, total) in moved.await {
            let Some(Payload::Target(buffer)) = buffer else { panic!("a buffer is missing") };
            totals.push(total.ok());
            bytes.extend(buffer.bytes().unwrap());
        }
        (totals, bytes)
    }

    #[tokio::test]
    async fn a_bad_sector_fails_only_the_transfer_that_has_it() {
        let outcome = read((0, 3, 2), |piece| {
            let mut rest = Some(piece);
            while let Some(mut piece) = rest {
                let is_bad =
                    (piece.offset..piece.offset + 2 * piece.parts_to_try() as u64).contains(&3);
                let outcome = if is_bad { Err(io::ErrorKind::Other.into()) } else { piece.call() };
                rest = piece.advance(outcome);
            }
        });
        assert_eq!(outcome.await, (vec![Some(2), None, Some(2)], b"01..45".to_vec()));
    }

    #[tokio::test]
    async fn a_short_or_interrupted_try_resumes_at_the_right_byte() {
        let start = |piece: Piece| {
            let piece = piece.advance(Err(io::ErrorKind::Interrupted.into())).unwrap();
            piece.advance(Ok(5)).unwrap()
        };
        assert_eq!(read((1, 2, 4), |piece| drop(start(piece))).await.0, [Some(4), Some(1)]);
        let resumed = read((1, 2, 4), |piece| {
            let mut piece = start(piece);
            let outcome = piece.call();
            assert!(piece.advance(outcome).is_none());
        });
        assert_eq!(resumed.await, (vec![Some(4); 2], b".....678".to_vec()));
    }
}
