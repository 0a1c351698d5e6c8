//! Keeps memory mapped.

use std::fmt;

/// Keeps a range mapped, and its addresses reserved, while it is registered for transfers or in use
/// by one. It may outlive what it came from, and ends when it drops.
#[must_use = "the lease ends when this drops"]
pub struct MappingLease(Option<Box<dyn FnOnce() + Send + Sync>>);

impl MappingLease {
    pub(super) fn new(end: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(end)))
    }
}

impl Drop for MappingLease {
    fn drop(&mut self) {
        if let Some(end) = self.0.take() {
            end();
        }
    }
}

impl fmt::Debug for MappingLease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MappingLease")
    }
}
