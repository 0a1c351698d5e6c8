//! The manager in this process.

mod clear;
pub(crate) mod feed;
mod flush;
mod hand_down;
mod lease;
mod lenders;
mod listing;
mod load;
mod moves;
mod resize;
mod room;
mod snapshot;
mod status;
mod store;
mod survey;
mod verify;

use std::{collections::HashSet, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Hint, Key, Result, async_trait};
use kvrack_memory::Pool;
use tokio::sync::OnceCell;

pub(crate) use self::flush::close_backends;
use self::{feed::Feed, lease::Lease, listing::Listing, store::Store, survey::Survey};
use crate::{
    Chain, Namespace, Resized, Scope, Status, Verified, Wait,
    hub::{Hub, closed},
    service::{Claim, Generation, Glimpse, Leased, Service, Storing},
};

pub(crate) struct Embedded {
    hub: Arc<Hub>,
    closed: OnceCell<Result<()>>,
}

impl Embedded {
    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        Self { hub, closed: OnceCell::new() }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.hub.begin_closing(&mut self.hub.state.lock());
    }
}

#[async_trait]
impl Service for Embedded {
    async fn lookup(&self, chain: &Chain) -> Box<dyn Leased> {
        if let Some(survey) = Survey::begin(&self.hub, chain) {
            survey.of_prefix().await;
        }
        Box::new(Lease::look_up(&self.hub, chain))
    }

    async fn claim(&self, part: &Chain, range: Range<usize>, claim: Claim) -> Box<dyn Leased> {
        if let Some(survey) = Survey::begin(&self.hub, part) {
            survey.of_part(range.clone()).await;
        }
        Box::new(Lease::claim(&self.hub, part, range, claim))
    }

    fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>> {
        Ok(Box::new(Store::begin(&self.hub, part, range, chunk_bytes, wait)?))
    }

    async fn flush(&self) -> Result<()> {
        let flushed = flush::flush(&self.hub, &mut self.hub.state.lock());
        flushed.await
    }

    async fn clear(&self, scope: Scope, shared: bool) -> Result<()> {
        clear::clear(&self.hub, &scope, shared).await
    }

    async fn resize(&self, tier: &str, capacity: u64, patience: Duration) -> Result<Resized> {
        resize::resize(&self.hub, tier, capacity, patience).await
    }

    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>> {
        verify::verify(&self.hub, progress).await
    }

    async fn status(&self) -> Result<Status> {
        Ok(Status::of(&self.hub))
    }

    async fn close(&self) -> Result<()> {
        let close = || async {
            self.hub.runtime.spawn(flush::close(self.hub.clone())).await.map_err(|_| closed())?
        };
        self.closed.get_or_init(close).await.clone()
    }

    async fn generation(&self, chain: &Chain) -> Option<Generation> {
        let cleared = self.hub.state.lock().marks.of(chain.namespace().owner);
        Some(Generation { epoch: self.hub.pool.epoch(), cleared })
    }

    fn count_loaded(&self, tokens: u64) {
        let totals = &mut self.hub.state.lock().totals;
        totals.loaded_tokens = totals.loaded_tokens.saturating_add(tokens);
    }

    async fn hint(&self, keys: &[Key], hint: Hint) {
        lenders::hint(&self.hub, keys, hint).await;
    }

    async fn glimpse(
        &self,
        namespace: &Namespace,
        bytes: usize,
        seen: &mut HashSet<Key>,
        found: &mut (dyn FnMut(Glimpse) + Send),
    ) -> bool {
        Listing { hub: &self.hub, namespace, bytes, seen, found }.run().await
    }

    fn holds(&self, key: &Key) -> bool {
        self.hub.state.lock().index.find(key).is_some()
    }

    fn follow(&self, snapshots: bool) -> Option<Feed> {
        Some(Feed::new(self.hub.clone(), snapshots))
    }

    fn pool(&self) -> Option<&Pool> {
        Some(&self.hub.pool)
    }

    async fn segments(&self, chunk_bytes: usize) -> Vec<kvrack_backend::Segment> {
        self.hub.pool.grow_ahead(chunk_bytes).await;
        self.hub.pool.segments()
    }

    fn wants_staging(&self) -> bool {
        self.hub.tiers.iter().any(|tier| tier.info.takes_device_buffers)
    }
}
