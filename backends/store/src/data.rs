//! A folder's data file: which of its blocks the file system backs. The engine moves its bytes.

use std::{fs::File, io, ops::Range, sync::Arc};

use rustix::{
    fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl},
    io::{Errno, retry_on_intr},
};

use crate::format::BLOCK;

pub(crate) struct DataFile(pub(crate) Arc<File>);

impl DataFile {
    pub(crate) fn bypass_page_cache(&self) -> io::Result<()> {
        Ok(fcntl_setfl(&self.0, fcntl_getfl(&self.0)? | OFlags::DIRECT)?)
    }

    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    /// Has the file system back `blocks`. Writes to them then neither allocate nor extend the
    /// file, either of which would make them wait for one another.
    pub(crate) fn reserve(&self, blocks: &Range<u64>) -> io::Result<()> {
        match self.fallocate(FallocateFlags::empty(), blocks) {
            Err(Errno::OPNOTSUPP) => self.0.set_len(self.len()?.max(blocks.end * BLOCK)),
            reserved => Ok(reserved?),
        }
    }

    /// Gives `blocks` back to the file system.
    pub(crate) fn punch(&self, blocks: &Range<u64>) -> io::Result<()> {
        if blocks.end * BLOCK >= self.len()? {
            return self.0.set_len(self.len()?.min(blocks.start * BLOCK));
        }
        Ok(self.fallocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, blocks)?)
    }

    /// Whether blocks in the middle of the file can be given back. It tries past the end.
    pub(crate) fn can_punch(&self) -> io::Result<bool> {
        let end = self.len()?.div_ceil(BLOCK);
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(self.fallocate(flags, &(end..end + 1)) != Err(Errno::OPNOTSUPP))
    }

    fn fallocate(&self, flags: FallocateFlags, blocks: &Range<u64>) -> rustix::io::Result<()> {
        let (offset, len) = (blocks.start * BLOCK, (blocks.end - blocks.start) * BLOCK);
        retry_on_intr(|| fallocate(&self.0, flags, offset, len))
    }
}
