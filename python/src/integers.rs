//! Tokens and block ids, from a list or from any buffer of integers.

use std::{borrow::Cow, ops::RangeInclusive};

use kvrack::Error;
use pyo3::{
    ffi,
    prelude::*,
    types::{PyList, PySequence, PyString},
};

use crate::{
    error::{InputError, OrRaise, type_name},
    items::{MAX_LEN, at_most},
    tensor::{Element, Tensor},
};

/// Numbers that should each fit 32 bits.
pub(crate) struct Integers {
    name: &'static str,
    range: Bounds,
    source: Source,
}

type Bounds = RangeInclusive<i64>;

enum Source {
    List(Vec<u32>),
    Buffer(Tensor),
}

impl Integers {
    /// `name` is the argument's, for errors.
    pub(crate) fn of(object: &Bound<'_, PyAny>, name: &'static str) -> PyResult<Self> {
        Self::within(object, name, 0..=u32::MAX.into())
    }

    /// Numbers of 32 bits with a sign, which [`read`](Self::read) gives as their bits.
    pub(crate) fn signed(object: &Bound<'_, PyAny>, name: &'static str) -> PyResult<Self> {
        Self::within(object, name, i32::MIN.into()..=i32::MAX.into())
    }

    fn within(object: &Bound<'_, PyAny>, name: &'static str, range: Bounds) -> PyResult<Self> {
        let tensor = match object.is_instance_of::<PyList>() {
            true => None,
            false => Tensor::find(object, name)?,
        };
        let source = match tensor {
            Some(Tensor { cuda: Some(_), .. }) => {
                return Err(InputError::new_err(format!(
                    "{name} is on a GPU; give a list, or an array in host memory"
                )));
            }
            Some(tensor) => Source::Buffer(tensor),
            None if object.cast::<PySequence>().is_ok() && !object.is_instance_of::<PyString>() => {
                Source::List(from_list(object, name, &range)?)
            }
            None => {
                let given = type_name(object);
                return Err(InputError::new_err(format!(
                    "{name} is of type {given}; give a list or an array"
                )));
            }
        };
        Ok(Self { name, range, source })
    }

    /// It needs no GIL. A contiguous buffer of `u32` or `i32` is not copied.
    pub(crate) fn read(&self) -> kvrack::Result<Cow<'_, [u32]>> {
        match &self.source {
            Source::List(numbers) => Ok(numbers.into()),
            Source::Buffer(tensor) => from_buffer(tensor, self.name, &self.range),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match &self.source {
            Source::List(numbers) => numbers.len(),
            Source::Buffer(tensor) => tensor.len().min(MAX_LEN),
        }
    }

    /// For numbers that become addresses, which another thread must not change after their check.
    pub(crate) fn copy(&self) -> kvrack::Result<Vec<u32>> {
        self.read().map(Cow::into_owned)
    }
}

/// An integer argument, of which a huge one is a mistake like any other.
pub(crate) fn whole(number: &Bound<'_, PyAny>) -> PyResult<i64> {
    number.extract().map_err(|error: PyErr| match number.hasattr("__index__") {
        Ok(true) => InputError::new_err(format!("{number} is too large for any argument")),
        _ => error,
    })
}

/// An argument that counts something.
pub(crate) fn natural(number: i64, name: &str) -> PyResult<usize> {
    let negative = |_| InputError::new_err(format!("{name} is {number}; it cannot be negative"));
    usize::try_from(number).map_err(negative)
}

fn from_list(list: &Bound<'_, PyAny>, name: &str, range: &Bounds) -> PyResult<Vec<u32>> {
    let len = list.len().unwrap_or(usize::MAX);
    check_len(len, name).or_raise()?;
    let mut numbers = Vec::with_capacity(len);
    if let Ok(list) = list.cast::<PyList>() {
        read_plain_ints(list, range, &mut numbers);
    }
    let plain = numbers.len();
    let mut push = |item: Bound<'_, PyAny>| {
        let index = numbers.len();
        match item.extract::<i64>() {
            Ok(number) if range.contains(&number) => numbers.push(number as u32),
            _ if item.hasattr("__index__")? => {
                return Err(out_of_range(name, index, item, range)).or_raise();
            }
            _ => {
                let message =
                    format!("{name}[{index}] is of type {}; give an int", type_name(&item));
                return Err(InputError::new_err(message));
            }
        }
        Ok(())
    };
    match list.cast::<PyList>() {
        Ok(list) => list.iter().skip(plain).try_for_each(push)?,
        Err(_) => at_most(list.try_iter()?, len, name).try_for_each(|item| push(item?))?,
    }
    Ok(numbers)
}

/// Reads a list up to its first item that is no plain `int` within `range`. It counts no references,
/// which would write to each item and take most of the time.
#[allow(unsafe_code)]
fn read_plain_ints(list: &Bound<'_, PyList>, range: &Bounds, numbers: &mut Vec<u32>) {
    for index in 0..list.len() as ffi::Py_ssize_t {
        let mut overflow = 0;
        // SAFETY: this thread has the GIL, which the stable ABI always has. No call here runs Python
        // code or raises, so the list keeps its length and its items.
        let number = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index);
            if ffi::PyLong_CheckExact(item) == 0 {
                return;
            }
            ffi::PyLong_AsLongAndOverflow(item, &raw mut overflow)
        };
        if overflow != 0 || !range.contains(&number) {
            return;
        }
        numbers.push(number as u32);
    }
}

fn from_buffer<'a>(
    tensor: &'a Tensor,
    name: &str,
    range: &Bounds,
) -> kvrack::Result<Cow<'a, [u32]>> {
    let (Element::Integer { signed, big_endian }, ..=8) = (tensor.element, tensor.item_bytes)
    else {
        return Err(Error::input(format!("{name} must be integers; convert the array to uint32")));
    };
    let elements = tensor.elements().ok_or_else(|| {
        let axes = tensor.axes.len();
        Error::input(format!("{name} has {axes} dimensions; give an array with one"))
    })?;
    check_len(tensor.len(), name)?;

    // These two are what engines have. The search for a number out of range is left to the slow way.
    let native = tensor.bytes().filter(|_| !big_endian);
    match (tensor.item_bytes, native) {
        (4, Some(bytes)) => {
            if let Ok(numbers) = bytemuck::try_cast_slice::<_, u32>(bytes)
                && (signed == (*range.start() < 0)
                    || numbers.iter().fold(0, |all, each| all | each) >> 31 == 0)
            {
                return Ok(numbers.into());
            }
        }
        (8, Some(bytes)) => {
            let wide = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            if wide.clone().fold(0, |all, each| all | each) <= *range.end() as u64 {
                return Ok(wide.map(|number| number as u32).collect());
            }
        }
        _ => {}
    }
    let narrow = |(index, bytes)| {
        let number = widen(bytes, signed, big_endian);
        let fitting = i64::try_from(number).ok().filter(|number| range.contains(number));
        fitting.map(|number| number as u32).ok_or_else(|| out_of_range(name, index, number, range))
    };
    elements.enumerate().map(narrow).collect()
}

fn widen(bytes: &[u8], signed: bool, big_endian: bool) -> i128 {
    let append = |number: i128, byte: &u8| number << 8 | i128::from(*byte);
    let number = match big_endian {
        true => bytes.iter().fold(0, append),
        false => bytes.iter().rfold(0, append),
    };
    let unused = 128 - 8 * bytes.len();
    if signed { number << unused >> unused } else { number }
}

fn check_len(len: usize, name: &str) -> kvrack::Result<()> {
    match len {
        ..=MAX_LEN => Ok(()),
        _ => Err(Error::input(format!("{name} is over the limit of {MAX_LEN} numbers"))),
    }
}

fn out_of_range(name: &str, index: usize, number: impl std::fmt::Display, range: &Bounds) -> Error {
    let (least, most) = (range.start(), range.end());
    Error::input(format!("{name}[{index}] is {number}, out of the range {least} to {most}"))
}

/// A size, an offset or a number of things.
pub(crate) fn amount(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    natural(whole(number)?, "a size, offset or count")
}
