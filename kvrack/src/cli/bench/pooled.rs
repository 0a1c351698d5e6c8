//! Memory for a baseline. It is a pool's, so that it has huge pages whenever kvrack has.

use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Result};
use kvrack_memory::{Pool, PoolOptions};

/// `data` as chunks, and `spare` more buffers of their length.
pub(super) fn pooled(
    data: &[u8],
    chunk_bytes: usize,
    spare: usize,
) -> Result<(Vec<Buffer>, Vec<BufferMut>)> {
    let capacity = (data.len() + spare * chunk_bytes) as u64;
    let options = PoolOptions { capacity, preallocate: true, ..PoolOptions::default() };
    let pool = Pool::new(&options, tokio::runtime::Handle::current())?;
    let reserve =
        || pool.reserve(chunk_bytes).map_err(|_| Error::new(ErrorKind::Full, "the pool is full"));
    let copy = |chunk| {
        let mut buffer = reserve()?;
        buffer.bytes_mut()?.copy_from_slice(chunk);
        Ok(buffer.seal())
    };
    let chunks = data.chunks(chunk_bytes).map(copy).collect::<Result<_>>()?;
    Ok((chunks, (0..spare).map(|_| reserve()).collect::<Result<_>>()?))
}
