//! Cuts a call into pieces of one request each.
#![allow(unsafe_code)]

use std::{fs::File, io, os::unix::fs::FileExt, slice, sync::Arc};

use kvrack_backend::{ALIGNMENT, BufferMut};
use kvrack_store::{Batch, Direction, Transfer};

/// What one request moves.
#[derive(Clone)]
pub(crate) struct Stretch {
    pub(crate) direction: Direction,
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
}

pub(crate) struct Piece {
    stretch: Stretch,
    batch: Arc<Batch>,
    transfer: usize,
}

pub(crate) fn cut(batch: Arc<Batch>, most: usize) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for (transfer, Transfer { file, offset, len, .. }, start) in batch.on_host() {
        pieces.extend((0..*len).step_by(most).map(|done| {
            let stretch = Stretch {
                direction: batch.direction(),
                address: start.as_ptr().expose_provenance() + done,
                len: most.min(len - done),
                file: file.clone(),
                offset: offset + done as u64,
            };
            Piece { stretch, batch: batch.clone(), transfer }
        }));
    }
    pieces
}

impl Piece {
    pub(crate) fn stretch(&self) -> &Stretch {
        &self.stretch
    }

    /// Adds to its transfer's count, which the caller sees only after the piece has dropped.
    pub(crate) fn credit(&self, count: io::Result<usize>) {
        self.batch.add(self.transfer, count);
    }

    /// How many of its bytes lie before the end of the file.
    pub(crate) fn within_file(&self) -> io::Result<usize> {
        let Stretch { file, offset, len, .. } = &self.stretch;
        Ok(file.metadata()?.len().saturating_sub(*offset).min(*len as u64) as usize)
    }

    /// The count for a request that a plugin calls done without having looked at its count.
    pub(crate) fn confirm(&self) -> io::Result<usize> {
        let Stretch { direction, address, len, ref file, offset } = self.stretch;
        let within = self.within_file()?;
        if direction == Direction::Read || within < len {
            return Ok(within);
        }
        let last = len.saturating_sub(ALIGNMENT);
        // SAFETY: `cut` made the stretch within the span of a host buffer, which the batch holds.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_confirmed_only_once_its_last_block_is_in_the_file() {
        let (len, file) = (3 * ALIGNMENT, Arc::new(tempfile::tempfile().unwrap()));
        let mut buffer = BufferMut::zeroed(len);
        buffer.bytes_mut().unwrap().fill(7);
        let (direction, address) = (Direction::Write, buffer.span().as_ptr().expose_provenance());
        let stretch = Stretch { direction, address, len, file: file.clone(), offset: 4096 };
        let piece = Piece { stretch, batch: Batch::new(Vec::new()).0, transfer: 0 };

        file.write_all_at(&vec![7; len - 1], 4096).unwrap();
        assert_eq!(piece.confirm().unwrap(), len - 1);
        file.set_len(1 << 20).unwrap();
        assert!(piece.confirm().unwrap_err().to_string().contains("not in the file"));
        file.write_all_at(&vec![7; len], 4096).unwrap();
        assert_eq!(piece.confirm().unwrap(), len);
    }
}
