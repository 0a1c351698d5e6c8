//! The pool buffers that both a backend and its baseline write from and read into.

use std::cell::Cell;

use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Result};
use kvrack_memory::{Pool, PoolOptions};

use super::{MIB, ensure};

pub(super) struct Chunks {
    pub(super) sources: Vec<Buffer>,
    /// A round takes them, and gives them back to [`check`](Self::check).
    pub(super) targets: Cell<Vec<BufferMut>>,
}

impl Chunks {
    pub(super) fn new(data: &[u8], chunk_bytes: usize) -> Result<Self> {
        let capacity = 2 * data.len() as u64;
        let options = PoolOptions { capacity, preallocate: true, ..PoolOptions::default() };
        let pool = Pool::new(&options, tokio::runtime::Handle::current())?;
        let (mut sources, mut targets) = (Vec::new(), Vec::new());
        let reserve = || {
            let buffer = pool.reserve(chunk_bytes).ok();
            buffer.ok_or_else(|| Error::new(ErrorKind::Full, "the pool is full"))
        };
        for chunk in data.chunks(chunk_bytes) {
            let mut source = reserve()?;
            source.bytes_mut()?.copy_from_slice(chunk);
            sources.push(source.seal());
            targets.push(reserve()?);
        }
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
