//! Device memory with no engine behind it, for the benchmark.
#![allow(unsafe_code)]

use std::iter;

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_cuda::{Device, DeviceMemory, PinnedMemory, Stream};

use crate::{Layout, PagedMemory};

/// Two allocations on the first device, one to store from and one to load into, and pinned host
/// memory of the same length. Each method returns with nothing queued.
pub struct DummyEngine {
    stream: Stream,
    source: DeviceMemory,
    target: DeviceMemory,
    pinned: PinnedMemory,
    len: usize,
}

impl DummyEngine {
    /// Whether there is a device.
    pub fn check() -> Result<()> {
        Device::open(0).map(drop).map_err(failed)
    }

    /// The source has a copy of `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let len = bytes.len();
        let allocate = |device: Device| {
            let (stream, pinned) = (device.stream()?, device.allocate_pinned(len)?);
            let (source, target) = (device.allocate(len)?, device.allocate(len)?);
            Ok(Self { stream, source, target, pinned, len })
        };
        let engine = Device::open(0).and_then(allocate).map_err(failed)?;
        // SAFETY: the slice has `len` bytes, and is only read.
        unsafe { engine.copy(engine.source.address(), bytes.as_ptr().expose_provenance() as u64) }?;
        Ok(engine)
    }

    /// The source and the target, as a `layout` with one allocation.
    pub fn pages(&mut self, layout: &Layout) -> Result<[PagedMemory<'_>; 2]> {
        let [source, target] = [&self.source, &self.target].map(|memory| {
            let whole = iter::once(memory.address()..memory.address() + self.len as u64);
            // SAFETY: `self` is borrowed for as long as the result lives, and has nothing queued.
            unsafe { PagedMemory::on_device(layout, 0, whole) }
        });
        Ok([source?, target?])
    }

    /// One copy, of the source to the pinned memory.
    pub fn copy_out(&mut self) -> Result<()> {
        // SAFETY: both are this value's.
        unsafe { self.copy(self.pinned.address(), self.source.address()) }
    }

    /// One copy, of the pinned memory to the target.
    pub fn copy_in(&mut self) -> Result<()> {
        // SAFETY: both are this value's.
        unsafe { self.copy(self.target.address(), self.pinned.address()) }
    }

    /// Fills the target with zeroes.
    pub fn wipe(&mut self) -> Result<()> {
        // SAFETY: it is this value's, and the work has ended by the return.
        let queued = unsafe { self.stream.zero(self.target.address(), self.len) };
        queued.and(self.stream.finish()).map_err(failed)
    }

    /// What the target holds.
    pub fn loaded(&mut self) -> Result<Vec<u8>> {
        let mut bytes = vec![0_u8; self.len];
        // SAFETY: the vector has `len` bytes, which nothing else has seen.
        unsafe { self.copy(bytes.as_mut_ptr().expose_provenance() as u64, self.target.address()) }?;
        Ok(bytes)
    }

    /// # Safety
    ///
    /// Both sides have `len` bytes, which nothing else uses during the call.
    unsafe fn copy(&self, to: u64, from: u64) -> Result<()> {
        // SAFETY: the caller's promise, since this waits for the end.
        let queued = unsafe { self.stream.copy(to, from, self.len) };
        queued.and(self.stream.finish()).map_err(failed)
    }
}

fn failed(error: kvrack_cuda::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string())
}
