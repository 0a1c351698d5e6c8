//! A device's primary context, which is the one that engines use.

use std::{
    collections::BTreeMap,
    fmt,
    marker::PhantomData,
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::sys::{
    CUcontext, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode,
};

use crate::{
    Cause, Error, Result,
    driver::{CopyBatch, Driver},
};

/// A CUDA device. Its context is never released, since that could free the engine's memory.
#[derive(Clone, Copy)]
pub struct Device {
    pub(crate) driver: &'static Driver,
    context: CUcontext,
    ordinal: u32,
    /// Whether registered memory has its host address on the device too. Under WSL2 it does not.
    uses_host_addresses: bool,
    host_node: Option<u32>,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Loads the driver if need be. Ordinals count the devices that this process can see.
    pub fn open(ordinal: u32) -> Result<Self> {
        let driver = Driver::get()?;
        let (mut count, mut device, mut context) = (0, 0, ptr::null_mut());
        // SAFETY: it writes one integer.
        unsafe { driver.cuDeviceGetCount(&mut count) }?;
        let Some(index) = i32::try_from(ordinal).ok().filter(|&index| index < count) else {
            return Err(Error::new(
                Cause::Refused,
                format!("there is no device {ordinal} among {count}; check CUDA_VISIBLE_DEVICES"),
            ));
        };
        let attribute =
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        let mut value = 0;
        // SAFETY: each writes one handle or integer.
        unsafe {
            driver.cuDeviceGet(&mut device, index)?;
            driver.cuDeviceGetAttribute(&mut value, attribute, device)?;
            driver.cuDevicePrimaryCtxRetain(&mut context, device)?;
        }
        let (attribute, mut node) = (CUdevice_attribute::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, -1);
        // SAFETY: it writes one integer. A driver from before CUDA 12.2 refuses, and writes none.
        let _ = unsafe { driver.cuDeviceGetAttribute(&mut node, attribute, device) };
        let host_node = u32::try_from(node).ok();
        Ok(Self { driver, context, ordinal, uses_host_addresses: value != 0, host_node })
    }

    /// The host's NUMA node that is closest to it, if the driver knows.
    pub fn host_node(&self) -> Option<u32> {
        self.host_node
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }

    /// Makes the context current on this thread, until the guard drops.
    pub fn bind(&self) -> Result<Bound> {
        // SAFETY: the context is retained for ever.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.context) }?;
        let mut bound = Bound { driver: self.driver, capture_mode: None, thread: PhantomData };
        // In the default mode, a wait or an allocation here would spoil a graph that the engine is
        // capturing on another thread.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: it swaps one integer.
        unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        bound.capture_mode = Some(mode);
        Ok(bound)
    }

    /// Waits for all that every stream of the context has been given so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it only waits.
        self.with(|driver| unsafe { driver.cuCtxSynchronize() })
    }

    /// The driver's call for many copies at once, unless that would fault on registered memory.
    pub(crate) fn batch_copy(&self) -> Option<CopyBatch> {
        self.driver.copy_batch.filter(|_| self.uses_host_addresses)
    }

    /// Runs `calls` with the context current.
    pub(crate) fn with<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let _bound = self.bind()?;
        calls(self.driver)
    }

    /// The device that has this address, or `None` if the driver does not know it.
    pub(crate) fn owner(&self, address: u64) -> Result<Option<u32>> {
        const INVALID_VALUE: Cause = Cause::Call(1);
        if let Some(ordinal) = reserved_for(address) {
            return Ok(Some(ordinal));
        }
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        let mut ordinal = 0_i32;
        let value = (&raw mut ordinal).cast();
        // SAFETY: this attribute is one integer, and any address may be asked about.
        match unsafe { self.driver.cuPointerGetAttribute(value, attribute, address) } {
            Err(error) if error.cause() == INVALID_VALUE => Ok(None),
            outcome => outcome.map(|()| ordinal.try_into().ok()),
        }
    }
}

/// The end and the device of each reservation, by its start. The driver names the device of an
/// address only while that is mapped.
pub(crate) fn reservations() -> MutexGuard<'static, BTreeMap<u64, (u64, u32)>> {
    static ALL: Mutex<BTreeMap<u64, (u64, u32)>> = Mutex::new(BTreeMap::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The device for which this crate has reserved `address`, mapped or not.
fn reserved_for(address: u64) -> Option<u32> {
    let (_, &(end, ordinal)) = reservations().range(..=address).next_back()?;
    (address < end).then_some(ordinal)
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.ordinal)
    }
}

/// Gives the thread its former context back when it drops. Guards drop in the reverse order.
#[must_use]
pub struct Bound {
    driver: &'static Driver,
    capture_mode: Option<u32>,
    thread: PhantomData<*const ()>,
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: this undoes `bind`, on its thread.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                let _ = self.driver.cuThreadExchangeStreamCaptureMode(mode);
            }
            let _ = self.driver.cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}
