//! Runs a list of pieces on the calling thread.
#![allow(unsafe_code)]

use std::{io, sync::OnceLock};

use kvrack_backend::{Location, Result};

use crate::{
    context::Context,
    cufile::{Batch, CuFile, End, Piece, Status},
};

/// How much each piece moved, or why all of them have gone [astray](End::Astray).
pub(crate) type Counts = Result<Vec<io::Result<usize>>, Status>;

/// A context and a batch for memory at one location, kept from one list to the next.
pub(crate) struct BatchRunner {
    pub(crate) location: Location,
    batch: Option<Batch>,
    context: Context,
}

impl BatchRunner {
    pub(crate) fn new(location: Location) -> Result<Self> {
        Ok(Self { location, batch: None, context: Context::of(location)? })
    }

    /// A batch says little of why a piece failed, and one failure can stop the pieces after it. So
    /// whatever it leaves undone is tried again alone, and only that try can give an error.
    ///
    /// The first batch to go astray sets `astray`. Each costs its memory, so no other is submitted.
    ///
    /// # Safety
    ///
    /// As [`Batch::run`], but for the context. The pieces fit in a batch.
    pub(crate) unsafe fn run(
        &mut self,
        cufile: &CuFile,
        pieces: &[Piece],
        astray: &OnceLock<Status>,
    ) -> Result<Counts> {
        self.context.within(|| {
            let mut counts = vec![0; pieces.len()];
            if pieces.len() > 1
                && astray.get().is_none()
                && let Ok(batch) =
                    self.batch.take().map_or_else(|| Batch::new(cufile, self.location), Ok)
            {
                // SAFETY: the caller's promise, and the context is current.
                match unsafe { batch.run(pieces, &mut counts) } {
                    End::Idle(batch) => self.batch = Some(batch),
                    End::Refused => {}
                    End::Astray(status) => return Err(*astray.get_or_init(|| status)),
                }
            }
            // SAFETY: as above.
            let finish = |(piece, done)| unsafe { cufile.finish(piece, done) };
            Ok(pieces.iter().zip(counts).map(finish).collect())
        })
    }
}

impl Drop for BatchRunner {
    fn drop(&mut self) {
        let _ = self.context.within(|| self.batch = None);
    }
}
