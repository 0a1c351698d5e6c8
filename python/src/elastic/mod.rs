//! `kvrack.elastic`: budgets, regions and models whose pages come and go.

mod budget;
mod dlpack;
mod model;
mod owned;
mod region;
mod span;

use pyo3::prelude::*;

use crate::{
    error::OrRaise,
    integers::{natural, whole},
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(model::wake, module)?)?;
    module.add_class::<budget::Budget>()?;
    module.add_class::<model::Block>()?;
    module.add_class::<model::Lease>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<span::Span>()
}

/// Runs a call that may map, unmap or wait for one that does, without the GIL.
fn detached<T: Send>(
    py: Python<'_>,
    call: impl FnOnce() -> kvrack::Result<T> + Send,
) -> PyResult<T> {
    py.detach(call).or_raise()
}

/// A size, an offset or a number of things.
fn amount(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    natural(whole(number)?, "a size, offset or count")
}
