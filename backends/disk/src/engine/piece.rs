//! One vectored read or write, resumed until it is whole or can get no further.
#![allow(unsafe_code)]

use std::{io, os::fd::RawFd, ptr::NonNull, sync::Arc};

use io_uring::{opcode, squeue, types::Fd};
use kvrack_store::{Direction, Tally};

pub(super) struct Piece {
    tally: Arc<dyn Tally>,
    direction: Direction,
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

// SAFETY: the pointers lead to memory that `tally` owns, and that may be sent.
unsafe impl Send for Piece {}

impl Piece {
    /// With parts of at least a block, this also keeps to the kernel's limit of 1024 parts.
    pub(super) const MAX_LEN: usize = 4 << 20;

    pub(super) fn new(tally: Arc<dyn Tally>, direction: Direction, fd: RawFd, offset: u64) -> Self {
        Self {
            tally,
            direction,
            fd,
            offset,
            len: 0,
            parts: Vec::new(),
            transfers: Vec::new(),
            one_by_one: false,
        }
    }

    pub(super) fn direction(&self) -> Direction {
        self.direction
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn fd(&self) -> RawFd {
        self.fd
    }

    pub(super) fn can_append(&self, fd: RawFd, offset: u64, len: usize) -> bool {
        (fd, offset) == (self.fd, self.offset + self.len as u64) && self.len + len <= Self::MAX_LEN
    }

    /// # Safety
    ///
    /// For as long as the piece lives, its file must stay open and the bytes valid, and nothing
    /// else may write them. If the piece reads the file, nothing else may read them either.
    pub(super) unsafe fn append(&mut self, transfer: usize, start: NonNull<u8>, len: usize) {
        self.parts.push(libc::iovec { iov_base: start.as_ptr().cast(), iov_len: len });
        self.transfers.push(transfer);
        self.len += len;
    }

    /// Tries to move the rest with one system call.
    pub(super) fn call(&mut self) -> io::Result<usize> {
        let call = match self.direction {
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
        match self.direction {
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
                self.tally.add(*self.transfers.first()?, Err(error));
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
            self.tally.add(transfer, Ok(count));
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
    use std::os::fd::AsRawFd;

    use kvrack_lock::Mutex;

    use super::*;

    /// `None` for a transfer that has failed.
    struct Totals<const N: usize>(Mutex<[Option<usize>; N]>);

    impl<const N: usize> Tally for Totals<N> {
        fn add(&self, transfer: usize, count: io::Result<usize>) {
            let total = &mut self.0.lock()[transfer];
            *total = total.zip(count.ok()).map(|(total, count)| total + count);
        }
    }

    #[test]
    fn a_bad_sector_fails_only_the_transfer_that_has_it() {
        let mut file = tempfile::tempfile().unwrap();
        io::Write::write_all(&mut file, b"012345").unwrap();
        let (mut buffers, tally) = ([[b'.'; 2]; 3], Arc::new(Totals([Some(0); 3].into())));
        let mut piece = Piece::new(tally.clone(), Direction::Read, file.as_raw_fd(), 0);
        for (transfer, buffer) in buffers.iter_mut().enumerate() {
            // SAFETY: the piece ends before the file does, and before the buffers are used again.
            unsafe { piece.append(transfer, NonNull::from(buffer).cast(), 2) };
        }
        let mut rest = Some(piece);
        while let Some(mut piece) = rest {
            let is_bad =
                (piece.offset..piece.offset + 2 * piece.parts_to_try() as u64).contains(&3);
            let outcome = if is_bad { Err(io::ErrorKind::Other.into()) } else { piece.call() };
            rest = piece.advance(outcome);
        }
        assert_eq!(*tally.0.lock(), [Some(2), None, Some(2)]);
        assert_eq!(buffers.as_flattened(), b"01..45");
    }

    #[test]
    fn a_short_or_interrupted_try_resumes_at_the_right_byte() {
        let mut file = tempfile::tempfile().unwrap();
        io::Write::write_all(&mut file, b"0123456789").unwrap();
        let (mut buffers, tally) = ([[b'.'; 4]; 2], Arc::new(Totals([Some(0); 2].into())));
        let mut piece = Piece::new(tally.clone(), Direction::Read, file.as_raw_fd(), 1);
        for (transfer, buffer) in buffers.iter_mut().enumerate() {
            // SAFETY: the piece ends before the file does, and before the buffers are used again.
            unsafe { piece.append(transfer, NonNull::from(buffer).cast(), 4) };
        }
        let piece = piece.advance(Err(io::ErrorKind::Interrupted.into())).unwrap();
        let mut piece = piece.advance(Ok(5)).unwrap();
        assert_eq!(*tally.0.lock(), [Some(4), Some(1)]);
        let outcome = piece.call();
        assert!(piece.advance(outcome).is_none());
        assert_eq!((*tally.0.lock(), buffers.as_flattened()), ([Some(4); 2], &b".....678"[..]));
    }
}
