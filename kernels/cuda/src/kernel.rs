//! The committed PTX, which the driver compiles for the device at hand.

use std::{
    ffi::{CStr, c_void},
    ptr,
};

use cudarc::driver::sys::CUfunction;

use crate::{Device, Result, Stream};

/// The threads of a block, as the kernels' launch bounds say. A block takes one multiprocessor.
pub(crate) const THREADS: u32 = 1024;

/// A function of a module that stays loaded for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel(CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}

impl Kernel {
    /// `ptx` ends with a NUL.
    pub(crate) fn load<const N: usize>(
        device: &Device,
        ptx: &str,
        names: [&CStr; N],
    ) -> Result<[Self; N]> {
        assert!(ptx.ends_with('\0'));
        let (mut module, mut kernels) = (ptr::null_mut(), [Self(ptr::null_mut()); N]);
        // SAFETY: the strings are terminated, and each call writes one handle.
        device.with(|driver| unsafe {
            driver.cuModuleLoadData(&mut module, ptx.as_ptr().cast())?;
            for (Self(function), name) in kernels.iter_mut().zip(names) {
                driver.cuModuleGetFunction(function, module, name.as_ptr())?;
            }
            Ok(kernels)
        })
    }

    /// # Safety
    ///
    /// `parameters` point to values of the kernel's types, in order. The memory that it touches is
    /// its own until it has ended.
    pub(crate) unsafe fn launch(
        self,
        stream: &Stream,
        blocks: u32,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        let (list, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise. The driver copies the values before it returns.
        stream.device.with(|driver| unsafe {
            driver.cuLaunchKernel(
                self.0,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream.handle,
                list,
                extra,
            )
        })
    }
}

/// A parameter of a launch, which the driver only reads.
pub(crate) fn parameter<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}
