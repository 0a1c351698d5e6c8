//! Host addresses with nothing behind them.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io, process,
    ptr::{self, NonNull},
};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::placement::HUGE_PAGE;

const HUGE: usize = HUGE_PAGE as usize;

/// Addresses from a multiple of the huge page size, without which they could have no huge pages.
/// Dropping it unmaps whatever has been put there.
pub(crate) struct Reservation {
    /// Where the kernel's range begins. It is a huge page longer than `len`.
    base: *mut c_void,
    start: NonNull<u8>,
    len: usize,
    process: u32,
}

// SAFETY: it owns its addresses, and never touches their bytes.
unsafe impl Send for Reservation {}
// SAFETY: as above.
unsafe impl Sync for Reservation {}

impl Reservation {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let reach = len.checked_add(HUGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), reach, ProtFlags::empty(), flags)? };
        let start = base.map_addr(|address| address.next_multiple_of(HUGE));
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { base, start, len, process: process::id() })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether this is a forked child, which may have other things at these addresses.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the range is its own, and whoever refers to the bytes keeps it alive.
            let _ = unsafe { mm::munmap(self.base, self.len + HUGE) };
        }
    }
}
