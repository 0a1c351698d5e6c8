//! Device memory for chunks that go straight between a tier and the device.
#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    sync::Arc,
};

use kvrack_backend::{ALIGNMENT, Buffer, BufferMut, Error, Location, Memory, Result, Segment};
use kvrack_collections::FreeSpace;
use kvrack_cuda::{Device, DeviceMemory, Summer};
use kvrack_lock::Mutex;
use kvrack_manager::service::Staging;

use super::error::failed;

/// What it takes from the engine. A chunk that finds no room goes through the pool.
const BYTES: usize = 256 << 20;
/// A device's page, which is what a direct transfer maps.
const PAGE: usize = 64 << 10;

/// One allocation, so that a tier registers it once.
pub(super) struct Arena {
    ordinal: u32,
    segment: Segment,
    /// Offsets in the segment.
    free: Mutex<FreeSpace>,
    summer: Mutex<Summer>,
}

impl Arena {
    pub(super) fn new(device: &Device) -> kvrack_cuda::Result<Self> {
        let (ordinal, memory) = (device.ordinal(), Arc::new(device.allocate(BYTES + PAGE)?));
        let summer = Mutex::new(Summer::new(device)?);
        let start = (memory.address() as usize).next_multiple_of(PAGE);
        // No allocation is at address 0.
        let start = NonNull::new(ptr::with_exposed_provenance_mut(start));
        let span = NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), BYTES);
        let (id, in_use) = (Segment::spare_id(), Arc::<DeviceMemory>::downgrade(&memory));
        // SAFETY: the span is within the allocation.
        let segment = unsafe { Segment::new(id, span, Location::Cuda(ordinal), memory, in_use) };
        let mut free = FreeSpace::default();
        free.free(0..BYTES as u64);
        Ok(Self { ordinal, segment, free: free.into(), summer })
    }
}

impl Staging for &'static Arena {
    /// Zeroing needs the driver, so a store's padding is left to its gather.
    fn reserve(&self, len: usize) -> Option<BufferMut> {
        let padded = len.checked_next_multiple_of(ALIGNMENT).filter(|&padded| padded > 0)?;
        let offset = self.free.lock().allocate(padded as u64)? as usize;
        Some(BufferMut::new(Piece { arena: self, offset, len, padded }))
    }

    fn checksum(&self, payload: &Buffer) -> Result<u64> {
        if payload.location() != self.segment.location() {
            return Err(Error::input(format!("{payload:?} is not on device {}", self.ordinal)));
        }
        let address = payload.span().addr().get() as u64;
        // SAFETY: the buffer is on this device, and sealed.
        unsafe { self.summer.lock().sum(address, payload.len()) }.map_err(failed(self.ordinal))
    }
}

struct Piece {
    arena: &'static Arena,
    offset: usize,
    len: usize,
    padded: usize,
}

// SAFETY: the arena is never freed, and gives this range to no one else until the drop.
unsafe impl Memory for Piece {
    fn span(&self) -> NonNull<[u8]> {
        let start = self.arena.segment.span().cast::<u8>();
        NonNull::slice_from_raw_parts(
            start.map_addr(|it| it.saturating_add(self.offset)),
            self.padded,
        )
    }

    fn payload_len(&self) -> usize {
        self.len
    }

    fn location(&self) -> Location {
        self.arena.segment.location()
    }

    fn segment(&self) -> Option<Segment> {
        Some(self.arena.segment.clone())
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.arena.free.lock().free(self.offset as u64..(self.offset + self.padded) as u64);
    }
}
