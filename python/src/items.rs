//! The items of an iterable, which may be endless or claim any length.

use pyo3::{prelude::*, types::PyIterator};

use crate::error::InputError;

/// The limit of a prompt, and of every other list.
pub(crate) const MAX_LEN: usize = 16 << 20;

/// The items, with an error in place of any after the first `limit`. `name` is the argument's.
pub(crate) fn at_most<'py>(
    items: Bound<'py, PyIterator>,
    limit: usize,
    name: &str,
) -> impl Iterator<Item = PyResult<Bound<'py, PyAny>>> {
    items
        .enumerate()
        .map(move |(index, item)| if index < limit { item } else { Err(too_long(name, limit)) })
}

/// A list argument. PyO3's own conversion aborts the process if the items do not fit in memory.
pub(crate) fn list<'py, T: FromPyObjectOwned<'py>>(object: &Bound<'py, PyAny>) -> PyResult<Vec<T>> {
    let name = "an argument";
    if object.len().is_ok_and(|len| len > MAX_LEN) {
        return Err(too_long(name, MAX_LEN));
    }
    at_most(object.try_iter()?, MAX_LEN, name)
        .map(|item| item?.extract().map_err(Into::into))
        .collect()
}

fn too_long(name: &str, limit: usize) -> PyErr {
    InputError::new_err(format!(
        "{name} is over the limit of {limit} items; give no more than that"
    ))
}
