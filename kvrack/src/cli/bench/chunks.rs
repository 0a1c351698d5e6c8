//! The pool buffers that both a backend and its baseline write from and read into.

use std::cell::Cell;

use kvrack_backend::{Buffer, BufferMut, Result};

use super::{args::MIB, harness::ensure, setup::pooled};

pub(super) struct Chunks {
    pub(super) sources: Vec<Buffer>,
    /// A round takes them, and gives them back to [`check`](Self::check).
    pub(super) targets: Cell<Vec<BufferMut>>,
}

impl Chunks {
    pub(super) fn new(data: &[u8], chunk_bytes: usize) -> Result<Self> {
        let (sources, targets) = pooled(data, chunk_bytes, data.len() / chunk_bytes)?;
        Ok(Self { sources, targets: Cell::new(targets) })
    }

    /// Takes the buffers back, and spoils them so that the next read has to fill them again.
    pub(super) fn check(&self, mut targets: Vec<BufferMut>) -> Result<()> {
        ensure(targets.len() == self.sources.len(), "every chunk to load")?;
        for (target, source) in targets.iter_mut().zip(&self.sources) {
            ensure(target.bytes()? == source.bytes()?, "the stored bytes")?;
            target.bytes_mut()?.chunks_mut(MIB).for_each(|part| part[0] ^= 1);
        }
        self.targets.set(targets);
        Ok(())
    }
}
