//! One sealed memfd, mapped and faulted in.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::OwnedFd,
    ptr::{self, NonNull},
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
};

use crate::placement::Pages;

pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    file: OwnedFd,
}

// SAFETY: it owns its mapping, and its own methods never touch the bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Blocks until every page is there, so that no copy into it ever waits for a fault.
    pub(crate) fn new(len: usize, pages: &Pages) -> io::Result<Self> {
        let huge = || Self::create(len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, pages);
        match pages.huge.then(huge) {
            Some(Ok(mapping)) => Ok(mapping),
            Some(Err(error)) => {
                tracing::warn!(
                    "pool: a segment gets ordinary pages in place of huge ones: {error}"
                );
                Self::create(len, MemfdFlags::empty(), pages)
            }
            None => Self::create(len, MemfdFlags::empty(), pages),
        }
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn create(len: usize, flags: MemfdFlags, pages: &Pages) -> io::Result<Self> {
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("kvrack-pool", flags)?;
        fs::ftruncate(&file, len as u64)?;
        // No process that is given the file can then shrink it under the others.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0)? };
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self { start, len, file };
        mapping.place(pages)?;
        Ok(mapping)
    }

    fn place(&self, pages: &Pages) -> io::Result<()> {
        if let Err(error) = self.spread_over(&pages.nodes) {
            tracing::warn!("pool: a segment cannot be placed on nodes {:?}: {error}", pages.nodes);
        }
        // These are hints, which a kernel may lack. A forked child must not keep the pool alive,
        // and a core dump has no use for gigabytes of other people's prompts.
        let _ = self.advise(Advice::LinuxDontFork);
        let _ = self.advise(Advice::LinuxDontDump);
        if pages.transparent {
            let _ = self.advise(Advice::LinuxHugepage);
        }
        match self.advise(Advice::LinuxPopulateWrite) {
            // Before Linux 5.14.
            Err(Errno::INVAL) => {
                Ok(fs::fallocate(&self.file, FallocateFlags::empty(), 0, self.len as u64)?)
            }
            result => Ok(result?),
        }
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is this mapping, and none of the advice given changes its bytes.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, advice) }
    }

    fn spread_over(&self, nodes: &[u32]) -> io::Result<()> {
        let Some(last) = nodes.iter().max() else { return Ok(()) };
        let mut mask = vec![0_u64; *last as usize / 64 + 1];
        for node in nodes {
            mask[*node as usize / 64] |= 1 << (node % 64);
        }
        let (start, mode, bits) = (self.start.as_ptr(), libc::MPOL_INTERLEAVE, mask.len() * 64 + 1);
        // SAFETY: the range is this mapping, and the kernel reads one bit fewer than it is told.
        match unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len, mode, mask.as_ptr(), bits, 0)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every buffer in the mapping holds it alive, so none is left.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
