//! Copy and checksum kernels for host memory. They know nothing of storage.

mod checksum;

pub use checksum::checksum;
