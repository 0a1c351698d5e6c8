//! `kvrack.elastic.Region`: fixed addresses, mapped page by page.
#![allow(unsafe_code)]

use std::{ffi::c_int, ops::Range, sync::Arc};

use kvrack::elastic;
use pyo3::{ffi, prelude::*, types::PyDict};

use super::{budget::Budget, owned::Owned, span::Span};
use crate::{error::detached, integers::amount, process::Local};

/// Addresses for `size` bytes, rounded up to whole pages of the budget. None is mapped at first.
///
/// A tensor of the region itself keeps only the addresses: writing to a page that is not mapped
/// ends the process. A tensor of a `lease` keeps its pages too.
#[pyclass(frozen, module = "kvrack.elastic")]
pub(super) struct Region {
    region: Arc<Local<Owned<elastic::Region>>>,
    all: Span,
}

#[pymethods]
impl Region {
    #[new]
    fn new(
        py: Python<'_>,
        budget: &Budget,
        #[pyo3(from_py_with = amount)] size: usize,
    ) -> PyResult<Self> {
        let pages = budget.pages.get()?;
        let region = detached(py, || elastic::Region::new(budget.mapper.clone(), pages, size))?;
        let (address, size, location) = (region.address(), region.size(), region.location());
        let region = Arc::new(Local::new(budget.pages.process(), Owned::new(region)));
        Ok(Self { all: Span { address, size, location, owner: region.clone() }, region })
    }

    /// Where it starts, which never changes.
    #[getter]
    fn address(&self) -> usize {
        self.all.address
    }

    /// Its length in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.all.size
    }

    /// How many of its pages are mapped.
    #[getter]
    fn mapped_pages(&self, py: Python<'_>) -> PyResult<usize> {
        let region = self.region.get()?;
        Ok(py.detach(|| region.mapped_pages()))
    }

    /// Maps every page that these bytes touch, or none. New pages hold zeros.
    #[pyo3(signature = (start=0, stop=None))]
    fn map(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = amount)] start: usize,
        stop: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (region, range) = (self.region.get()?, self.range(start, stop)?);
        detached(py, || region.map(range))
    }

    /// Gives whole pages back, or none if one is leased.
    #[pyo3(signature = (start=0, stop=None))]
    fn unmap(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = amount)] start: usize,
        stop: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let (region, range) = (self.region.get()?, self.range(start, stop)?);
        detached(py, || region.unmap(range))
    }

    /// Mapped bytes, which stay so until the result and every tensor of it have gone.
    #[pyo3(signature = (start=0, stop=None))]
    fn lease(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = amount)] start: usize,
        stop: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Span> {
        let (region, range) = (self.region.get()?, self.range(start, stop)?);
        let lease = detached(py, || region.lease(range.clone()))?;
        let owner = Arc::new(Local::new(self.region.process(), Owned::new(lease)));
        Ok(Span { address: self.all.address + start, size: range.len(), owner, ..self.all })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python gives the view, and `this` holds the span.
        unsafe { this.get().all.lend(&this, view, flags) }
    }

    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.all.__dlpack__(py, options)
    }

    fn __dlpack_device__(&self) -> (i32, u32) {
        self.all.__dlpack_device__()
    }
}

impl Region {
    fn range(&self, start: usize, stop: Option<&Bound<'_, PyAny>>) -> PyResult<Range<usize>> {
        Ok(start..stop.map_or(Ok(self.all.size), amount)?)
    }
}
