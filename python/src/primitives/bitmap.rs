//! `Bitmap`, `fold` and `unfold`.

use kvrack::primitives;
use pyo3::{
    prelude::*,
    types::{PyList, PySet},
};

use crate::{
    error::{InputError, OrRaise},
    items::list,
};

/// A fixed number of bits. Those past its size are clear, and setting them does nothing.
#[pyclass(module = "kvrack.native_storage_ops")]
pub(super) struct Bitmap(primitives::Bitmap);

#[pymethods]
impl Bitmap {
    #[new]
    #[pyo3(signature = (size, prefix_bits = 0))]
    fn new(
        #[pyo3(from_py_with = count)] size: usize,
        #[pyo3(from_py_with = count)] prefix_bits: usize,
    ) -> PyResult<Self> {
        let mut bitmap = primitives::Bitmap::try_new(size).or_raise()?;
        bitmap.set_range(0..prefix_bits);
        Ok(Self(bitmap))
    }

    fn set(&mut self, #[pyo3(from_py_with = count)] index: usize) {
        self.0.set(index);
    }

    fn clear(&mut self, #[pyo3(from_py_with = count)] index: usize) {
        self.0.clear(index);
    }

    fn test(&self, #[pyo3(from_py_with = count)] index: usize) -> bool {
        self.0.test(index)
    }

    /// Sets each of these bits, or none if one is no index.
    fn batched_set(&mut self, indices: &Bound<'_, PyAny>) -> PyResult<()> {
        // A tuple's items can be read without taking a reference to each.
        let listed = as_list(indices)?.to_tuple();
        let mut indices = Vec::with_capacity(listed.len());
        for index in listed.iter_borrowed() {
            indices.push(count(&index)?);
        }
        self.0.extend(indices);
        Ok(())
    }

    /// Sets the bits from `start` up to, and without, `end`.
    fn set_range(
        &mut self,
        #[pyo3(from_py_with = count)] start: usize,
        #[pyo3(from_py_with = count)] end: usize,
    ) {
        self.0.set_range(start..end);
    }

    fn popcount(&self) -> usize {
        self.0.popcount()
    }

    /// How many bits from 0 on are clear.
    fn count_leading_zeros(&self) -> usize {
        self.0.count_leading_zeros()
    }

    /// How many bits from 0 on are set.
    fn count_leading_ones(&self) -> usize {
        self.0.count_leading_ones()
    }

    /// Its index, or -1.
    fn highest_set_bit(&self) -> i64 {
        self.0.highest_set_bit().map_or(-1, |index| index as i64)
    }

    fn get_indices_list(&self) -> Vec<i64> {
        let mut indices = Vec::with_capacity(self.0.popcount());
        self.0.indices().for_each(|index| indices.push(index as i64));
        indices
    }

    fn get_indices_set<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PySet>> {
        PySet::new(py, self.0.indices())
    }

    /// The items at the bits that are set. Bits past the items are passed over.
    fn gather<'py>(&self, items: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let items = as_list(items)?;
        let (len, mut gathered) =
            (items.len(), Vec::with_capacity(self.0.popcount().min(items.len())));
        for index in self.0.indices().take_while(|index| *index < len) {
            gathered.push(items.get_item(index)?);
        }
        Ok(gathered)
    }

    fn __and__(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    fn __or__(&self, other: &Self) -> Self {
        Self(&self.0 | &other.0)
    }

    fn __invert__(&self) -> Self {
        Self(!&self.0)
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// Which lengths every group can serve: bit `n` of the result for a prefix of `n` chunks.
///
/// `found` has a bit at `(group * num_chunks + chunk) * num_ranks + rank`. A window of 0 or less is
/// full attention, and recurrent state has a window of 1.
#[pyfunction]
pub(super) fn fold(
    found: &Bitmap,
    #[pyo3(from_py_with = count)] num_chunks: usize,
    #[pyo3(from_py_with = count)] num_ranks: usize,
    #[pyo3(from_py_with = list)] group_windows: Vec<i64>,
) -> PyResult<Bitmap> {
    primitives::fold(&found.0, num_chunks, num_ranks, &windows(group_windows))
        .map(Bitmap)
        .or_raise()
}

/// The bits, laid out as for `fold`, that a prefix of `hit_length` chunks needs.
#[pyfunction]
pub(super) fn unfold(
    #[pyo3(from_py_with = count)] hit_length: usize,
    #[pyo3(from_py_with = count)] num_chunks: usize,
    #[pyo3(from_py_with = count)] num_ranks: usize,
    #[pyo3(from_py_with = list)] group_windows: Vec<i64>,
) -> PyResult<Bitmap> {
    primitives::unfold(hit_length, num_chunks, num_ranks, &windows(group_windows))
        .map(Bitmap)
        .or_raise()
}

fn windows(windows: Vec<i64>) -> Vec<Option<usize>> {
    windows.into_iter().map(|window| usize::try_from(window).ok().filter(|it| *it > 0)).collect()
}

/// An index or a size. One too large for a word is past every size and every limit all the same.
#[inline]
fn count(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    match number.extract::<i64>() {
        Ok(number @ 0..) => Ok(number as usize),
        _ => odd_count(number),
    }
}

#[cold]
fn odd_count(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    let number = number.py().import("operator")?.call_method1("index", (number,))?;
    match number.gt(0)? {
        true => Ok(usize::MAX),
        false => Err(InputError::new_err(format!("{number} is negative; give an index or a size"))),
    }
}

fn as_list<'py>(items: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    match items.cast::<PyList>() {
        Ok(items) => Ok(items.clone()),
        Err(_) => PyList::new(items.py(), list::<Bound<'_, PyAny>>(items)?),
    }
}
