//! The buffers that chunks are put from and read into.
#![allow(unsafe_code)]

use std::{ptr::NonNull, slice};

use kvrack::{Chain, Connector, Error, Layout, Lease, PagedMemory, Result, Wait};
use pyo3::prelude::*;

use crate::{
    error::{InputError, OrRaise, type_name},
    items::at_most,
    paged::memory_of,
    tensor::{Tensor, check_one_place},
};

/// How many buffers a list may have where fewer are needed.
const MAX_SPARE: usize = 1 << 20;

/// One for each chunk. Only taking and dropping them needs the GIL.
pub(crate) struct Buffers {
    name: &'static str,
    tensors: Vec<Tensor>,
}

impl Buffers {
    /// The items of a list, or the rows of an array. `name` is the argument's, for errors.
    ///
    /// What has no length may be endless, so it may give no more buffers than there are `chunks`.
    pub(crate) fn of(
        object: &Bound<'_, PyAny>,
        name: &'static str,
        chunks: usize,
    ) -> PyResult<Self> {
        let items = object.try_iter().map_err(|_| {
            let given = type_name(object);
            InputError::new_err(format!("{name} is of type {given}; give a buffer for each chunk"))
        })?;
        let limit = chunks.max(object.len().unwrap_or(0).min(MAX_SPARE));
        let tensors = at_most(items, limit, name)
            .enumerate()
            .map(|(index, item)| Tensor::of(&item?, format_args!("{name}[{index}]")));
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
        check_one_place(&tensors, "buffer").or_raise()?;
        Ok(Self { name, tensors })
    }

    /// The CUDA device that has them, if one does.
    pub(crate) fn device(&self) -> Option<u32> {
        self.tensors.first()?.device()
    }

    /// The length of the first.
    pub(crate) fn chunk_bytes(&self) -> Option<usize> {
        self.tensors.first()?.contiguous().map(NonNull::len)
    }

    pub(crate) fn sources(&self) -> Result<Vec<&[u8]>> {
        let tensors = self.tensors.iter().enumerate();
        tensors.map(|(index, tensor)| tensor.bytes().ok_or_else(|| self.strided(index))).collect()
    }

    pub(crate) fn destinations(&mut self) -> Result<Vec<&mut [u8]>> {
        if self.device().is_some() {
            return Err(Error::input(format!("{} are not in host memory", self.name)));
        }
        let spans = self.writable()?;
        // SAFETY: they are writable and apart, and `self` keeps them allocated. As with any call
        // that lets go of the GIL, the caller does not touch what it has lent.
        Ok(spans.into_iter().map(|mut span| unsafe { span.as_mut() }).collect())
    }

    /// As `Manager::put`, from a device.
    pub(crate) async fn put_from(
        &self,
        connector: &Connector,
        chain: &Chain,
        wait: Wait,
    ) -> Result<usize> {
        let (name, given, needed) = (self.name, self.tensors.len(), chain.len());
        if given != needed {
            return Err(Error::input(format!("{given} buffers were given for {needed} chunks")));
        }
        let chunks = self.paged()?;
        let len = |index: usize| chunks[index].layout().chunk_bytes();
        if let Some(odd) = (0..given).find(|&index| len(index) != len(0)) {
            let (has, first) = (len(odd), len(0));
            return Err(Error::input(format!(
                "{name}[{odd}] has {has} bytes, and the first has {first}"
            )));
        }
        for (index, chunk) in chunks.iter().enumerate() {
            if connector.store(chain, index..index + 1, chunk, &[0], wait).await? == 0 {
                return Ok(index);
            }
        }
        Ok(given)
    }

    /// As `Lease::read_into`, to a device.
    pub(crate) async fn read_to(&self, connector: &Connector, lease: &Lease) -> Result<usize> {
        self.writable()?;
        for (index, mut chunk) in self.paged()?.into_iter().enumerate() {
            if connector.load(lease, index..index + 1, &mut chunk, &[0]).await? == 0 {
                return Ok(index);
            }
        }
        Ok(self.tensors.len())
    }

    /// Each as paged memory of one block.
    fn paged(&self) -> Result<Vec<PagedMemory<'_>>> {
        let memory = |(index, tensor): (usize, &Tensor)| {
            let len = tensor.contiguous().ok_or_else(|| self.strided(index))?.len();
            let layout = Layout::pages(1, 1, len, 1)?;
            // SAFETY: `self` keeps it allocated, the call runs on its caller's thread, and the
            // caller does not touch what it has lent.
            unsafe { memory_of(slice::from_ref(tensor), &layout, &[tensor.address]) }
        };
        self.tensors.iter().enumerate().map(memory).collect()
    }

    /// Refuses any that is read-only or strided, or overlaps another.
    fn writable(&self) -> Result<Vec<NonNull<[u8]>>> {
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
        Ok(spans)
    }

    fn strided(&self, index: usize) -> Error {
        Error::input(format!("{}[{index}] is strided; give a C-contiguous buffer", self.name))
    }
}
