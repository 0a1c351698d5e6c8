//! Has PyO3 look up at import what it would otherwise look up on first use.
//!
//! It lets go of the GIL in the middle of such a first use. If another thread forks just then, the
//! child waits for ever for it to end. For the same reason this crate never uses `intern!`.

use pyo3::{
    panic::PanicException,
    prelude::*,
    types::{PyList, PyMapping, PySequence},
};

use crate::error::{ClosedError, ConfigError, Error, InputError};

pub(crate) fn for_forks(py: Python<'_>) -> PyResult<()> {
    py.get_type::<ClosedError>();
    py.get_type::<ConfigError>();
    py.get_type::<Error>();
    py.get_type::<InputError>();
    py.get_type::<PanicException>();
    py.get_type::<PyMapping>();
    py.get_type::<PySequence>();
    // `operator.length_hint`.
    let _ = PyList::empty(py).try_iter()?.size_hint();
    Ok(())
}
