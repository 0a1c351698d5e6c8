//! The buffers that chunks are put from and read into.
#![allow(unsafe_code)]

use kvrack::{Error, Result};
use pyo3::prelude::*;

use crate::{
    error::{InputError, type_name},
    tensor::Tensor,
};

/// One for each chunk. Only taking and dropping them needs the GIL.
pub(crate) struct Buffers {
    name: &'static str,
    tensors: Vec<Tensor>,
}

impl Buffers {
    /// The items of a list, or the rows of an array. `name` is the argument's, for errors.
    pub(crate) fn of(object: &Bound<'_, PyAny>, name: &'static str) -> PyResult<Self> {
        let items = object.try_iter().map_err(|_| {
            let given = type_name(object);
            InputError::new_err(format!("{name} is of type {given}; give a buffer for each chunk"))
        })?;
        let tensors = items
            .enumerate()
            .map(|(index, item)| Tensor::of(&item?, format_args!("{name}[{index}]")));
        Ok(Self { name, tensors: tensors.collect::<PyResult<_>>()? })
    }

    pub(crate) fn sources(&self) -> Result<Vec<&[u8]>> {
        let tensors = self.tensors.iter().enumerate();
        tensors.map(|(index, tensor)| tensor.bytes().ok_or_else(|| self.strided(index))).collect()
    }

    /// Refuses any that is read-only or strided, or overlaps another.
    pub(crate) fn destinations(&mut self) -> Result<Vec<&mut [u8]>> {
        let name = self.name;
        let span = |(index, tensor): (usize, &Tensor)| match tensor.writable {
            true => tensor.contiguous().ok_or_else(|| self.strided(index)),
            false => Err(Error::input(format!(
                "{name}[{index}] is read-only; give a bytearray or a writable array"
            ))),
        };
        let spans = self.tensors.iter().enumerate().map(span).collect::<Result<Vec<_>>>()?;

        let mut order: Vec<_> = (0..spans.len()).filter(|&it| !spans[it].is_empty()).collect();
        let start = |index: usize| spans[index].addr().get();
        order.sort_by_key(|&index| start(index));
        let overlaps = |&&[low, high]: &&[usize; 2]| start(high) - start(low) < spans[low].len();
        if let Some([low, high]) = order.array_windows().find(overlaps) {
            return Err(Error::input(format!(
                "{name}[{low}] and {name}[{high}] overlap; give each chunk a buffer of its own"
            )));
        }
        // SAFETY: they are writable and apart, and `self` keeps them allocated. As with any call
        // that lets go of the GIL, the caller does not touch what it has lent.
        Ok(spans.into_iter().map(|mut span| unsafe { span.as_mut() }).collect())
    }

    fn strided(&self, index: usize) -> Error {
        Error::input(format!("{}[{index}] is strided; give a C-contiguous buffer", self.name))
    }
}
