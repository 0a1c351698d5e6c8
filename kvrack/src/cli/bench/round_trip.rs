//! One round of storing paged memory and loading it back.

use kvrack_backend::Result;
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::{Chain, Scope, Wait};

use super::harness::{ensure, seconds, timed};

/// The blocks `stored` of one engine go through the cache into the blocks `loaded` of another.
pub(super) struct Work<'a> {
    pub(super) layout: &'a Layout,
    pub(super) chain: &'a Chain,
    pub(super) source: &'a mut [u8],
    pub(super) target: &'a mut [u8],
    pub(super) stored: &'a [u32],
    pub(super) loaded: &'a [u32],
}

impl Work<'_> {
    /// The seconds of the store and of the load.
    pub(super) async fn round(&mut self, connector: &Connector) -> Result<[f64; 2]> {
        let (manager, chunks, layer) =
            (connector.manager(), self.chain.len(), self.layout.allocation_bytes());
        let source = PagedMemory::new(self.layout, self.source.chunks_mut(layer))?;
        let mut target = PagedMemory::new(self.layout, self.target.chunks_mut(layer))?;
        manager.clear(Scope::All).await?;
        let store = connector.store(self.chain, 0..chunks, &source, self.stored, Wait::ForRoom);
        let store = seconds(async { store.await.and(manager.flush().await) }).await?;
        let load = async {
            connector
                .load(&manager.lookup(self.chain).await, 0..chunks, &mut target, self.loaded)
                .await
        };
        let (valid, load) = timed(load).await?;
        ensure(valid == chunks, "every chunk to load").map(|()| [store, load.wall])
    }

    pub(super) async fn check(&mut self, connector: &Connector) -> Result<()> {
        self.target.fill(0xee);
        self.round(connector).await?;
        let (layer, blocks) = (self.layout.allocation_bytes(), self.layout.blocks());
        let pages = |memory, ids| pages_of(memory, layer, layer / blocks, ids);
        let same = pages(self.source, self.stored).eq(pages(self.target, self.loaded));
        ensure(same, "the stored bytes")
    }
}

fn pages_of<'a>(
    memory: &'a [u8],
    layer_bytes: usize,
    page_bytes: usize,
    ids: &'a [u32],
) -> impl Iterator<Item = &'a [u8]> {
    let page = move |layer: &'a [u8], id: u32| &layer[id as usize * page_bytes..][..page_bytes];
    memory.chunks(layer_bytes).flat_map(move |layer| ids.iter().map(move |id| page(layer, *id)))
}
