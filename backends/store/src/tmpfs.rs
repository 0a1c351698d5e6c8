//! Refuses a capacity that a folder in RAM could not hold.
//!
//! A tmpfs may be mounted with any size, and a ramfs has none. Filling one past the memory gives no
//! "disk full": the kernel kills a process.

use kvrack_backend::{Result, show_size};
use kvrack_memory::memory_limit;

use crate::LockedFolder;

/// From `linux/magic.h`.
const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

impl LockedFolder {
    /// Fails if the folder is in RAM, and `capacity` is more than this process may use. Blocks.
    pub fn check_fits_memory(&self, capacity: u64) -> Result<()> {
        let file_system = match rustix::fs::fstatfs(self).map(|found| found.f_type as u32) {
            Ok(TMPFS_MAGIC) => "tmpfs",
            Ok(RAMFS_MAGIC) => "ramfs",
            _ => return Ok(()),
        };
        let Some(limit) = memory_limit().filter(|limit| capacity > *limit) else { return Ok(()) };
        Err(self.error(format!(
            "is on {file_system}, which keeps its files in RAM, and the capacity of {} is more \
             than the {} that the host or its cgroup allows; lower the capacity, or choose a \
             folder on a disk",
            show_size(capacity),
            show_size(limit)
        )))
    }
}
