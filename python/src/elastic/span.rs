//! `kvrack.elastic.Span`: bytes at a fixed address, lent to tensors with no copy.
#![allow(unsafe_code)]

use std::{ffi::c_int, ptr, sync::Arc};

use kvrack::backend::Location;
use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyDict};

use super::dlpack;
use crate::process::Local;

/// Bytes of a region or a model. A tensor that is made of them keeps their addresses reserved.
#[pyclass(frozen, subclass, module = "kvrack.elastic")]
#[derive(Clone)]
pub(super) struct Span {
    /// Where it starts, which never changes.
    #[pyo3(get)]
    pub(super) address: usize,
    /// Its length in bytes.
    #[pyo3(get)]
    pub(super) size: usize,
    pub(super) location: Location,
    pub(super) owner: Arc<dyn Owner>,
}

/// What keeps the addresses. It is no Python object, so that it can drop without the GIL.
pub(super) trait Owner: Send + Sync {
    /// An error in a forked child, which has no memory there.
    fn check(&self) -> PyResult<()>;
}

impl<T: Send + Sync> Owner for Local<T> {
    fn check(&self) -> PyResult<()> {
        self.get().map(drop)
    }
}

#[pymethods]
impl Span {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let span = this.get();
        span.owner.check()?;
        if span.location != Location::Host {
            return Err(PyBufferError::new_err("this is on a GPU; use torch.from_dlpack"));
        }
        let (start, len) = (ptr::with_exposed_provenance_mut(span.address), span.size as isize);
        // SAFETY: Python gives the view. It takes a reference to `this`, which keeps the addresses.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }

    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.owner.check()?;
        let Self { address, size, location, owner } = self.clone();
        dlpack::export(py, dlpack::Bytes { address, size, location, _owner: owner }, options)
    }

    fn __dlpack_device__(&self) -> (i32, u32) {
        dlpack::device(self.location)
    }
}
