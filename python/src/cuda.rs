//! Which CUDA device has an array, and which stream a transfer must follow.

use pyo3::{prelude::*, types::PyDict};

use crate::error::InputError;

pub(crate) const INTERFACE: &str = "__cuda_array_interface__";
/// DLPack's kinds of memory that are a CUDA device's: plain and managed.
const DLPACK_CUDA: [i32; 2] = [2, 13];
const LEGACY_STREAM: usize = 1;

/// The place of an array that is on a CUDA device.
#[derive(Clone, Copy)]
pub(crate) struct Cuda {
    pub(crate) device: u32,
    /// The `CUstream` whose work may still use the array, if there is one.
    pub(crate) stream: Option<usize>,
}

impl Cuda {
    /// As of now, on this thread. `array` is a torch tensor on CUDA, or has the [`INTERFACE`].
    pub(crate) fn of(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        if array.hasattr("untyped_storage")? {
            let device = array.call_method0("get_device")?.extract()?;
            let cuda = array.py().import("torch")?.getattr("cuda")?;
            let stream = cuda.call_method1("current_stream", (device,))?.getattr("cuda_stream")?;
            return Ok(Self { device, stream: Some(stream.extract()?) });
        }
        // The interface does not name the device.
        let named = array.call_method0("__dlpack_device__").and_then(|pair| pair.extract());
        let Some((_, device)) = named.ok().filter(|(kind, _)| DLPACK_CUDA.contains(kind)) else {
            return Err(InputError::new_err(
                "its __dlpack_device__ names no CUDA device; wrap it with torch.as_tensor",
            ));
        };
        let stream = match array.getattr(INTERFACE)?.cast::<PyDict>()?.get_item("stream")? {
            Some(stream) => stream.extract()?,
            // Before version 3 the interface named none, and work went to the default stream.
            None => Some(LEGACY_STREAM),
        };
        Ok(Self { device, stream })
    }
}
