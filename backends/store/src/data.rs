//! A folder's data file: which of its blocks the file system backs. The engine moves its bytes.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

use kvrack_backend::BufferMut;
use rustix::{
    fs::{FallocateFlags, OFlags, fallocate, fcntl_getfl, fcntl_setfl, fstatvfs},
    io::{Errno, retry_on_intr},
};

use crate::format::BLOCK;

/// The most zeros in one write.
const ZEROS: u64 = 1 << 20;

/// What has become of blocks that now read as zeros.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Erased {
    /// The file system still backs them.
    Zeroed,
    /// They are a hole.
    Punched,
}

pub(crate) struct DataFile(pub(crate) Arc<File>);

impl DataFile {
    pub(crate) fn bypass_page_cache(&self) -> io::Result<()> {
        self.bypass_unless_refused(|| self.move_a_block())
    }

    /// Some file systems accept the flag, and then refuse the I/O.
    fn bypass_unless_refused(&self, probe: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let flags = fcntl_getfl(&self.0)?;
        fcntl_setfl(&self.0, flags | OFlags::DIRECT)?;
        match probe() {
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::INVAL | Errno::OPNOTSUPP)
                ) =>
            {
                fcntl_setfl(&self.0, flags)?;
                Err(error)
            }
            // A full disk or a bad sector says nothing of the flag.
            _ => Ok(()),
        }
    }

    fn move_a_block(&self) -> io::Result<()> {
        let mut buffer = BufferMut::zeroed(BLOCK as usize);
        let block = buffer.bytes_mut().map_err(io::Error::other)?;
        if self.len()? >= BLOCK {
            return self.0.read_exact_at(block, 0);
        }
        // A read past the end would prove nothing, and a file this short holds no record.
        self.0.write_all_at(block, 0).and(self.0.set_len(0))
    }

    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }

    /// The bytes that its file system has free. One that states no size has no limit.
    pub(crate) fn available(&self) -> io::Result<u64> {
        let disk = fstatvfs(&self.0)?;
        Ok(if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) })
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

    /// Makes `blocks` read as zeros, in the cheapest way that the file system has. Zeroing a range
    /// comes before a punch, since it keeps the space for the next record and discards nothing.
    pub(crate) fn erase(&self, blocks: &Range<u64>) -> io::Result<Erased> {
        if self.fallocate(FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE, blocks).is_ok() {
            return Ok(Erased::Zeroed);
        }
        match self.punch(blocks) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::OPNOTSUPP) => {
                self.write_zeros(blocks).map(|()| Erased::Zeroed)
            }
            punched => punched.map(|()| Erased::Punched),
        }
    }

    fn write_zeros(&self, blocks: &Range<u64>) -> io::Result<()> {
        let (start, end) = (blocks.start * BLOCK, blocks.end * BLOCK);
        // It is aligned, as direct I/O needs.
        let buffer = BufferMut::zeroed(ZEROS.min(end - start) as usize);
        let zeros = buffer.bytes().map_err(io::Error::other)?;
        (start..end)
            .step_by(ZEROS as usize)
            .try_for_each(|at| self.0.write_all_at(&zeros[..ZEROS.min(end - at) as usize], at))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_refuses_direct_io_only_when_it_is_tried_goes_back_to_the_page_cache() {
        let data = DataFile(Arc::new(tempfile::tempfile().unwrap()));
        data.bypass_unless_refused(|| Err(Errno::INVAL.into())).unwrap_err();
        assert!(!fcntl_getfl(&data.0).unwrap().contains(OFlags::DIRECT));
    }
}
