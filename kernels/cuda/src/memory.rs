//! Memory that a device can reach. Freeing any of it may wait for the whole device.

use std::{
    ffi::c_void,
    ptr::{self, NonNull},
};

use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP,
    CU_MEMHOSTREGISTER_PORTABLE,
};

use crate::{Device, Result};

/// A registration holds a lock of the driver for about 0.04 ms for each MiB, and the engine's own
/// calls wait for that lock.
const PIECE: u64 = 8 << 20;

/// The bytes from a host address to the end of its piece.
///
/// Host memory is registered in pieces that end at the multiples of 8 MiB, and copies are split at
/// the same addresses.
pub fn rest_of_piece(address: u64) -> usize {
    (PIECE - address % PIECE) as usize
}

impl Device {
    /// Memory on the device. What it holds is arbitrary.
    pub fn allocate(&self, len: usize) -> Result<DeviceMemory> {
        let mut address = 0;
        // SAFETY: it writes one address.
        self.with(|driver| unsafe { driver.cuMemAlloc_v2(&mut address, len) })?;
        Ok(DeviceMemory { device: *self, address })
    }

    /// Pinned host memory, which is not write-combined. What it holds is arbitrary.
    pub fn allocate_pinned(&self, len: usize) -> Result<PinnedMemory> {
        let mut start = ptr::null_mut();
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: it writes one address.
        self.with(|driver| unsafe { driver.cuMemHostAlloc(&mut start, len, flags) })?;
        Ok(PinnedMemory { device: *self, address: start.expose_provenance() as u64 })
    }

    /// Pins one [piece](rest_of_piece) of host memory, or all that there is of it, for every device.
    ///
    /// # Safety
    ///
    /// `span` stays mapped until the result has dropped, and no copy is using it then.
    pub unsafe fn register(&self, span: NonNull<[u8]>) -> Result<Registration> {
        let start = span.cast::<c_void>().as_ptr();
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        self.with(|driver| unsafe { driver.cuMemHostRegister_v2(start, span.len(), flags) })?;
        Ok(Registration { device: *self, address: start.expose_provenance() as u64 })
    }

    /// The address of pinned memory for this device's kernels, which may differ from the host's.
    pub(crate) fn mapped(&self, pinned: u64) -> Result<u64> {
        let mut address = 0;
        // SAFETY: it writes one address, and refuses memory that is not pinned.
        unsafe { self.driver.cuMemHostGetDevicePointer_v2(&mut address, host(pinned), 0) }?;
        Ok(address)
    }
}

pub(crate) fn host<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// An allocation on a device.
#[derive(Debug)]
pub struct DeviceMemory {
    device: Device,
    address: u64,
}

impl DeviceMemory {
    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: whoever queued work on it has promised to keep it until that has ended.
        let _ = self.device.with(|driver| unsafe { driver.cuMemFree_v2(self.address) });
    }
}

/// An allocation of pinned host memory.
#[derive(Debug)]
pub struct PinnedMemory {
    device: Device,
    address: u64,
}

impl PinnedMemory {
    /// Where it starts, for the host and for copies.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: as for device memory.
        let _ = self.device.with(|driver| unsafe { driver.cuMemFreeHost(host(self.address)) });
    }
}

/// Keeps someone else's host memory pinned.
#[derive(Debug)]
pub struct Registration {
    device: Device,
    address: u64,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the promise made to `register`.
        let _ = self.device.with(|it| unsafe { it.cuMemHostUnregister(host(self.address)) });
    }
}
