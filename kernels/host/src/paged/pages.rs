//! Host allocations that have been checked against their strides.
#![allow(unsafe_code)]

use std::{marker::PhantomData, ptr::NonNull};

use super::{Refusal, Run, Strides};

/// An engine's paged host memory, borrowed for `'a`.
#[derive(Debug)]
pub struct Pages<'a> {
    strides: Strides,
    /// One for each allocation. Each is followed by `strides.extent()` bytes of its own.
    starts: Vec<NonNull<u8>>,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for `&mut [u8]` slices, and is written only through `&mut`.
unsafe impl Send for Pages<'_> {}
// SAFETY: as above.
unsafe impl Sync for Pages<'_> {}

impl<'a> Pages<'a> {
    /// Refuses allocations that are too few, too many or too short.
    pub fn new(
        strides: Strides,
        allocations: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Self, Refusal> {
        // SAFETY: the slices are borrowed exclusively for `'a`.
        unsafe { Self::from_raw(strides, allocations.into_iter().map(NonNull::from)) }
    }

    /// As [`new`](Self::new), and also refuses allocations that overlap.
    ///
    /// # Safety
    ///
    /// Each allocation is initialised host memory that can be read and written for `'a`. While a
    /// [`Transfer`](super::Transfer) lives, nothing else writes the blocks that it names, or reads
    /// those that it scatters to. Other blocks, and padding, are never touched.
    pub unsafe fn from_raw(
        strides: Strides,
        allocations: impl IntoIterator<Item = NonNull<[u8]>>,
    ) -> Result<Self, Refusal> {
        let allocations: Vec<_> = allocations.into_iter().collect();
        let spans: Vec<_> = allocations.iter().map(|it| (it.addr().get(), it.len())).collect();
        strides.check_allocations(&spans)?;
        let starts = allocations.into_iter().map(NonNull::cast).collect();
        Ok(Self { strides, starts, borrow: PhantomData })
    }

    pub(super) fn strides(&self) -> &Strides {
        &self.strides
    }

    /// Where a run of these strides starts.
    pub(super) fn address(&self, run: Run) -> *mut u8 {
        debug_assert!(run.offset + run.len <= self.strides.extent());
        self.starts[run.allocation].as_ptr().wrapping_add(run.offset)
    }
}
