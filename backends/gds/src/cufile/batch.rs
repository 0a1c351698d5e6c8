//! Many pieces for one submission.
#![allow(unsafe_code)]

use std::{ffi::c_uint, mem, thread, time::Duration};

use kvrack_backend::Location;
use kvrack_store::Direction;

use super::{
    CuFile, Piece, Status,
    api::{self, Api, Event, Parameters, Pointer},
};

const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// A queue of cuFile, with room for [`CuFile::max_batch`] pieces.
pub(crate) struct Batch {
    api: Api,
    raw: Pointer,
    /// Whether pieces go by DMA, and not through cuFile's own reads and writes.
    is_dma: bool,
    /// cuFile 1.20 ignores the offset of a piece in host memory, and reports success. So only DMA
    /// to a device, which needs the registered base, is given one.
    takes_offsets: bool,
    /// cuFile may point into these for as long as the pieces run.
    submitted: Vec<Parameters>,
}

/// What is left of a batch that has run.
pub(crate) enum End {
    /// Every piece has ended, and the batch can run again.
    Idle(Batch),
    /// It was refused, and nothing is running.
    Refused,
    /// It was refused, and nothing says which pieces have started or when they end.
    Astray(Status),
}

impl Batch {
    pub(crate) fn new(cufile: &CuFile, location: Location) -> Result<Self, Status> {
        let mut raw = 0;
        // SAFETY: it writes one handle.
        unsafe { (cufile.api.set_up)(&raw mut raw, cufile.max_batch as c_uint) }.check()?;
        let is_dma = cufile.compatibility.is_none();
        let takes_offsets = is_dma && location != Location::Host;
        Ok(Self { api: cufile.api, raw, is_dma, takes_offsets, submitted: Vec::new() })
    }

    /// Runs the pieces to their end, and sets `counts` for those that did not fail.
    ///
    /// # Safety
    ///
    /// As [`CuFile::finish`] for each piece, and for ever if they go [astray](End::Astray).
    pub(crate) unsafe fn run(mut self, pieces: &[Piece], counts: &mut [usize]) -> End {
        self.submitted.clear();
        self.submitted.extend(pieces.iter().enumerate().map(|(cookie, piece)| {
            let base_offset = if self.takes_offsets { piece.base_offset } else { 0 };
            Parameters {
                mode: api::MODE_BATCH,
                base: piece.base + piece.base_offset - base_offset,
                file_offset: piece.file_offset.cast_signed(),
                base_offset: base_offset as i64,
                len: piece.len,
                file: piece.file,
                opcode: if piece.direction == Direction::Read { api::READ } else { api::WRITE },
                cookie,
            }
        }));
        let (mut left, list) = (pieces.len(), self.submitted.as_mut_ptr());
        // SAFETY: the list has that many, and the caller vouches for each.
        match unsafe { (self.api.submit)(self.raw, left as c_uint, list, 0) }.check() {
            Ok(()) => {}
            Err(status) if self.is_dma => {
                mem::forget(self);
                return End::Astray(status);
            }
            // In compatibility mode the pieces run within the submission.
            Err(_) => return End::Refused,
        }
        // There is no giving up: a cancelled batch gives no events, whatever is still running.
        let mut pause = SHORTEST_PAUSE;
        while left > 0 {
            let ended = self.wait(left);
            for event in ended.iter().filter(|event| event.status == api::COMPLETE) {
                if let Some(count) = counts.get_mut(event.cookie) {
                    *count = usize::try_from(event.count).unwrap_or(0);
                }
            }
            left -= ended.len();
            // It does not always wait for as long as it is told to.
            if ended.is_empty() {
                thread::sleep(pause);
                pause = LONGEST_PAUSE.min(pause + pause / 8);
            }
        }
        End::Idle(self)
    }

    /// Waits up to a second for `count` pieces, and gives those that have ended.
    fn wait(&self, count: usize) -> Vec<Event> {
        let (mut events, mut given) = (vec![Event::default(); count], count as c_uint);
        let mut timeout = libc::timespec { tv_sec: 1, tv_nsec: 0 };
        // SAFETY: the batch is set up, and there is room for `given` events. One failed piece makes
        // the call fail too, so only the events count.
        let _ = unsafe {
            (self.api.wait)(self.raw, given, &raw mut given, events.as_mut_ptr(), &raw mut timeout)
        };
        events.truncate(given as usize);
        events.retain(|event| !matches!(event.status, 0 | api::WAITING | api::PENDING));
        events
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        // SAFETY: it is set up, and is not used again.
        unsafe { (self.api.destroy)(self.raw) }
    }
}
