//! Cuts a call into pieces of one request each. The call's buffers and files stay alive, and it is
//! not answered, until the last of its pieces has dropped.
#![allow(unsafe_code)]

use std::{fs::File, io, mem, os::unix::fs::FileExt, ptr::NonNull, slice, sync::Arc};

use kvrack_backend::{ALIGNMENT, Buffer, BufferMut, Location};
use kvrack_lock::Mutex;
use kvrack_store::Transfer;
use nixl_sys::XferOp;
use tokio::sync::oneshot;

/// A buffer that is written to a file or, if it is the only handle to its memory, read into.
pub(crate) trait Lent: Send + Sync + 'static {
    const OPERATION: XferOp;

    fn place(&self) -> (Location, NonNull<[u8]>);
}

impl Lent for Buffer {
    const OPERATION: XferOp = XferOp::Write;

    fn place(&self) -> (Location, NonNull<[u8]>) {
        (self.location(), self.span())
    }
}

impl Lent for BufferMut {
    const OPERATION: XferOp = XferOp::Read;

    fn place(&self) -> (Location, NonNull<[u8]>) {
        (self.location(), self.span())
    }
}

/// What one request moves.
#[derive(Clone)]
pub(crate) struct Stretch {
    pub(crate) operation: XferOp,
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
}

pub(crate) struct Piece {
    stretch: Stretch,
    call: Arc<dyn Account>,
    transfer: usize,
}

type Moved<B> = Vec<(B, io::Result<usize>)>;
pub(crate) type Answers<B> = oneshot::Receiver<Moved<B>>;

pub(crate) fn cut<B: Lent>(transfers: Vec<Transfer<B>>, most: usize) -> (Vec<Piece>, Answers<B>) {
    let (reply, answers) = oneshot::channel();
    let moved = transfers.into_iter().map(|transfer| (transfer, Mutex::new(Ok(0))));
    let call = Arc::new(Call { moved: moved.collect(), reply: Some(reply) });
    let mut pieces = Vec::new();
    for (transfer, (Transfer { file, offset, len, buffer, .. }, _)) in call.moved.iter().enumerate()
    {
        let (location, span) = buffer.place();
        if location != Location::Host || span.len() < *len {
            let message = "the nixl backend takes only buffers in host memory";
            call.credit(transfer, Err(io::Error::new(io::ErrorKind::Unsupported, message)));
            continue;
        }
        pieces.extend((0..*len).step_by(most).map(|start| {
            let stretch = Stretch {
                operation: B::OPERATION,
                address: span.as_ptr().expose_provenance() + start,
                len: most.min(len - start),
                file: file.clone(),
                offset: offset + start as u64,
            };
            Piece { stretch, call: call.clone(), transfer }
        }));
    }
    (pieces, answers)
}

impl Piece {
    pub(crate) fn stretch(&self) -> &Stretch {
        &self.stretch
    }

    /// Adds to its transfer's count, which the caller sees only after the piece has dropped.
    pub(crate) fn credit(&self, count: io::Result<usize>) {
        self.call.credit(self.transfer, count);
    }

    /// How many of its bytes lie before the end of the file.
    pub(crate) fn within_file(&self) -> io::Result<usize> {
        let Stretch { file, offset, len, .. } = &self.stretch;
        Ok(file.metadata()?.len().saturating_sub(*offset).min(*len as u64) as usize)
    }

    /// The count for a request that a plugin calls done without having looked at its count.
    pub(crate) fn confirm(&self) -> io::Result<usize> {
        let Stretch { operation, address, len, ref file, offset } = self.stretch;
        let within = self.within_file()?;
        if operation == XferOp::Read || within < len {
            return Ok(within);
        }
        let last = len.saturating_sub(ALIGNMENT);
        // SAFETY: `cut` made the stretch within the span of a host buffer, which the call holds.
        // That of a write is sealed, so nothing changes it.
        let sent = unsafe { slice::from_raw_parts((address + last) as *const u8, len - last) };
        ends_with(file, offset + last as u64, sent).map(|()| len)
    }
}

/// A write that failed or was cut short has not changed its last block.
fn ends_with(file: &File, offset: u64, sent: &[u8]) -> io::Result<()> {
    let mut block = BufferMut::zeroed(sent.len());
    let found = block.bytes_mut().map_err(io::Error::other)?;
    file.read_exact_at(found, offset)?;
    let message = "NIXL called a write done whose end is not in the file; check the disk";
    if found == sent { Ok(()) } else { Err(io::Error::other(message)) }
}

trait Account: Send + Sync {
    fn credit(&self, transfer: usize, count: io::Result<usize>);
}

struct Call<B> {
    moved: Vec<(Transfer<B>, Mutex<io::Result<usize>>)>,
    reply: Option<oneshot::Sender<Moved<B>>>,
}

impl<B: Lent> Account for Call<B> {
    fn credit(&self, transfer: usize, count: io::Result<usize>) {
        match (&mut *self.moved[transfer].1.lock(), count) {
            (Ok(sum), Ok(count)) => *sum += count,
            (sum @ Ok(_), Err(error)) => *sum = Err(error),
            (Err(_), _) => {}
        }
    }
}

impl<B> Drop for Call<B> {
    fn drop(&mut self) {
        let answer = |(transfer, mut sum): (Transfer<B>, Mutex<_>)| {
            (transfer.buffer, mem::replace(sum.get_mut(), Ok(0)))
        };
        if let Some(reply) = self.reply.take() {
            let _ = reply.send(self.moved.drain(..).map(answer).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Account for Buffer {
        fn credit(&self, _: usize, _: io::Result<usize>) {}
    }

    #[test]
    fn a_write_is_confirmed_only_once_its_last_block_is_in_the_file() {
        let (len, file) = (3 * ALIGNMENT, Arc::new(tempfile::tempfile().unwrap()));
        let mut buffer = BufferMut::zeroed(len);
        buffer.bytes_mut().unwrap().fill(7);
        let (operation, address) = (XferOp::Write, buffer.span().as_ptr().expose_provenance());
        let stretch = Stretch { operation, address, len, file: file.clone(), offset: 4096 };
        let piece = Piece { stretch, call: Arc::new(buffer.seal()), transfer: 0 };

        file.write_all_at(&vec![7; len - 1], 4096).unwrap();
        assert_eq!(piece.confirm().unwrap(), len - 1);
        file.set_len(1 << 20).unwrap();
        assert!(piece.confirm().unwrap_err().to_string().contains("not in the file"));
        file.write_all_at(&vec![7; len], 4096).unwrap();
        assert_eq!(piece.confirm().unwrap(), len);
    }
}
