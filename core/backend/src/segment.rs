//! The long-lived ranges that buffers are cut from, for devices that register memory.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt,
    ptr::NonNull,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Where a buffer's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Memory that the CPU can address.
    Host,
    /// Memory of the CUDA device with this ordinal.
    Cuda(u32),
}

/// A range of the pool, or of a device's staging memory.
///
/// A handle keeps it mapped, so drop a registration first and the handle after it. In a plugin it
/// is mapped until [`unregister`](crate::Backend::unregister) has ended or the backend has dropped.
#[derive(Clone)]
pub struct Segment {
    id: u64,
    span: NonNull<[u8]>,
    location: Location,
    _mapping: Arc<dyn Any + Send + Sync>,
    in_use: Weak<dyn Any + Send + Sync>,
}

// SAFETY: it never touches the bytes, and the rest of it is `Send` and `Sync`.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// # Safety
    ///
    /// `span` is mapped for as long as `mapping` lives.
    #[doc(hidden)]
    pub unsafe fn new(
        id: u64,
        span: NonNull<[u8]>,
        location: Location,
        mapping: Arc<dyn Any + Send + Sync>,
        in_use: Weak<dyn Any + Send + Sync>,
    ) -> Self {
        Self { id, span, location, _mapping: mapping, in_use }
    }

    /// An id that no pool uses.
    #[doc(hidden)]
    pub fn spare_id() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        NEXT.fetch_add(1, Relaxed)
    }

    /// Its number. One manager never uses a number twice.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Its addresses. Only the buffers of a call may be touched.
    pub fn span(&self) -> NonNull<[u8]> {
        self.span
    }

    /// Where it is.
    pub fn location(&self) -> Location {
        self.location
    }

    /// Whether no buffer is in it, or ever will be. A backend is told instead.
    #[doc(hidden)]
    pub fn is_retired(&self) -> bool {
        self.in_use.strong_count() == 0
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({}, {} bytes, {:?})", self.id, self.span.len(), self.location)
    }
}
