//! `kvrack.elastic.Region`: fixed addresses, mapped page by page.

use std::{ops::Range, sync::Arc};

use kvrack::elastic;
use pyo3::prelude::*;

use super::{budget::Budget, owned::Owned, span::Span};
use crate::{error::detached, integers::amount, process::Local};

/// Addresses for `size` bytes, rounded up to whole pages of the budget. None is mapped at first.
///
/// A tensor of the region itself keeps only the addresses: writing to a page that is not mapped
/// ends the process. A tensor of a `lease` keeps its pages too.
#[pyclass(frozen, extends = Span, module = "kvrack.elastic")]
pub(super) struct Region(Arc<Local<Owned<elastic::Region>>>);

#[pymethods]
impl Region {
    #[new]
    fn new(
        py: Python<'_>,
        budget: &Budget,
        #[pyo3(from_py_with = amount)] size: usize,
    ) -> PyResult<PyClassInitializer<Self>> {
        let pages = budget.pages.get()?;
        let region = detached(py, || elastic::Region::new(budget.mapper.clone(), pages, size))?;
        let (address, size, location) = (region.address(), region.size(), region.location());
        let region = Arc::new(Local::new(budget.pages.process(), Owned::new(region)));
        let span = Span { address, size, location, owner: region.clone() };
        Ok(PyClassInitializer::from(span).add_subclass(Self(region)))
    }

    /// How many of its pages are mapped.
    #[getter]
    fn mapped_pages(&self, py: Python<'_>) -> PyResult<usize> {
        let region = self.0.get()?;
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
        let (region, range) = (self.0.get()?, self.range(start, stop)?);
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
        let (region, range) = (self.0.get()?, self.range(start, stop)?);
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
        let (region, range) = (self.0.get()?, self.range(start, stop)?);
        let lease = detached(py, || region.lease(range.clone()))?;
        let owner = Arc::new(Local::new(self.0.process(), Owned::new(lease)));
        let (address, location) = (region.address() + start, region.location());
        Ok(Span { address, size: range.len(), location, owner })
    }
}

impl Region {
    fn range(&self, start: usize, stop: Option<&Bound<'_, PyAny>>) -> PyResult<Range<usize>> {
        Ok(start..stop.map_or(Ok(self.0.get()?.size()), amount)?)
    }
}
