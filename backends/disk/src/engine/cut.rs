//! From a call's transfers to pieces, in the order in which they start.
#![allow(unsafe_code)]

use std::{os::fd::AsRawFd, sync::Arc};

use kvrack_store::{Batch, Transfer};

use super::piece::Piece;

/// Splits long transfers, so that the device works on their parts at once, and joins short ones
/// that are neighbours in a file, so that they cost one request.
pub(super) fn cut(batch: Arc<Batch>) -> Vec<Piece> {
    let mut in_file_order: Vec<_> = batch.on_host().collect();
    in_file_order.sort_by_key(|(_, transfer, _)| (transfer.file.as_raw_fd(), transfer.offset));

    let mut pieces: Vec<Piece> = Vec::new();
    for (index, Transfer { file, offset, len, .. }, start) in in_file_order {
        for done in (0..*len).step_by(Piece::MAX_LEN) {
            let (fd, offset) = (file.as_raw_fd(), offset + done as u64);
            let len = Piece::MAX_LEN.min(len - done);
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
