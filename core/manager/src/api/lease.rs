//! The result of a lookup, and loads from it.

use std::{fmt, ops::Range};

use kvrack_backend::{Buffer, BufferMut, Error, Result, async_trait};

use kvrack_chunk::Chain;

use crate::service::{Leased, Loading};

/// The longest cached prefix of a chain, kept from eviction until this drops or a minute has passed.
///
/// After that it can still be loaded, for as much as is left of it.
pub struct Lease {
    chain: Chain,
    chunks: usize,
    pub(crate) held: Box<dyn Leased>,
}

impl Lease {
    pub(crate) fn new(chain: &Chain, held: Box<dyn Leased>) -> Self {
        Self { chain: chain.clone(), chunks: held.chunks().min(chain.len()), held }
    }

    /// The length of the prefix, in chunks.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The length of the prefix, in tokens.
    pub fn tokens(&self) -> usize {
        self.chunks * self.chain.namespace().chunk_tokens()
    }

    /// Loads the chunks of `range` that lie in the prefix. A lease on several groups or ranks has
    /// none to give: [`claim`](crate::Manager::claim) each part.
    pub fn load(&self, range: Range<usize>) -> Load {
        let end = range.end.min(self.chunks);
        Load(self.held.load(range.start.min(end)..end))
    }

    /// As [`load`](Self::load), for a caller that reads chunks where they lie and keeps them.
    ///
    /// A tier that lends, as `mmap` does, gives its own memory. It is checked the first time that
    /// it is lent, and is offered to no other tier. Any other chunk is loaded and copied to the
    /// heap. So the buffers hold nothing of the pool, and outlast the lease, eviction and a close.
    pub fn borrow(&self, range: Range<usize>) -> Load {
        let end = range.end.min(self.chunks);
        Load(Box::new(Unpooled(self.held.borrow(range.start.min(end)..end))))
    }

    /// Copies the prefix out, a chunk to each buffer, and says how many leading buffers now hold
    /// checked bytes. The others are untouched. A buffer must be just as long as its chunk.
    pub async fn read_into(&self, buffers: &mut [impl AsMut<[u8]>]) -> Result<usize> {
        self.chain.check_part(&(0..0))?;
        let (mut load, mut loaded) = (self.load(0..buffers.len()), 0);
        while let Some(chunk) = load.next().await {
            let buffer = buffers[loaded].as_mut();
            if buffer.len() != chunk.len() {
                let (has, needs) = (buffer.len(), chunk.len());
                let message = format!("buffer {loaded} has {has} bytes, and its chunk has {needs}");
                return Err(Error::input(message));
            }
            buffer.copy_from_slice(chunk.bytes()?);
            loaded += 1;
        }
        Ok(loaded)
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} of {} chunks)", self.chunks, self.chain.len())
    }
}

/// A range of a [`Lease`] on its way out. It can be dropped at any point.
///
/// Only a window of it is in memory, so a prompt that is larger than the pool streams through, as
/// long as the caller drops the buffers that it has been given.
pub struct Load(pub(crate) Box<dyn Loading>);

impl Load {
    /// The next chunk, checked. `None` is the end of the range, or a chunk that cannot be had.
    pub async fn next(&mut self) -> Option<Buffer> {
        self.0.next().await
    }
}

/// Copies chunks out of the pool, where holding many would leave no room for stores and loads.
struct Unpooled(Box<dyn Loading>);

#[async_trait]
impl Loading for Unpooled {
    async fn next(&mut self) -> Option<Buffer> {
        let chunk = self.0.next().await?;
        if chunk.placement().is_none() {
            return Some(chunk);
        }
        let mut copy = BufferMut::zeroed(chunk.len());
        copy.bytes_mut().ok()?.copy_from_slice(chunk.bytes().ok()?);
        Some(copy.seal())
    }
}

impl fmt::Debug for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Load").finish_non_exhaustive()
    }
}
