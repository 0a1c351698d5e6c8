//! What `kvrack.native_storage_ops` exports.

mod bitmap;
mod matcher;
mod timing;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(bitmap::fold, module)?)?;
    module.add_function(wrap_pyfunction!(bitmap::unfold, module)?)?;
    module.add_class::<bitmap::Bitmap>()?;
    module.add_class::<matcher::ParallelPatternMatcher>()?;
    module.add_class::<matcher::RangePatternMatcher>()?;
    module.add_class::<timing::PeriodicEventNotifier>()?;
    module.add_class::<timing::TtlLock>()
}
