//! The two pattern matchers.

use kvrack::primitives;
use pyo3::prelude::*;

use crate::{error::OrRaise, integers::Integers};

/// Finds every place where a pattern starts.
#[pyclass(frozen, module = "kvrack.native_storage_ops")]
pub(super) struct ParallelPatternMatcher(primitives::ParallelPatternMatcher);

#[pymethods]
impl ParallelPatternMatcher {
    #[new]
    fn new(pattern: &Bound<'_, PyAny>) -> PyResult<Self> {
        with_tokens(pattern, "pattern", primitives::ParallelPatternMatcher::new)?
            .map(Self)
            .or_raise()
    }

    /// The starts in `data`, ascending, overlaps included.
    #[pyo3(name = "match")]
    fn matches(&self, data: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
        with_tokens(data, "data", |data| self.0.matches(data).collect())
    }
}

/// Finds the spans between two markers of 1 to 5 tokens each.
#[pyclass(frozen, module = "kvrack.native_storage_ops")]
pub(super) struct RangePatternMatcher(primitives::RangePatternMatcher);

#[pymethods]
impl RangePatternMatcher {
    #[new]
    fn new(start_pattern: &Bound<'_, PyAny>, end_pattern: &Bound<'_, PyAny>) -> PyResult<Self> {
        let start = with_tokens(start_pattern, "start_pattern", <[i32]>::to_vec)?;
        let end = with_tokens(end_pattern, "end_pattern", <[i32]>::to_vec)?;
        primitives::RangePatternMatcher::new(&start, &end).map(Self).or_raise()
    }

    /// `(start, end)` of each span in `data`, with its markers. The end is exclusive.
    #[pyo3(name = "match")]
    fn matches(&self, data: &Bound<'_, PyAny>) -> PyResult<Vec<(usize, usize)>> {
        with_tokens(data, "data", |data| {
            self.0.matches(data).map(|span| (span.start, span.end)).collect()
        })
    }
}

/// Runs `work` without the GIL.
fn with_tokens<T: Send>(
    object: &Bound<'_, PyAny>,
    name: &'static str,
    work: impl FnOnce(&[i32]) -> T + Send,
) -> PyResult<T> {
    let tokens = Integers::signed(object, name)?;
    object.py().detach(|| Ok(work(bytemuck::cast_slice(&tokens.read()?)))).or_raise()
}
