//! Chunks of one length in an engine's host memory, each as some runs of bytes.
#![allow(unsafe_code)]

use std::{ptr, slice};

use kvrack::{Error, Result};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    buffers::Buffers,
    error::{InputError, OrRaise},
};

/// Python gives a list with a buffer for each chunk, or the tuple `(addresses, lengths)`: the
/// address of every run, chunk after chunk, and the length of each run of one chunk. Whoever gives
/// addresses vouches for them.
pub(super) struct Runs {
    addresses: Vec<usize>,
    lengths: Vec<usize>,
    /// Keeps them allocated.
    _buffers: Option<Buffers>,
}

impl Runs {
    pub(super) fn to_read(chunks: &Bound<'_, PyAny>, count: usize) -> PyResult<Self> {
        Self::of(chunks, count, |buffers| {
            let spans = buffers.sources()?.into_iter();
            Ok(spans.map(|span| (span.as_ptr().expose_provenance(), span.len())).collect())
        })
    }

    pub(super) fn to_write(chunks: &Bound<'_, PyAny>, count: usize) -> PyResult<Self> {
        Self::of(chunks, count, |buffers| {
            let spans = buffers.destinations()?.into_iter();
            Ok(spans.map(|span| (span.as_mut_ptr().expose_provenance(), span.len())).collect())
        })
    }

    fn of(
        chunks: &Bound<'_, PyAny>,
        count: usize,
        spans: impl FnOnce(&mut Buffers) -> Result<Vec<(usize, usize)>>,
    ) -> PyResult<Self> {
        let runs = if chunks.is_instance_of::<PyTuple>() {
            let (addresses, lengths) = chunks.extract()?;
            Self { addresses, lengths, _buffers: None }
        } else {
            let mut buffers = Buffers::of(chunks, "chunks", count)?;
            let (addresses, mut lengths): (_, Vec<_>) =
                spans(&mut buffers).or_raise()?.into_iter().unzip();
            lengths.dedup();
            if let [first, other, ..] = lengths[..] {
                let message = format!("the chunks have {first} and {other} bytes; give one length");
                return Err(InputError::new_err(message));
            }
            Self { addresses, lengths, _buffers: Some(buffers) }
        };
        let given = runs.addresses.len().checked_div(runs.lengths.len()).unwrap_or(0);
        if given != count {
            return Err(InputError::new_err(format!("{given} chunks were given for {count} keys")));
        }
        Ok(runs)
    }

    /// The bytes of a chunk.
    pub(super) fn len(&self) -> usize {
        self.lengths.iter().sum()
    }

    pub(super) fn gather(&self, index: usize, chunk: &mut [u8]) {
        for (run, at, len) in self.of_chunk(index) {
            // SAFETY: the engine has lent this run until the call returns.
            chunk[at..][..len].copy_from_slice(unsafe { slice::from_raw_parts(run, len) });
        }
    }

    /// Writes nothing if the chunk has another length.
    pub(super) fn scatter(&self, index: usize, chunk: &[u8]) -> Result<()> {
        if chunk.len() != self.len() {
            return Err(Error::input(format!(
                "a chunk was stored with {} bytes, and is wanted with {}; give engines whose KV \
                 differs a revision each",
                chunk.len(),
                self.len()
            )));
        }
        for (run, at, len) in self.of_chunk(index) {
            // SAFETY: as in `gather`, and runs that are loaded into are writable.
            unsafe { slice::from_raw_parts_mut(run, len) }.copy_from_slice(&chunk[at..][..len]);
        }
        Ok(())
    }

    /// Each run, with its place in the chunk and its length.
    fn of_chunk(&self, index: usize) -> impl Iterator<Item = (*mut u8, usize, usize)> {
        let addresses = &self.addresses[index * self.lengths.len()..];
        addresses.iter().zip(&self.lengths).scan(0, |end, (&address, &len)| {
            *end += len;
            Some((ptr::with_exposed_provenance_mut(address), *end - len, len))
        })
    }
}
