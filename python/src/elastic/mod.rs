//! `kvrack.elastic`: budgets, regions and models whose pages come and go.

mod budget;
mod dlpack;
mod model;
mod owned;
mod region;
mod span;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(model::wake, module)?)?;
    module.add_class::<budget::Budget>()?;
    module.add_class::<model::Block>()?;
    module.add_class::<model::Lease>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<span::Span>()
}
