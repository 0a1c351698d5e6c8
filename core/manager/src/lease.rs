//! The result of a lookup.

use std::{fmt, ops::Range, sync::Arc};

use kvrack_backend::{Error, Result};

use crate::{Chain, Load, chunk::Stamp, hub::Hub, state::LeaseId};

/// The longest cached prefix of a chain, kept from eviction until this drops or a minute has passed.
///
/// After that it can still be loaded, for as much as is left of it.
pub struct Lease {
    pub(crate) hub: Arc<Hub>,
    pub(crate) chain: Chain,
    /// A clear after this voids the lease.
    pub(crate) stamp: Stamp,
    id: Option<LeaseId>,
    chunks: usize,
}

impl Lease {
    pub(crate) fn take(hub: &Arc<Hub>, chain: &Chain) -> Self {
        let mut state = hub.state.lock();
        let (keys, ready) = (if state.closed { &[] } else { chain.keys() }, state.ready);
        let (id, chunks) = state.index.lease(keys, ready);
        state.totals.looked_up_chunks += chain.len() as u64;
        state.totals.hit_chunks += chunks as u64;
        Self { hub: hub.clone(), chain: chain.clone(), stamp: state.stamps.latest(), id, chunks }
    }

    /// The length of the prefix, in chunks.
    pub fn chunks(&self) -> usize {
        self.chunks
    }

    /// The length of the prefix, in tokens.
    pub fn tokens(&self) -> usize {
        self.chunks * self.chain.namespace.chunk_tokens()
    }

    /// Loads the chunks of `range` that lie in the prefix.
    pub fn load(&self, range: Range<usize>) -> Load<'_> {
        Load::new(self, range.start..range.end.min(self.chunks))
    }

    /// Copies the prefix out, a chunk to each buffer, and says how many leading buffers now hold
    /// checked bytes. The others are untouched. A buffer must be just as long as its chunk.
    pub async fn read_into(&self, buffers: &mut [impl AsMut<[u8]>]) -> Result<usize> {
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

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.hub.state.lock().index.release(id);
            self.hub.progress.notify_waiters();
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} of {} chunks)", self.chunks, self.chain.len())
    }
}
