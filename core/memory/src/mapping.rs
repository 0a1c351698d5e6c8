//! One sealed memfd, mapped and faulted in.
#![allow(unsafe_code)]

use std::{any::Any, io, os::fd::OwnedFd, ptr::NonNull, sync::Arc};

use kvrack_backend::{Location, Segment};
use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    io::Errno,
    mm::{self, Advice, MapFlags, ProtFlags},
};

use crate::{
    elastic::reservation::Reservation,
    placement::{HUGE_PAGE, Paging},
};

const HUGE: usize = HUGE_PAGE as usize;

pub(crate) struct Mapping {
    addresses: Reservation,
    /// Drops once the file is unmapped.
    pub(crate) guard: Option<Box<dyn Any + Send + Sync>>,
}

impl Mapping {
    /// Blocks until every page is there, so that no copy into it ever waits for a fault.
    pub(crate) fn new(
        len: usize,
        paging: &Paging,
        node: Option<u32>,
    ) -> io::Result<(Self, OwnedFd)> {
        if paging.huge {
            let error =
                match Self::create(len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, paging, node) {
                    Ok(made) => return Ok(made),
                    Err(error) => error,
                };
            tracing::warn!("pool: a segment gets ordinary pages in place of huge ones: {error}");
        }
        Self::create(len, MemfdFlags::empty(), paging, node)
    }

    /// Maps the whole of a file that another process has made with [`new`](Self::new).
    pub(crate) fn import(file: &OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other(
                "the file is not sealed, so it could shrink while in use",
            ));
        }
        Self::map(file, fs::fstat(file)?.st_size as usize)
    }

    /// Maps the pages that the file has already, as huge ones where they are.
    pub(crate) fn warm(&self) {
        let _ = self.advise(Advice::LinuxHugepage);
        let _ = self.advise(Advice::LinuxPopulateRead);
    }

    /// A handle that keeps it mapped, and that counts as retired once `user` has dropped.
    pub(crate) fn handle<T: Send + Sync + 'static>(
        self: &Arc<Self>,
        id: u64,
        user: &Arc<T>,
    ) -> Segment {
        let span = NonNull::slice_from_raw_parts(self.start(), self.len());
        // SAFETY: the span is this mapping's.
        unsafe { Segment::new(id, span, Location::Host, self.clone(), Arc::<T>::downgrade(user)) }
    }

    /// The NUMA node of its first page.
    pub(crate) fn node(&self) -> Option<u32> {
        const NODE_OF_ADDRESS: usize = 3;
        let (mut node, start, no_mask) = (0_u32, self.start().as_ptr(), 0_usize);
        // SAFETY: it writes one integer, and only looks the address up.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                no_mask,
                no_mask,
                start,
                NODE_OF_ADDRESS,
            )
        };
        (status == 0).then_some(node)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.addresses.start()
    }

    pub(crate) fn len(&self) -> usize {
        self.addresses.len()
    }

    fn create(
        len: usize,
        flags: MemfdFlags,
        paging: &Paging,
        node: Option<u32>,
    ) -> io::Result<(Self, OwnedFd)> {
        let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("kvrack-pool", flags)?;
        fs::ftruncate(&file, len as u64)?;
        // No process that is given the file can then shrink it under the others.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Self::map(&file, len)?;
        mapping.place(&file, paging, node)?;
        Ok((mapping, file))
    }

    /// Maps `file` at a multiple of the huge page size, without which it could have no huge pages.
    fn map(file: &OwnedFd, len: usize) -> io::Result<Self> {
        let mapping = Self { addresses: Reservation::new(len)?, guard: None };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let (at, flags) = (mapping.start().as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces the addresses that were reserved just now.
        unsafe { mm::mmap(at, len, access, flags, file, 0)? };
        // These are hints, which a kernel may lack. A forked child must not keep the pool alive,
        // and a core dump has no use for gigabytes of other people's prompts.
        let _ = mapping.advise(Advice::LinuxDontFork);
        let _ = mapping.advise(Advice::LinuxDontDump);
        Ok(mapping)
    }

    fn place(&self, file: &OwnedFd, paging: &Paging, node: Option<u32>) -> io::Result<()> {
        if let Some(node) = node
            && let Err(error) = self.prefer(node)
        {
            tracing::warn!("pool: a segment cannot be placed on node {node}: {error}");
        }
        if paging.transparent {
            self.collapse();
        }
        match self.advise(Advice::LinuxPopulateWrite) {
            // Before Linux 5.14.
            Err(Errno::INVAL) => {
                Ok(fs::fallocate(file, FallocateFlags::empty(), 0, self.len() as u64)?)
            }
            result => Ok(result?),
        }
    }

    /// Asks for transparent huge pages, which most hosts give to shared memory only on request
    /// (Linux 6.1). They fault in ten times faster, and let a disk take a chunk in few pieces.
    fn collapse(&self) {
        const MADV_COLLAPSE: i32 = 25;
        let _ = self.advise(Advice::LinuxHugepage);
        for offset in (0..self.len() / HUGE).map(|page| page * HUGE) {
            // SAFETY: both ranges lie in this mapping, and neither advice changes its bytes.
            unsafe {
                let page = self.start().add(offset).as_ptr().cast();
                // The kernel collapses only where there is a small page already.
                let _ = mm::madvise(page, 1, Advice::LinuxPopulateWrite);
                if libc::madvise(page, HUGE, MADV_COLLAPSE) != 0 {
                    return;
                }
            }
        }
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is this mapping, and none of the advice given changes its bytes.
        unsafe { mm::madvise(self.start().as_ptr().cast(), self.len(), advice) }
    }

    /// Pages that the node has no room for come from another.
    fn prefer(&self, node: u32) -> io::Result<()> {
        let mut mask = vec![0_u64; node as usize / 64 + 1];
        mask[node as usize / 64] = 1 << (node % 64);
        let (start, mode, bits) =
            (self.start().as_ptr(), libc::MPOL_PREFERRED, mask.len() * 64 + 1);
        // SAFETY: the range is this mapping, and the kernel reads one bit fewer than it is told.
        match unsafe {
            libc::syscall(libc::SYS_mbind, start, self.len(), mode, mask.as_ptr(), bits, 0)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
