//! `kvrack.Pages`: an engine's tensors, for a cache to copy blocks from and to.

use std::ops::Range;

use kvrack::Connector;
use pyo3::{
    prelude::*,
    types::{PyList, PyTuple},
};

use crate::{
    error::{InputError, OrRaise},
    integers::{natural, whole},
    items::list,
    paged::Paged,
    tensor::{Tensor, dtype},
};

/// An engine's paged KV: one tensor or array, or a list of them with one shape, in host memory or
/// on one CUDA device.
///
/// Block ids index the axis `block_axis`, and a block holds `block_tokens` tokens. On a device,
/// runs of fewer than `kernel_threshold` bytes are copied by a kernel.
#[pyclass(frozen, module = "kvrack")]
pub(crate) struct Pages {
    /// Described anew for each transfer, because torch can move or free a tensor's storage.
    arrays: Vec<Py<PyAny>>,
    block_tokens: usize,
    block_axis: usize,
    kernel_threshold: Option<usize>,
}

#[pymethods]
impl Pages {
    #[new]
    #[pyo3(signature = (tensors, *, block_tokens, block_axis=0, kernel_threshold=None))]
    fn new(
        tensors: Bound<'_, PyAny>,
        #[pyo3(from_py_with = whole)] block_tokens: i64,
        #[pyo3(from_py_with = whole)] block_axis: i64,
        kernel_threshold: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let py = tensors.py();
        let listed = tensors.is_instance_of::<PyList>() || tensors.is_instance_of::<PyTuple>();
        let pages = Self {
            arrays: if listed { list(&tensors)? } else { vec![tensors.unbind()] },
            block_tokens: natural(block_tokens, "block_tokens")?,
            block_axis: natural(block_axis, "block_axis")?,
            kernel_threshold: kernel_threshold
                .map(|it| natural(whole(&it)?, "kernel_threshold"))
                .transpose()?,
        };
        if block_tokens == 0 {
            return Err(InputError::new_err("block_tokens is 0; give the tokens in a block"));
        }
        pages.describe(py, 1).map(|_| pages)
    }
}

impl Pages {
    pub(crate) fn chunked(py: Python<'_>, pages: Py<Self>, tokens: usize) -> PyResult<Chunked> {
        let each = pages.get().block_tokens;
        if !tokens.is_multiple_of(each) {
            return Err(InputError::new_err(format!(
                "chunk_tokens is {tokens}; give a multiple of block_tokens, which is {each}"
            )));
        }
        let chunk_blocks = tokens / each;
        let (paged, name) = pages.get().describe(py, chunk_blocks)?;
        Ok(Chunked { pages, name, chunk_blocks, chunk_bytes: paged.layout.chunk_bytes() })
    }

    /// Also gives the name for the namespace.
    fn describe(&self, py: Python<'_>, chunk_blocks: usize) -> PyResult<(Paged, String)> {
        let (mut tensors, mut first_dtype) = (Vec::new(), String::new());
        for (index, array) in self.arrays.iter().map(|array| array.bind(py)).enumerate() {
            tensors.push(Tensor::of(array, format_args!("tensor {index}"))?);
            let dtype = dtype(array).map_err(|_| {
                InputError::new_err(format!("tensor {index} has no dtype; give a tensor or array"))
            })?;
            if index == 0 {
                first_dtype = dtype;
            } else if dtype != first_dtype {
                return Err(InputError::new_err(format!(
                    "tensor {index} is {dtype}, and tensor 0 is {first_dtype}; give each kind a \
                     cache of its own"
                )));
            }
        }
        let paged = Paged::new(tensors, self.block_axis, chunk_blocks).or_raise()?;
        let name = format!("{first_dtype}: {}", paged.name);
        Ok((paged, name))
    }
}

/// Pages as one cache cuts them into chunks.
pub(crate) struct Chunked {
    pages: Py<Pages>,
    pub(crate) name: String,
    chunk_blocks: usize,
    pub(crate) chunk_bytes: usize,
}

impl Chunked {
    pub(crate) fn required(pages: Option<&Self>) -> PyResult<&Self> {
        pages.ok_or_else(|| {
            InputError::new_err("this cache has no pages; give pages=kvrack.Pages(...) to make it")
        })
    }

    /// `connector`, with these pages' settings.
    pub(crate) fn tuned(&self, connector: Connector) -> Connector {
        self.pages
            .get()
            .kernel_threshold
            .into_iter()
            .fold(connector, Connector::with_kernel_threshold)
    }

    /// Where the pages are now.
    pub(crate) fn locate(&self, py: Python<'_>) -> PyResult<Paged> {
        let (paged, name) = self.pages.get().describe(py, self.chunk_blocks)?;
        if name != self.name {
            return Err(InputError::new_err(format!(
                "the tensors have changed from {} to {name}; make a new cache for them",
                self.name
            )));
        }
        Ok(paged)
    }

    /// The blocks of `chunks`, from a prompt's whole block table.
    pub(crate) fn blocks<'a>(
        &self,
        table: &'a [u32],
        chunks: &Range<usize>,
    ) -> kvrack::Result<&'a [u32]> {
        let end = chunks.end * self.chunk_blocks;
        table.get(chunks.start * self.chunk_blocks..end).ok_or_else(|| {
            kvrack::Error::input(format!(
                "{} block ids were given, and {} chunks take {end}; give the prompt's blocks from \
                 its first",
                table.len(),
                chunks.end
            ))
        })
    }
}
