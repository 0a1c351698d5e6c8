//! A segment of another process's pool, mapped into this one.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd, ptr::NonNull, sync::Arc};

use kvrack_backend::{ALIGNMENT, MAX_PAYLOAD, Memory, Placement, Segment};

use crate::mapping::Mapping;

/// A segment from [`Pool::export`](crate::Pool::export). A clone shares the mapping, which ends
/// with the last clone, the last [`Loan`] and the last [`Segment`] of one.
#[derive(Clone)]
#[expect(clippy::redundant_allocation, reason = "the outer count tells when it has retired")]
pub struct View(Arc<Arc<Mapping>>);

impl View {
    /// Maps a segment and closes its file, so that no forked child can keep it alive.
    /// `guard` drops when the mapping has ended, or has failed to begin.
    pub fn new(file: OwnedFd, guard: impl Send + Sync + 'static) -> io::Result<Self> {
        let mut mapping = Mapping::import(&file)?;
        mapping.guard = Some(Box::new(guard));
        Ok(Self(Arc::new(Arc::new(mapping))))
    }

    /// Blocks while it fills this process's page tables, which spares the first copies their faults.
    pub fn warm(&self) {
        self.0.warm();
    }

    /// A handle to it, under the number that it has in its pool.
    pub fn segment(&self, id: u64) -> Segment {
        self.0.handle(id, &self.0)
    }

    /// The `len` bytes at `at`, if they lie in the segment. `guard` drops when they are let go of.
    ///
    /// # Safety
    ///
    /// Until `guard` drops, no other process writes these bytes. If the loan becomes a
    /// [`BufferMut`](kvrack_backend::BufferMut), none reads them either.
    pub unsafe fn lend<G>(&self, at: Placement, len: usize, guard: G) -> Option<Loan<G>> {
        let padded = (len <= MAX_PAYLOAD).then(|| len.next_multiple_of(ALIGNMENT))?;
        let fits = at.offset.checked_add(padded as u64)? <= self.0.len() as u64;
        fits.then(|| Loan { view: self.clone(), at, len, _guard: guard })
    }
}

/// A part of a [`View`], as the memory of a buffer.
pub struct Loan<G> {
    view: View,
    at: Placement,
    len: usize,
    _guard: G,
}

// SAFETY: the view keeps the span mapped, and the caller of `lend` vouches for who else touches it.
unsafe impl<G: Send + Sync + 'static> Memory for Loan<G> {
    fn span(&self) -> NonNull<[u8]> {
        // SAFETY: `lend` has checked that the span lies in the mapping.
        let start = unsafe { self.view.0.start().add(self.at.offset as usize) };
        NonNull::slice_from_raw_parts(start, self.len.next_multiple_of(ALIGNMENT))
    }

    fn payload_len(&self) -> usize {
        self.len
    }

    fn placement(&self) -> Option<Placement> {
        Some(self.at)
    }

    fn segment(&self) -> Option<Segment> {
        Some(self.view.segment(self.at.segment))
    }
}
