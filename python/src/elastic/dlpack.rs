//! Bytes as a DLPack capsule, by the layout of `dlpack.h` 1.0 and that of the versions before it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::Arc,
};

use kvrack::backend::Location;
use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyDict};

/// Bytes to lend. `_owner` keeps their addresses, and may be dropped without the GIL.
pub(super) struct Bytes {
    pub(super) address: usize,
    pub(super) size: usize,
    pub(super) location: Location,
    pub(super) _owner: Arc<dyn Send + Sync>,
}

/// `DLDevice`: the kind of memory, and the ordinal.
pub(super) fn device(location: Location) -> (i32, u32) {
    match location {
        Location::Cuda(ordinal) => (2, ordinal),
        _ => (1, 0),
    }
}

/// `__dlpack__`. Pages are zeroed by the time they are mapped, so no `stream` has to wait.
pub(super) fn export<'py>(
    py: Python<'py>,
    bytes: Bytes,
    options: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    let option = |name| match options {
        Some(options) => PyResult::Ok(options.get_item(name)?.filter(|it| !it.is_none())),
        None => Ok(None),
    };
    let here = device(bytes.location);
    let wanted = option("dl_device")?.map(|it| it.extract::<(i32, u32)>()).transpose()?;
    let copy = option("copy")?.map(|it| it.is_truthy()).transpose()?;
    if copy == Some(true) || wanted.is_some_and(|wanted| wanted != here) {
        return Err(PyBufferError::new_err("this is only lent in place; copy the tensor instead"));
    }
    match option("max_version")?.map(|it| it.extract::<(u32, u32)>()).transpose()? {
        Some((1.., _)) => capsule::<Versioned>(py, bytes),
        _ => capsule::<Unversioned>(py, bytes),
    }
}

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_kind: i32,
    device: u32,
    axes: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed {
    /// Of the capsule, until a consumer has taken the tensor over.
    const NAME: &CStr;
    fn new(tensor: Tensor) -> Self;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";

    fn new(tensor: Tensor) -> Self {
        Self { tensor, context: ptr::null_mut(), deleter: delete }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(tensor: Tensor) -> Self {
        Self { version: [1, 0], context: ptr::null_mut(), deleter: delete, flags: 0, tensor }
    }
}

/// The consumer's part comes first, so its address is that of the whole.
#[repr(C)]
struct Export<M> {
    managed: M,
    _shape_and_stride: Vec<i64>,
    _bytes: Bytes,
}

fn capsule<M: Managed>(py: Python<'_>, bytes: Bytes) -> PyResult<Bound<'_, PyAny>> {
    const UNSIGNED: u8 = 1;
    let (numbers, (device_kind, device)) = (vec![bytes.size as i64, 1], device(bytes.location));
    let managed = M::new(Tensor {
        data: ptr::with_exposed_provenance_mut(bytes.address),
        device_kind,
        device,
        axes: 1,
        type_code: UNSIGNED,
        bits: 8,
        lanes: 1,
        shape: numbers.as_ptr(),
        strides: numbers[1..].as_ptr(),
        byte_offset: 0,
    });
    let export = Box::new(Export { managed, _shape_and_stride: numbers, _bytes: bytes });
    let export = Box::into_raw(export);
    // SAFETY: the name is static. The capsule owns the box, unless it could not be made.
    unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), M::NAME.as_ptr(), Some(drop_unused::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| delete::<M>(export.cast()))
    }
}

/// It needs no GIL, so a consumer may call it on any thread.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the box of `capsule`, whose one owner calls this once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

unsafe extern "C" fn drop_unused<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule when it takes the box over.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
