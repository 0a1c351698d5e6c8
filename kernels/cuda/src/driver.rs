//! The driver's functions, all looked up at once.
//!
//! cudarc finds the library and has the types. Its own wrappers are passed over: they panic on a
//! missing symbol, and return an enum that a newer driver's codes are no values of.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr,
    sync::OnceLock,
};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUmodule, CUstream,
};

use crate::{Cause, Error, Result};

/// `CUmemcpyAttributes`. cudarc's has an enum for the kind of a location, and hints are left zero.
#[repr(C)]
pub(crate) struct CopyAttributes {
    pub(crate) source_order: c_uint,
    pub(crate) location_hints: [c_uint; 4],
    pub(crate) flags: c_uint,
}

const _: () = assert!(size_of::<CopyAttributes>() == size_of::<sys::CUmemcpyAttributes>());

/// As CUDA 12.8 declared it. Later drivers keep that under this name, and add a `_v2`.
pub(crate) type CopyBatch = unsafe extern "C" fn(
    *mut CUdeviceptr,
    *mut CUdeviceptr,
    *mut usize,
    usize,
    *mut CopyAttributes,
    *mut usize,
    usize,
    *mut usize,
    CUstream,
) -> u32;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            error_name: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
            pub(crate) copy_batch: Option<CopyBatch>,
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Driver {
            fn look_up() -> Result<Self> {
                // SAFETY: each field has the type that cuda.h declares for its symbol.
                unsafe {
                    Ok(Self {
                        error_name: symbol("cuGetErrorName")?,
                        copy_batch: symbol("cuMemcpyBatchAsync").ok(),
                        $($name: symbol(stringify!($name))?,)*
                    })
                }
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller keeps the driver's rules for this function.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: sys::CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuPointerGetAttribute(value: *mut c_void, attribute: sys::CUpointer_attribute, at: CUdeviceptr);
    cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemGetAllocationGranularity(
        bytes: *mut usize, properties: *const sys::CUmemAllocationProp,
        which: sys::CUmemAllocationGranularity_flags
    );
    cuMemAddressReserve(
        start: *mut CUdeviceptr, len: usize, alignment: usize, wish: CUdeviceptr, flags: u64
    );
    cuMemAddressFree(start: CUdeviceptr, len: usize);
    cuMemCreate(
        handle: *mut u64, len: usize, properties: *const sys::CUmemAllocationProp, flags: u64
    );
    cuMemRelease(handle: u64);
    cuMemMap(start: CUdeviceptr, len: usize, offset: usize, handle: u64, flags: u64);
    cuMemSetAccess(start: CUdeviceptr, len: usize, list: *const sys::CUmemAccessDesc, count: usize);
    cuMemUnmap(start: CUdeviceptr, len: usize);
    cuMemHostAlloc(start: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint);
    cuMemHostUnregister(start: *mut c_void);
    cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemsetD8Async(to: CUdeviceptr, byte: u8, len: usize, stream: CUstream);
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
}

impl Driver {
    /// A failure is not remembered, so a library that is loaded later is found.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: the initialisers of NVIDIA's library may run at any time.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::new(
                Cause::NoDriver,
                "cannot load libcuda.so.1; install the NVIDIA driver, give a container its GPUs, \
                 or put the library's folder on LD_LIBRARY_PATH",
            ));
        }
        let driver = Self::look_up()?;
        // SAFETY: the flags must be 0.
        unsafe { driver.cuInit(0) }
            .map_err(|error| Error::new(Cause::NoDriver, error.to_string()))?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    pub(crate) fn check(&self, function: &str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = ptr::null();
        // SAFETY: the driver gives a static string, or fails for a code that it does not know.
        let name = unsafe {
            let is_known = (self.error_name)(code, &mut name) == 0 && !name.is_null();
            if is_known { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        Err(Error::of_call(function, code, &name.to_string_lossy()))
    }
}

/// # Safety
///
/// The library is present, and `F` is the function's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: the caller's promise. cudarc never unloads the library.
    unsafe { sys::culib().get::<F>(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| {
        let message = format!("libcuda has no {name}; upgrade the NVIDIA driver");
        Error::new(Cause::NoDriver, message)
    })
}
