//! An engine's allocations, bound to their layout.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use kvrack_backend::Result;
use kvrack_kernels::Pages;

use crate::{Layout, refused};

/// The pages of one layer group on one rank, borrowed for `'a`. It is cheap to make.
#[derive(Debug)]
pub struct PagedMemory<'a> {
    pub(crate) layout: Layout,
    pub(crate) pages: Pages<'a>,
}

impl<'a> PagedMemory<'a> {
    /// Host memory, with the allocations in the layout's order. Refuses a wrong number of them,
    /// and any that the layout would reach past.
    pub fn new(
        layout: &Layout,
        allocations: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Self> {
        let pages = Pages::new(layout.strides().clone(), allocations).map_err(refused)?;
        Ok(Self { layout: layout.clone(), pages })
    }

    /// As [`new`](Self::new), for host memory that the engine goes on using, such as a tensor's.
    /// Also refuses allocations that overlap each other.
    ///
    /// Several values may cover the same memory: one for each layer group, or for each load that
    /// runs at once.
    ///
    /// # Safety
    ///
    /// Each allocation is initialised memory that can be read and written for `'a`. Until a store
    /// or a load has returned or been dropped, nothing else writes the blocks that it names, or
    /// reads those that it loads. Other blocks, and padding, are never touched.
    pub unsafe fn from_raw(
        layout: &Layout,
        allocations: impl IntoIterator<Item = NonNull<[u8]>>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, since no transfer outlives the store or load that made it.
        let pages = unsafe { Pages::from_raw(layout.strides().clone(), allocations) };
        Ok(Self { layout: layout.clone(), pages: pages.map_err(refused)? })
    }

    /// Where the pages are.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }
}
