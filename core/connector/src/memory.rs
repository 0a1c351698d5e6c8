//! An engine's allocations, bound to their layout.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ops::Range,
    ptr::{self, NonNull},
    sync::Arc,
};

use kvrack_backend::Result;
use kvrack_kernels::Pages;
use kvrack_lock::Mutex;

use crate::{Layout, gpu::OnDevice, layout::refused};

/// The pages of one layer group on one rank, borrowed for `'a`. It is cheap to make.
#[derive(Debug)]
pub struct PagedMemory<'a> {
    pub(crate) layout: Layout,
    pub(crate) side: Side<'a>,
    pub(crate) owners: Owners,
}

/// What [`PagedMemory::keep_alive`] was given. Each copy on a device has a clone.
pub(crate) type Owners = Arc<Mutex<Vec<Box<dyn Any + Send>>>>;

#[derive(Debug)]
pub(crate) enum Side<'a> {
    Host(Pages<'a>),
    Device(OnDevice),
}

impl<'a> PagedMemory<'a> {
    /// The NUMA node of its device, if it is on one.
    pub(crate) fn node(&self) -> Option<u32> {
        match &self.side {
            Side::Host(_) => None,
            Side::Device(device) => device.host_node(),
        }
    }

    /// Host memory, with the allocations in the layout's order. Refuses a wrong number of them,
    /// and any that the layout would reach past.
    pub fn new(
        layout: &Layout,
        allocations: impl IntoIterator<Item = &'a mut [u8]>,
    ) -> Result<Self> {
        let pages = Pages::new(layout.strides().clone(), allocations).map_err(refused)?;
        Ok(Self::of(layout, Side::Host(pages)))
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
        Ok(Self::of(layout, Side::Host(pages.map_err(refused)?)))
    }

    /// Memory of the CUDA device with this ordinal, each allocation as its range of addresses.
    /// Also refuses allocations that are not on that device.
    ///
    /// The first call for a device loads the driver and the kernels, so make one at start-up.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw), in the device's primary context. Work that is queued
    /// on a stream counts as using the blocks, unless [`after`](Self::after) has been called since.
    /// Copies run behind the future of a store or load, so one that is leaked never gives its
    /// blocks back. On a device that hangs, a copy has its blocks until what was given to
    /// [`keep_alive`](Self::keep_alive) drops.
    pub unsafe fn on_device(
        layout: &Layout,
        device: u32,
        allocations: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Self> {
        Ok(Self::of(layout, Side::Device(OnDevice::new(layout, device, allocations)?)))
    }

    /// The allocations that start at `addresses`, on the CUDA `device` or else in host memory.
    ///
    /// # Safety
    ///
    /// As for [`on_device`](Self::on_device) or [`from_raw`](Self::from_raw), for all that `layout`
    /// reaches from each address.
    #[doc(hidden)]
    pub unsafe fn at(layout: &Layout, device: Option<u32>, addresses: &[usize]) -> Result<Self> {
        let len = layout.allocation_bytes();
        if let Some(device) = device {
            let ranges = addresses.iter().map(|&at| at as u64..at.saturating_add(len) as u64);
            // SAFETY: the caller's promise.
            return unsafe { Self::on_device(layout, device, ranges) };
        }
        let start = |&at: &usize| NonNull::new(ptr::with_exposed_provenance_mut(at));
        let starts = addresses.iter().filter_map(start);
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(layout, starts.map(|it| NonNull::slice_from_raw_parts(it, len))) }
    }

    fn of(layout: &Layout, side: Side<'a>) -> Self {
        Self { layout: layout.clone(), side, owners: Owners::default() }
    }

    /// Keeps `owner` until this has dropped and all of its copies are known to have ended.
    ///
    /// A store or a load gives up on a device that hangs, and its copy may then still run. So give
    /// this whatever keeps the allocations from being freed, or the blocks from being reused.
    pub fn keep_alive(&self, owner: impl Any + Send) {
        self.owners.lock().push(Box::new(owner));
    }

    /// Has later stores and loads wait for all that `stream` has been given so far.
    /// It does not wait itself, and does nothing for host memory.
    ///
    /// Nothing is needed the other way: when a store or a load returns, its copies have ended.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` of the memory's device, or 0 for the default stream.
    pub unsafe fn after(&mut self, stream: usize) -> Result<()> {
        match &mut self.side {
            Side::Host(_) => Ok(()),
            // SAFETY: the caller's promise.
            Side::Device(memory) => unsafe { memory.after(stream) },
        }
    }

    /// Where the pages are.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }
}
