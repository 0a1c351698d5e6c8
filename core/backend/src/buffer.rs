//! Owned handles to payload memory. A buffer's state is its type: writable, then sealed.
//!
//! Memory is reused only when its last handle has dropped. Whoever starts I/O on a buffer
//! therefore holds the handle until that I/O has ended, whether or not anyone still waits.
#![allow(unsafe_code)]

use std::{fmt, ptr::NonNull, slice};

// It has no weak count, which brings the handle of each cached chunk from 48 bytes of heap to 32.
use triomphe::Arc;

use crate::{Error, ErrorKind, Location, Result, Segment};

/// Pool buffers start at a multiple of this, and are padded to one, so that they suit direct I/O.
pub const ALIGNMENT: usize = 4096;

/// A pool buffer's address in terms that hold in every process that maps the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Placement {
    /// Tells this pool from that of an earlier or later run.
    pub epoch: u64,
    /// The segment. A pool never uses a number twice.
    pub segment: u64,
    /// Bytes from the segment's start.
    pub offset: u64,
}

/// The owner of a buffer's bytes, which frees them when dropped.
///
/// # Safety
///
/// For as long as the value lives, every method returns the same, `span` is initialised memory at
/// `location` that nothing else writes, and `payload_len` is at most its length. If the value is
/// given to [`BufferMut::new`], the span is writable and nothing else reads it.
pub unsafe trait Memory: Send + Sync + 'static {
    /// The payload and the padding after it.
    fn span(&self) -> NonNull<[u8]>;

    /// The length without the padding.
    fn payload_len(&self) -> usize;

    /// Where the span is.
    fn location(&self) -> Location {
        Location::Host
    }

    /// The address in the pool, for pool memory.
    #[doc(hidden)]
    fn placement(&self) -> Option<Placement> {
        None
    }

    /// The segment that holds the whole span, if one does.
    fn segment(&self) -> Option<Segment> {
        None
    }
}

/// Sealed bytes. A clone shares them.
#[derive(Clone)]
pub struct Buffer(Arc<dyn Memory>);

// Moving a handle moves no memory. Unlike the standard `Arc`, this one does not say so itself.
impl Unpin for Buffer {}

impl Buffer {
    /// A handle that only reads `memory`.
    pub fn new(memory: impl Memory) -> Self {
        let erased = Arc::into_raw(Arc::new(memory)) as *const dyn Memory;
        // SAFETY: it is the pointer from `into_raw`, and its vtable has the value's own layout.
        Self(unsafe { Arc::from_raw(erased) })
    }

    /// The payload's length.
    pub fn len(&self) -> usize {
        self.0.payload_len()
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the bytes are.
    pub fn location(&self) -> Location {
        self.0.location()
    }

    /// The address in the pool, for a pool buffer.
    #[doc(hidden)]
    pub fn placement(&self) -> Option<Placement> {
        self.0.placement()
    }

    /// The segment that it lies in. In a plugin there is none: go by its address.
    pub fn segment(&self) -> Option<Segment> {
        self.0.segment()
    }

    /// The payload and its padding, for I/O that takes an address. It must not be written.
    pub fn span(&self) -> NonNull<[u8]> {
        self.0.span()
    }

    /// Whether the span suits direct I/O: it starts at a multiple of [`ALIGNMENT`] and reaches the
    /// next one after the payload. That holds for every buffer that the manager passes.
    pub fn is_aligned(&self) -> bool {
        let span = self.span();
        span.addr().get().is_multiple_of(ALIGNMENT)
            && span.len() >= self.len().next_multiple_of(ALIGNMENT)
    }

    /// The payload, unless it is on a device.
    pub fn bytes(&self) -> Result<&[u8]> {
        let start = self.host_start()?;
        // SAFETY: `Memory` promises initialised bytes that nothing writes while `self` is borrowed.
        Ok(unsafe { slice::from_raw_parts(start, self.len()) })
    }

    /// A handle that a backend may hold after the call that passed it this one.
    ///
    /// A pool buffer is shared. Any other may only be on loan, as every buffer is that crosses
    /// into a plugin, and is copied.
    pub fn keep(&self) -> Result<Self> {
        match self.placement() {
            Some(_) => Ok(self.clone()),
            None => Ok(self.bytes()?.to_vec().into()),
        }
    }

    fn host_start(&self) -> Result<*mut u8> {
        match self.location() {
            Location::Host => Ok(self.span().cast().as_ptr()),
            Location::Cuda(device) => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the buffer is on CUDA device {device}, where the CPU cannot reach it"),
            )),
        }
    }
}

impl From<Vec<u8>> for Buffer {
    /// Takes the bytes as they are, so the buffer is not [aligned](Buffer::is_aligned).
    fn from(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::new(Heap::new(bytes.into_boxed_slice(), 0, len))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes, {:?})", self.len(), self.location())
    }
}

/// Bytes that one owner may write.
#[derive(Debug)]
pub struct BufferMut(Buffer);

impl BufferMut {
    /// The only handle to `memory`.
    pub fn new(memory: impl Memory) -> Self {
        Self(Buffer::new(memory))
    }

    /// An [aligned](Buffer::is_aligned) buffer of zeros from the heap.
    pub fn zeroed(len: usize) -> Self {
        let bytes = vec![0; len.next_multiple_of(ALIGNMENT) + ALIGNMENT].into_boxed_slice();
        let start = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Self::new(Heap::new(bytes, start, len))
    }

    /// The payload's length.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where the bytes are.
    pub fn location(&self) -> Location {
        self.0.location()
    }

    /// The address in the pool, for a pool buffer.
    #[doc(hidden)]
    pub fn placement(&self) -> Option<Placement> {
        self.0.placement()
    }

    /// The payload and its padding, for I/O that takes an address.
    pub fn span(&self) -> NonNull<[u8]> {
        self.0.span()
    }

    /// See [`Buffer::segment`].
    pub fn segment(&self) -> Option<Segment> {
        self.0.segment()
    }

    /// See [`Buffer::is_aligned`].
    pub fn is_aligned(&self) -> bool {
        self.0.is_aligned()
    }

    /// The payload, unless it is on a device.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.0.bytes()
    }

    /// The payload for writing, unless it is on a device.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let start = self.0.host_start()?;
        // SAFETY: the inner handle is never cloned, so this borrow is the only access.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.len()) })
    }

    /// Cuts the payload to `len` bytes, and zeroes the padding after them.
    #[doc(hidden)]
    pub fn truncate(mut self, len: usize) -> Result<Self> {
        if len >= self.len() {
            return Ok(self);
        }
        let end = len.next_multiple_of(ALIGNMENT).min(self.len());
        self.bytes_mut()?[len..end].fill(0);
        Ok(Self::new(Truncated { whole: self.0, len }))
    }

    /// Ends writing, so that the bytes can be shared.
    pub fn seal(self) -> Buffer {
        self.0
    }
}

/// The start of a buffer in host memory.
struct Truncated {
    whole: Buffer,
    len: usize,
}

// SAFETY: it holds the only handle to `whole`, which was writable, and its span lies within that.
unsafe impl Memory for Truncated {
    fn span(&self) -> NonNull<[u8]> {
        let whole = self.whole.span();
        let len = self.len.next_multiple_of(ALIGNMENT).min(whole.len());
        NonNull::slice_from_raw_parts(whole.cast(), len)
    }

    fn payload_len(&self) -> usize {
        self.len
    }

    fn placement(&self) -> Option<Placement> {
        self.whole.placement()
    }

    fn segment(&self) -> Option<Segment> {
        self.whole.segment()
    }
}

/// A heap allocation, of which the bytes from `start` on are the span.
struct Heap {
    allocation: NonNull<[u8]>,
    start: usize,
    len: usize,
}

impl Heap {
    fn new(bytes: Box<[u8]>, start: usize, len: usize) -> Self {
        Self { allocation: NonNull::from(Box::leak(bytes)), start, len }
    }
}

// SAFETY: it owns its allocation as a `Box` does.
unsafe impl Send for Heap {}
// SAFETY: its own methods never touch the bytes.
unsafe impl Sync for Heap {}

// SAFETY: the allocation is initialised, private to this value, and freed only on drop.
unsafe impl Memory for Heap {
    fn span(&self) -> NonNull<[u8]> {
        // SAFETY: both constructors keep `start + len` within the allocation.
        let start = unsafe { self.allocation.cast::<u8>().add(self.start) };
        NonNull::slice_from_raw_parts(start, self.allocation.len() - self.start)
    }

    fn payload_len(&self) -> usize {
        self.len
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::leak`, and no handle to it is left.
        drop(unsafe { Box::from_raw(self.allocation.as_ptr()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heap_buffer_suits_direct_io_at_any_length() {
        for len in [0, 1, 4095, 4096, 4097] {
            let mut buffer = BufferMut::zeroed(len);
            assert!(buffer.is_aligned());
            buffer.bytes_mut().unwrap().fill(7);
            assert_eq!(buffer.seal().bytes().unwrap(), vec![7; len]);
        }
    }

    #[test]
    fn keeping_a_buffer_from_outside_the_pool_copies_it() {
        let lent = Buffer::from(vec![1, 2, 3]);
        let kept = lent.keep().unwrap();
        assert_ne!(kept.span().addr(), lent.span().addr());
        assert_eq!(kept.bytes().unwrap(), [1, 2, 3]);
    }
}
