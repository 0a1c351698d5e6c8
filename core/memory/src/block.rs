//! A range of a segment, as the memory of a buffer.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    os::fd::OwnedFd,
    ptr::NonNull,
    sync::{Arc, Weak},
};

use kvrack_backend::{ALIGNMENT, BufferMut, Memory, Placement};
use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::Mapping;

/// All segments share one address space. They lie far apart in it, so their ranges never merge.
pub(crate) fn address(segment: u64, offset: u64) -> u64 {
    segment << 32 | offset
}

/// The pool, as its blocks know it.
pub(crate) trait Owner: Send + Sync {
    /// Takes back the addresses of a block that has dropped.
    fn release(self: Arc<Self>, range: Range<u64>);
}

pub(crate) struct Segment {
    pub(crate) epoch: u64,
    pub(crate) id: u64,
    pub(crate) mapping: Arc<Mapping>,
    pub(crate) file: OwnedFd,
    /// Its NUMA node, unless the kernel has chosen.
    pub(crate) node: Option<u32>,
    pub(crate) pool: Weak<dyn Owner>,
}

impl Segment {
    /// Frees the pages of an empty segment, also if a stalled process still maps it.
    pub(crate) fn discard(&self) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(&self.file, flags, 0, self.len());
    }

    /// Writes zeros to these addresses, which must be its own.
    ///
    /// # Safety
    ///
    /// No buffer lies there until this has returned.
    pub(crate) unsafe fn zero(&self, range: &Range<u64>) {
        let own = self.addresses();
        assert!(own.start <= range.start && range.start <= range.end && range.end <= own.end);
        let (offset, len) = (range.start - own.start, range.end - range.start);
        // SAFETY: the range lies in the mapping, and the caller vouches that nothing else uses it.
        unsafe { self.mapping.start().add(offset as usize).write_bytes(0, len as usize) };
    }

    pub(crate) fn handle(self: &Arc<Self>) -> kvrack_backend::Segment {
        self.mapping.handle(self.id, self)
    }

    pub(crate) fn len(&self) -> u64 {
        self.mapping.len() as u64
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        address(self.id, 0)..address(self.id, self.len())
    }
}

/// There is one for each cached chunk, so it is kept to 16 bytes. Only [`Space`] makes one, for a
/// range that lies in the segment and that it gives to no one else until the block drops.
///
/// [`Space`]: crate::space::Space
pub(crate) struct Block {
    pub(crate) segment: Arc<Segment>,
    pub(crate) offset: u32,
    pub(crate) len: u32,
}

impl Block {
    /// The padding is zeroed, since direct I/O stores it and it last held another tenant's bytes.
    pub(crate) fn into_buffer(self) -> BufferMut {
        let (span, len) = (self.span(), self.len as usize);
        // SAFETY: the padding lies in the span, which nothing else can reach yet.
        unsafe { span.cast::<u8>().add(len).write_bytes(0, span.len() - len) };
        BufferMut::new(self)
    }
}

// SAFETY: the span is mapped for as long as the segment is held, and belongs to this block alone.
unsafe impl Memory for Block {
    fn span(&self) -> NonNull<[u8]> {
        // SAFETY: the block lies within its segment.
        let start = unsafe { self.segment.mapping.start().add(self.offset as usize) };
        NonNull::slice_from_raw_parts(start, self.payload_len().next_multiple_of(ALIGNMENT))
    }

    fn payload_len(&self) -> usize {
        self.len as usize
    }

    fn placement(&self) -> Option<Placement> {
        let Segment { epoch, id, .. } = *self.segment;
        Some(Placement { epoch, segment: id, offset: self.offset.into() })
    }

    fn segment(&self) -> Option<kvrack_backend::Segment> {
        Some(self.segment.handle())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(pool) = self.segment.pool.upgrade() {
            let start = address(self.segment.id, self.offset.into());
            pool.release(start..start + self.span().len() as u64);
        }
    }
}
