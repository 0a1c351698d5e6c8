//! `kvrack.elastic.Budget`: a device, and how many of its pages may be mapped.

use std::sync::Arc;

use kvrack::elastic::{CudaMapper, HostMapper, Mapper, PageBudget};
use pyo3::prelude::*;

use crate::{
    error::{InputError, OrRaise, detached},
    integers::amount,
    process::{Local, Process},
};

/// The pages that regions and models share: of the host, or of the CUDA device with this ordinal.
#[pyclass(frozen, module = "kvrack.elastic")]
pub(super) struct Budget {
    pub(super) pages: Local<PageBudget>,
    pub(super) mapper: Arc<dyn Mapper>,
}

#[pymethods]
impl Budget {
    #[new]
    #[pyo3(signature = (pages, *, page_size=2097152, device=None))]
    fn new(
        py: Python<'_>,
        #[pyo3(from_py_with = amount)] pages: usize,
        #[pyo3(from_py_with = amount)] page_size: usize,
        device: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let pages = PageBudget::with_page_size(pages, page_size).or_raise()?;
        let mapper: Arc<dyn Mapper> = match device {
            None => Arc::new(HostMapper::new()),
            Some(device) => {
                let ordinal = device.extract().map_err(|_| {
                    InputError::new_err("device is no ordinal; give 0 for cuda:0, or None for RAM")
                })?;
                Arc::new(detached(py, || CudaMapper::new(ordinal))?)
            }
        };
        Ok(Self { pages: Local::new(Process::current(py)?, pages), mapper })
    }

    /// The bytes of a page.
    #[getter]
    fn page_size(&self) -> PyResult<usize> {
        Ok(self.pages.get()?.page_size())
    }

    /// The pages that are mapped.
    #[getter]
    fn used(&self) -> PyResult<usize> {
        Ok(self.pages.get()?.usage().used)
    }

    /// The pages that may be mapped. Lowering it unmaps none.
    #[getter]
    fn limit(&self) -> PyResult<usize> {
        Ok(self.pages.get()?.usage().limit)
    }

    #[setter]
    fn set_limit(&self, pages: &Bound<'_, PyAny>) -> PyResult<()> {
        self.pages.get()?.set_limit(amount(pages)?);
        Ok(())
    }
}
