//! How much memory this process has.

use std::fs;

use kvrack_backend::{Error, ErrorKind, Result};

/// The resident memory that is this process's own, as the pool's is not.
pub(super) fn heap_bytes() -> Result<u64> {
    status_bytes("RssAnon")
}

/// One of the sizes that the kernel tells of this process.
pub(super) fn status_bytes(field: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    let unknown =
        || Error::new(ErrorKind::Unsupported, format!("this system does not tell {field}"));
    kib.map(|kib| kib << 10).ok_or_else(unknown)
}
