//! A file mapped for reading.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::Range,
    ptr::{self, NonNull},
};

use rustix::{
    io::retry_on_intr,
    mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap},
};

/// Linux reads no more than a device's read-ahead for one piece of advice. This is its default.
const PREFETCH_STEP: u64 = 128 << 10;

/// It hands out addresses and never reads through them itself.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: no method changes a byte that is mapped.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn of(file: &File, len: u64) -> io::Result<Self> {
        let len = (len as usize).max(1);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, 0) };
        Ok(Self { start: NonNull::new(start?.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    /// The address of `bytes`, which must lie within the mapping.
    pub(crate) fn span(&self, bytes: &Range<u64>) -> NonNull<[u8]> {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len as u64);
        // SAFETY: the offset is within the mapping.
        let start = unsafe { self.start.add(bytes.start as usize) };
        NonNull::slice_from_raw_parts(start, (bytes.end - bytes.start) as usize)
    }

    /// Starts to read `bytes` into RAM.
    pub(crate) fn prefetch(&self, bytes: &Range<u64>) -> io::Result<()> {
        for at in bytes.clone().step_by(PREFETCH_STEP as usize) {
            let (start, pages) = self.pages_around(&(at..bytes.end.min(at + PREFETCH_STEP)));
            // SAFETY: the range is mapped, and this advice changes no byte.
            unsafe { madvise(start, pages.len(), Advice::WillNeed) }?;
        }
        Ok(())
    }

    /// Faults `bytes` in. Fails with `FAULT` or `HWPOISON` where reading them would raise SIGBUS,
    /// and with `INVAL` before Linux 5.14.
    pub(crate) fn populate(&self, bytes: &Range<u64>) -> rustix::io::Result<()> {
        let (start, pages) = self.pages_around(bytes);
        // SAFETY: the range is mapped, and this advice changes no byte.
        retry_on_intr(|| unsafe { madvise(start, pages.len(), Advice::LinuxPopulateRead) })
    }

    /// Takes `bytes` out of the resident set.
    pub(crate) fn release(&self, bytes: &Range<u64>) -> io::Result<()> {
        let (start, pages) = self.pages_around(bytes);
        // SAFETY: the range is mapped and shared, so the next read finds its bytes in the file.
        Ok(unsafe { madvise(start, pages.len(), Advice::LinuxDontNeed) }?)
    }

    /// The system's pages may be larger than a block.
    fn pages_around(&self, bytes: &Range<u64>) -> (*mut c_void, Range<usize>) {
        let start = bytes.start as usize / page_size() * page_size();
        let end = (bytes.end as usize).next_multiple_of(page_size()).min(self.len);
        (self.span(&(start as u64..end as u64)).cast().as_ptr(), start..end)
    }
}

/// From libc, since rustix's own way reads the vDSO, and so crashes a program under valgrind.
fn page_size() -> usize {
    // SAFETY: it takes no pointer, and Linux always knows this value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whoever reads through a span keeps the mapping alive meanwhile.
        let _ = unsafe { munmap(self.start.cast().as_ptr(), self.len) };
    }
}
