//! A sequence's way back to the manager: its pages as records, and hints on those that it read.

use kvrack_backend::{Hint, Result};
use kvrack_manager::{Wait, service};

use crate::Sequence;

impl Sequence {
    /// Stores its first `tokens` tokens, which every layer must have written, and says how many of
    /// them are now cached. A [flush](kvrack_manager::Manager::flush) makes them durable.
    ///
    /// It waits for room, and passes over pages that are cached. After a clear of its model or its
    /// salt it stores nothing, since that would bring back what it had reused. Nor does it if
    /// a clear cannot be ruled out: its server has restarted, or was away when it began.
    pub async fn publish(&self, tokens: usize) -> Result<usize> {
        let (manager, geometry) = (&self.cache.0.manager, self.cache.geometry());
        (0..geometry.layers).try_for_each(|layer| self.check_written(layer, tokens))?;
        let (tokens, size) = (&self.tokens()[..tokens], geometry.page_tokens);
        let (chain, full) =
            (self.cache.chain(&self.prefix.namespace, tokens)?, tokens.len() / size);
        let mut cached = 0;
        // A store's records are of one length, so the tail has its own. It is of no use after a gap.
        for (pages, rows) in [(0..full, size), (full..chain.len(), tokens.len() % size)] {
            if pages.is_empty() || cached < pages.start {
                continue;
            }
            let mut store =
                manager.store(&chain, pages.clone(), geometry.page_bytes(rows), Wait::ForRoom)?;
            // Asked only now, as the store heeds any later clear. A client's begins at this call.
            let mut next = store.next().await;
            let generation = service::of(manager).generation(&chain).await;
            if generation.is_none() || generation != self.prefix.generation {
                return Ok(0);
            }
            while let Some(mut slot) = next {
                let start = slot.index * size;
                self.gather(start..start + rows, slot.buffer.bytes_mut()?)?;
                store.commit(slot);
                next = store.next().await;
            }
            store.finish().await?;
            cached = manager.claim(&chain, 0..pages.end).await.chunks();
        }
        let cached = tokens.len().min(cached * size);
        self.cache.enter(&chain, &tokens[..cached]);
        Ok(cached)
    }

    /// Tells the tiers that lend whether the cached pages of its tokens will be read soon.
    pub async fn hint(&self, hint: Hint) -> Result<()> {
        let chain = self.cache.chain(&self.prefix.namespace, self.tokens())?;
        self.cache.0.manager.hint(&chain, 0..chain.len(), hint).await
    }
}
