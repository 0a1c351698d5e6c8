//! Runs a list of pieces on the calling thread.
#![allow(unsafe_code)]

use std::io;

use kvrack_backend::{Location, Result};

use crate::{
    context::Context,
    cufile::{Batch, CuFile, Piece},
};

/// A context and a batch for memory at one location, kept from one list to the next.
pub(crate) struct Lane {
    pub(crate) location: Location,
    batch: Option<Batch>,
    context: Context,
}

impl Lane {
    pub(crate) fn new(location: Location) -> Result<Self> {
        Ok(Self { location, batch: None, context: Context::of(location)? })
    }

    /// How much each piece moved.
    ///
    /// A batch says little of why a piece failed, and one failure can stop the pieces after it. So
    /// whatever it leaves undone is tried again alone, and only that try can give an error.
    ///
    /// # Safety
    ///
    /// As [`CuFile::finish`] for each piece, but for the context. They fit in a batch.
    pub(crate) unsafe fn run(
        &mut self,
        cufile: &CuFile,
        pieces: &[Piece],
    ) -> Result<Vec<io::Result<usize>>> {
        self.context.within(|| {
            let mut counts = vec![0; pieces.len()];
            if pieces.len() > 1 {
                let batch = self.batch.take().or_else(|| Batch::new(cufile).ok());
                // SAFETY: the caller's promise, and the context is current.
                self.batch = batch.and_then(|batch| unsafe { batch.run(pieces, &mut counts) });
            }
            // SAFETY: as above.
            let finish = |(piece, done)| unsafe { cufile.finish(piece, done) };
            pieces.iter().zip(counts).map(finish).collect()
        })
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let _ = self.context.within(|| self.batch = None);
    }
}
