//! The calls of a [`Service`], each passed to the file that does it.

use std::{collections::HashSet, mem, net::TcpListener, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Completion, Hint, Key, Result, Segment, async_trait};
use kvrack_chunk::{Chain, Namespace, Owner};
use kvrack_lock::Mutex;
use kvrack_memory::Pool;
use tokio::sync::{OnceCell, oneshot};

use super::{
    checkpoint,
    clear::{self, AbsentStores},
    explain::explain,
    feed::Feed,
    flush,
    lending::{self, Listing},
    lookup::ChainLease,
    pin::Pinner,
    prefetch::prefetch,
    release,
    resize::Resizer,
    status,
    store::ChainStore,
    verify,
};
use crate::{
    catalog::{Catalog, Fields},
    explanation::Explanation,
    hub::Hub,
    params::{Scope, Wait},
    saved::{Checkpoint, SavedLease, SavedStore},
    service::{Claim, Cleared, Generation, Leased, RecordHead, Restart, Service, Storing},
    state::closed,
    status::{PinStatus, Resized, Status, Verified},
};

pub(crate) struct Embedded {
    hub: Arc<Hub>,
    resizer: Arc<Resizer>,
    absent: Arc<dyn AbsentStores>,
    catalog: Arc<Catalog>,
    pinner: Arc<Pinner>,
    /// Each resolves when a listener has ended.
    listeners: Mutex<Vec<oneshot::Receiver<()>>>,
    closed: OnceCell<Result<()>>,
}

impl Embedded {
    pub(crate) fn new(
        hub: Arc<Hub>,
        absent: Arc<dyn AbsentStores>,
        listeners: Vec<oneshot::Receiver<()>>,
        catalog: Arc<Catalog>,
        pinner: Arc<Pinner>,
    ) -> Self {
        Self {
            resizer: Resizer::new(hub.clone()),
            hub,
            absent,
            catalog,
            pinner,
            listeners: listeners.into(),
            closed: OnceCell::new(),
        }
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
        self.describe(chain.namespace().fields());
        Box::new(ChainLease::look_up(&self.hub, chain).await)
    }

    async fn claim(&self, part: &Chain, range: Range<usize>, claim: Claim) -> Box<dyn Leased> {
        Box::new(ChainLease::claim(&self.hub, part, range, claim).await)
    }

    fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>> {
        self.describe(part.namespace().fields());
        Ok(Box::new(ChainStore::begin(&self.hub, part, range, chunk_bytes, wait)?))
    }

    async fn flush(&self) -> Result<()> {
        let flushed = flush::flush(&self.hub, &mut self.hub.state.lock());
        flushed.await
    }

    async fn clear(&self, scope: Scope, shared: bool) -> Result<Cleared> {
        let cleared = clear::clear(&self.hub, &*self.absent, &scope, shared).await;
        let unpinned = self.pinner.end_cleared().await;
        cleared.and_then(|cleared| unpinned.map(|()| cleared))
    }

    async fn pin(&self, chain: &Chain, time: Option<Duration>) -> Result<PinStatus> {
        self.describe(chain.namespace().fields());
        self.pinner.pin(chain, time).await
    }

    async fn unpin(&self, id: &str) -> Result<bool> {
        self.pinner.unpin(id).await
    }

    async fn prefetch(&self, chain: &Chain) -> Result<usize> {
        self.hub.state.lock().check_open()?;
        Ok(prefetch(&self.hub, chain).await)
    }

    async fn explain(&self, chain: &Chain) -> Result<Explanation> {
        explain(&self.hub, chain).await
    }

    async fn namespaces(&self, model: &str) -> Result<Vec<Fields>> {
        let all = self.catalog.all().into_iter();
        let of_model = all.filter(|fields| fields.get("model").is_some_and(|name| name == model));
        Ok(of_model.map(Arc::unwrap_or_clone).collect())
    }

    fn describe(&self, fields: &Fields) {
        self.catalog.note(fields);
    }

    async fn resize(&self, tier: &str, capacity: u64, timeout: Duration) -> Result<Resized> {
        self.resizer.resize(tier, capacity, timeout).await
    }

    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>> {
        verify::verify(&self.hub, progress).await
    }

    async fn status(&self) -> Result<Status> {
        status::status(&self.hub, &self.catalog)
    }

    async fn close(&self) -> Result<()> {
        let close = || async {
            let listeners = mem::take(&mut *self.listeners.lock());
            let outcome = self.hub.runtime.spawn(flush::close(self.hub.clone(), listeners)).await;
            self.absent.release();
            outcome.map_err(|_| closed())?
        };
        self.closed.get_or_init(close).await.clone()
    }

    async fn generation(&self, chain: &Chain) -> Option<Generation> {
        let cleared = self.hub.state.lock().marks.version_of(chain.namespace().owner);
        Some(Generation { epoch: self.hub.pool.epoch(), cleared })
    }

    fn complete(&self, request: Completion) {
        self.hub.state.lock().index.complete(&request);
    }

    fn count_loaded(&self, owner: Option<Owner>, tokens: u64) {
        self.hub.state.lock().count_loaded(owner, tokens);
    }

    async fn hint(&self, keys: &[Key], hint: Hint) {
        lending::hint(&self.hub, keys, hint).await;
    }

    async fn list(
        &self,
        namespace: &Namespace,
        bytes: usize,
        seen: &mut HashSet<Key>,
        found: &mut (dyn FnMut(RecordHead) + Send),
    ) -> bool {
        Listing { hub: &self.hub, namespace, bytes, seen, found }.run().await
    }

    fn holds(&self, key: &Key) -> bool {
        !self.hub.state.lock().holders(key).is_empty()
    }

    fn follow(&self, snapshots: bool) -> Option<Feed> {
        Some(Feed::new(self.hub.clone(), snapshots))
    }

    fn pool(&self) -> Option<&Pool> {
        Some(&self.hub.pool)
    }

    async fn segments(&self, chunk_bytes: usize) -> Vec<Segment> {
        self.hub.pool.grow_ahead(chunk_bytes).await;
        self.hub.pool.segments()
    }

    fn check(&self) -> Result<()> {
        self.hub.state.lock().check_sound()
    }

    async fn replace_memory(&self, bytes: u64) -> Result<()> {
        self.resizer.replace_memory(bytes).await
    }

    fn restart(&self) -> Option<&dyn Restart> {
        Some(self)
    }

    fn wants_staging(&self) -> bool {
        self.hub.tiers.iter().any(|tier| tier.info.takes_device_buffers)
    }
}

#[async_trait]
impl Restart for Embedded {
    fn peers_listener(&self) -> Option<Arc<TcpListener>> {
        self.hub.tiers.iter().find_map(|tier| tier.backend.peers()?.listener())
    }

    async fn close_stores(&self) {
        release::close_stores(&self.hub).await;
    }

    fn check_quiet(&self) -> Result<()> {
        release::check_quiet(&self.hub)
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        checkpoint::take(&self.hub, &self.catalog)
    }

    async fn retire(&self) {
        let listeners = mem::take(&mut *self.listeners.lock());
        self.absent.release();
        release::retire(&self.hub, listeners).await;
    }

    async fn fit_pool(&self) -> Result<()> {
        self.resizer.fit_pool().await
    }

    fn resume_lease(&self, chain: &Chain, saved: &SavedLease) -> Box<dyn Leased> {
        Box::new(ChainLease::resume(&self.hub, chain, saved))
    }

    fn resume_store(&self, saved: &SavedStore) -> Result<Box<dyn Storing>> {
        Ok(Box::new(ChainStore::resume(&self.hub, saved)?))
    }
}
