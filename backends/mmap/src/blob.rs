//! A blob: a sparse file, on a disk or in anonymous memory, and its mapping.
//!
//! The mapping is only read, and only where space has been reserved and written. Writes are system
//! calls, which report a full disk where a store through the mapping would raise SIGBUS.

use std::{
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use kvrack_backend::ALIGNMENT;
use rustix::{
    fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create},
    io::{Errno, retry_on_intr},
    process::{Resource, getrlimit},
};

use crate::mapping::Mapping;

/// The unit of a blob.
pub(crate) const BLOCK: u64 = ALIGNMENT as u64;

/// The bytes of each read that stands in for page faults.
const READ_STEP: u64 = 256 << 10;

/// Names a blob among those of all stores.
#[derive(Clone, Copy)]
pub(crate) struct BlobId {
    pub(crate) store: u64,
    pub(crate) number: u16,
}

pub(crate) struct Blob {
    pub(crate) id: BlobId,
    /// A whole number of blocks.
    pub(crate) len: u64,
    pub(crate) file: File,
    pub(crate) mapping: Mapping,
    was_cut: AtomicBool,
}

impl Blob {
    pub(crate) fn map(id: BlobId, file: File, len: u64) -> io::Result<Self> {
        Ok(Self {
            id,
            len,
            mapping: Mapping::of(&file, len)?,
            file,
            was_cut: AtomicBool::new(false),
        })
    }

    /// Makes a blob of an empty file, with space for its `first` bytes.
    pub(crate) fn create(id: BlobId, file: File, len: u64, first: u64) -> io::Result<Self> {
        check_limit(len)?;
        file.set_len(len)?;
        allocate(&file, FallocateFlags::KEEP_SIZE, &(0..first))?;
        Self::map(id, file, len)
    }

    /// Whether another program has cut the file short. That is for good, and for all of it: what
    /// made the file longer again, if only a write already under way, left zeros in its pages.
    pub(crate) fn is_cut(&self) -> io::Result<bool> {
        if !self.was_cut.load(SeqCst) && self.file.metadata()?.len() < self.len {
            self.was_cut.store(true, SeqCst);
        }
        Ok(self.was_cut.load(SeqCst))
    }

    /// Has the file system back `bytes`.
    pub(crate) fn reserve(&self, bytes: &Range<u64>) -> io::Result<()> {
        self.check_writable(bytes.end)?;
        allocate(&self.file, FallocateFlags::KEEP_SIZE, bytes)
    }

    /// Brings `bytes` into RAM, so that a bad sector fails here and not in whoever reads the mapping.
    pub(crate) fn load(&self, bytes: &Range<u64>) -> io::Result<()> {
        match self.mapping.populate(bytes) {
            Ok(()) => Ok(()),
            Err(Errno::FAULT | Errno::HWPOISON) => Err(Errno::IO.into()),
            // An old kernel or a sandbox. Reads fill the same page cache.
            Err(_) => {
                let mut scratch = vec![0; READ_STEP.min(bytes.end - bytes.start) as usize];
                bytes.clone().step_by(READ_STEP as usize).try_for_each(|at| {
                    let len = READ_STEP.min(bytes.end - at) as usize;
                    self.file.read_exact_at(&mut scratch[..len], at)
                })
            }
        }
    }

    /// Gives `bytes` back to the file system.
    pub(crate) fn punch(&self, bytes: &Range<u64>) -> io::Result<()> {
        punch(&self.file, bytes)
    }

    pub(crate) fn write(&self, bytes: &[u8], at: u64) -> io::Result<()> {
        self.check_writable(at + bytes.len() as u64)?;
        self.file.write_all_at(bytes, at)
    }

    fn check_writable(&self, end: u64) -> io::Result<()> {
        if self.is_cut()? {
            return Err(io::Error::other("another program has cut the blob short"));
        }
        check_limit(end)
    }
}

pub(crate) fn anonymous_file() -> io::Result<File> {
    Ok(memfd_create("kvrack-blob", MemfdFlags::CLOEXEC)?.into())
}

pub(crate) fn punch(file: &File, bytes: &Range<u64>) -> io::Result<()> {
    allocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, bytes)
}

/// The longest file that this process may write.
pub(crate) fn longest_file() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

/// Past the limit the kernel would send a signal, which ends the process.
pub(crate) fn check_limit(end: u64) -> io::Result<()> {
    if end > longest_file() { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}

fn allocate(file: &File, flags: FallocateFlags, bytes: &Range<u64>) -> io::Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    Ok(retry_on_intr(|| fallocate(file, flags, bytes.start, bytes.end - bytes.start))?)
}
