//! Device addresses that stay put while physical memory comes and goes.

use std::{
    ptr,
    sync::{Mutex, PoisonError},
};

use cudarc::driver::sys::{
    CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags,
    CUmemAllocationHandleType_enum, CUmemAllocationProp, CUmemAllocationProp_st__bindgen_ty_1,
    CUmemAllocationType, CUmemLocation, CUmemLocationType,
};

use crate::{Device, Result, Stream, device::reservations};

/// The driver's virtual memory calls, for one device.
#[derive(Debug)]
pub struct VirtualMemory {
    device: Device,
    granularity: usize,
    has_rdma: bool,
    /// Zeroes new memory, behind none of the engine's work.
    stream: Mutex<Stream>,
}

impl VirtualMemory {
    /// Fails on a device that has no virtual memory.
    pub fn new(device: Device) -> Result<Self> {
        let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let has_rdma = has_rdma(&device)?;
        let (mut granularity, properties) = (0, properties(&device, has_rdma));
        // SAFETY: it reads the properties and writes one integer.
        device.with(|driver| unsafe {
            driver.cuMemGetAllocationGranularity(&mut granularity, &properties, least)
        })?;
        Ok(Self { device, granularity, has_rdma, stream: Mutex::new(device.stream()?) })
    }

    /// The device whose memory it maps.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What every address and length is a multiple of.
    pub fn granularity(&self) -> usize {
        self.granularity
    }

    /// The bytes of the device that no process uses now.
    pub fn available(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        self.device.with(|driver| unsafe { driver.cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free)
    }

    /// Addresses with no memory behind them.
    pub fn reserve(&self, len: usize) -> Result<u64> {
        let mut start = 0;
        // SAFETY: it writes one address.
        self.device.with(|driver| unsafe {
            driver.cuMemAddressReserve(&mut start, len, self.granularity, 0, 0)
        })?;
        reservations().insert(start, (start + len as u64, self.device.ordinal()));
        Ok(start)
    }

    /// Gives the addresses back.
    ///
    /// # Safety
    ///
    /// They are all of one [`reserve`](Self::reserve), none is mapped, and none is used again.
    pub unsafe fn release(&self, start: u64, len: usize) -> Result<()> {
        // First, since another thread may be given the same addresses at once.
        reservations().remove(&start);
        // SAFETY: the caller's promise.
        self.device.with(|driver| unsafe { driver.cuMemAddressFree(start, len) })
    }

    /// Puts zeroed memory behind the range. After an error there is none.
    ///
    /// # Safety
    ///
    /// The range is within a reservation of the caller's.
    pub unsafe fn map(&self, start: u64, len: usize) -> Result<()> {
        let (driver, _bound) = (self.device.driver, self.device.bind()?);
        let mut handle = 0;
        // SAFETY: it reads the properties and writes one handle.
        unsafe {
            driver.cuMemCreate(&mut handle, len, &properties(&self.device, self.has_rdma), 0)
        }?;
        // SAFETY: the caller's promise, and the driver refuses a range that is mapped already. The
        // mapping keeps the memory from here on, so to unmap it is to free it.
        let (mapped, released) =
            unsafe { (driver.cuMemMap(start, len, 0, handle, 0), driver.cuMemRelease(handle)) };
        mapped?;
        // SAFETY: it was just mapped, and nobody else knows yet.
        released.and_then(|()| unsafe { self.prepare(start, len) }).inspect_err(|_| {
            // SAFETY: as above, and `prepare` has left no work behind.
            let _ = unsafe { driver.cuMemUnmap(start, len) };
        })
    }

    /// Frees the memory behind the range. After an error it is still mapped.
    ///
    /// # Safety
    ///
    /// The range is that of one [`map`](Self::map), and no work that is queued, now or later,
    /// touches it. The driver does not promise to wait, so [`Device::synchronize`] first.
    pub unsafe fn unmap(&self, start: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.with(|driver| unsafe { driver.cuMemUnmap(start, len) })
    }

    /// Opens a mapping to the device and zeroes it: the driver may hand out what this process has
    /// just freed, as it was.
    ///
    /// # Safety
    ///
    /// The context is current, and nothing else uses the mapping.
    unsafe fn prepare(&self, start: u64, len: usize) -> Result<()> {
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: location(&self.device), flags };
        // SAFETY: it reads one description.
        unsafe { self.device.driver.cuMemSetAccess(start, len, &access, 1) }?;
        let stream = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise, and this waits for the end.
        unsafe { stream.zero(start, len) }?;
        stream.finish().or_else(|_| stream.drain())
    }
}

fn location(device: &Device) -> CUmemLocation {
    let id = device.ordinal().cast_signed();
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id }
}

/// Whether a NIC or a drive can reach mapped memory that was made for it.
fn has_rdma(device: &Device) -> Result<bool> {
    use CUdevice_attribute as Attribute;
    let (driver, mut handle, mut has) = (device.driver, 0, true);
    // SAFETY: it writes one handle.
    unsafe { driver.cuDeviceGet(&mut handle, device.ordinal().cast_signed()) }?;
    for attribute in [
        Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
        Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    ] {
        let mut value = 0;
        // SAFETY: it writes one integer.
        unsafe { driver.cuDeviceGetAttribute(&mut value, attribute, handle) }?;
        has &= value != 0;
    }
    Ok(has)
}

/// Plain device memory, for this process only.
fn properties(device: &Device, has_rdma: bool) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: CUmemAllocationHandleType_enum(0),
        location: location(device),
        win32HandleMetaData: ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: has_rdma.into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}
