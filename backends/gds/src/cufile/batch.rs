//! Many pieces for one submission.
#![allow(unsafe_code)]

use std::{ffi::c_uint, thread, time::Duration};

use super::{
    CuFile, Piece, Status,
    api::{self, Api, Event, Parameters, Pointer},
};

/// A queue of cuFile, with room for [`CuFile::max_batch`] pieces.
pub(crate) struct Batch {
    api: Api,
    raw: Pointer,
    /// cuFile may point into these for as long as the pieces run.
    submitted: Vec<Parameters>,
}

impl Batch {
    pub(crate) fn new(cufile: &CuFile) -> Result<Self, Status> {
        let mut raw = 0;
        // SAFETY: it writes one handle.
        unsafe { (cufile.api.set_up)(&raw mut raw, cufile.max_batch as c_uint) }.check()?;
        Ok(Self { api: cufile.api, raw, submitted: Vec::new() })
    }

    /// Runs the pieces to their end, and sets `counts` for those that did not fail. It gives the
    /// batch back unless that may be broken.
    ///
    /// # Safety
    ///
    /// As [`CuFile::finish`], for each piece.
    pub(crate) unsafe fn run(mut self, pieces: &[Piece], counts: &mut [usize]) -> Option<Self> {
        self.submitted.clear();
        self.submitted.extend(pieces.iter().enumerate().map(|(cookie, piece)| Parameters {
            mode: api::MODE_BATCH,
            base: piece.base,
            file_offset: piece.file_offset.cast_signed(),
            base_offset: piece.base_offset as i64,
            len: piece.len,
            file: piece.file,
            opcode: piece.direction as _,
            cookie,
        }));
        let (mut left, list) = (pieces.len(), self.submitted.as_mut_ptr());
        // SAFETY: the list has that many, and the caller vouches for each until this returns.
        let mut outcome = unsafe { (self.api.submit)(self.raw, left as c_uint, list, 0) }.check();
        while left > 0 && outcome.is_ok() {
            let (ended, status) = self.wait(left);
            for event in ended.iter().filter(|event| event.status == api::COMPLETE) {
                if let Some(count) = counts.get_mut(event.cookie) {
                    *count = usize::try_from(event.count).unwrap_or(0);
                }
            }
            left -= ended.len();
            // A failed piece makes the call fail as well, with its events and with others to come.
            if ended.is_empty() {
                outcome = status.check();
                // It does not always wait for as long as it is told to.
                thread::sleep(Duration::from_micros(100));
            }
        }
        if left == 0 {
            return Some(self);
        }
        // Some may have started, and their memory is about to be used again.
        // SAFETY: the batch is set up.
        let _ = unsafe { (self.api.cancel)(self.raw) };
        while let ended @ 1.. = self.wait(left).0.len() {
            left -= ended;
        }
        None
    }

    /// Waits up to a second for `count` pieces, and gives those that have ended.
    fn wait(&self, count: usize) -> (Vec<Event>, Status) {
        let (mut events, mut given) = (vec![Event::default(); count], count as c_uint);
        let mut timeout = libc::timespec { tv_sec: 1, tv_nsec: 0 };
        // SAFETY: the batch is set up, and there is room for `given` events.
        let status = unsafe {
            (self.api.wait)(self.raw, given, &raw mut given, events.as_mut_ptr(), &raw mut timeout)
        };
        events.truncate(given as usize);
        events.retain(|event| !matches!(event.status, 0 | api::WAITING | api::PENDING));
        (events, status)
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        // SAFETY: it is set up, and is not used again.
        unsafe { (self.api.destroy)(self.raw) }
    }
}
