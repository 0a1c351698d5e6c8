//! What stands behind a [`Manager`]. It is for kvrack's own crates, and may change.
//!
//! Each method does what the one of the same name on the public type does.
#![allow(missing_docs)]

use std::{collections::HashSet, ops::Range, sync::Arc, time::Duration};

use kvrack_audit::Audit;
use kvrack_backend::{Backend, Buffer, BufferMut, Hint, Key, Result, Segment, async_trait};
use kvrack_memory::Pool;
use serde::{Deserialize, Serialize};

pub use crate::embedded::feed::{Feed, Notice, Placement};
use crate::{
    Chain, Lease, Load, Manager, Namespace, Resized, Scope, Slot, Status, Store, Verified, Wait,
    config::TierConfig,
};
pub use kvrack_chunk::{Staging, chain_after, decode, encode, key_after, with_tail};
pub use kvrack_policy::{Simulation, policies};

/// How long a lease protects its chunks.
pub const LEASE_TIME: Duration = Duration::from_secs(60);

#[async_trait]
pub trait Service: Send + Sync + 'static {
    async fn lookup(&self, chain: &Chain) -> Box<dyn Leased>;
    async fn claim(&self, part: &Chain, range: Range<usize>, claim: Claim) -> Box<dyn Leased>;
    /// [`Manager::store`] has checked `part`, `range` and `chunk_bytes`.
    fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>>;
    async fn flush(&self) -> Result<()>;
    async fn clear(&self, scope: Scope, shared: bool) -> Result<()>;
    async fn resize(&self, tier: &str, capacity: u64, patience: Duration) -> Result<Resized>;
    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>>;
    async fn status(&self) -> Result<Status>;
    async fn close(&self) -> Result<()>;

    /// That of `chain`'s namespace, or `None` if there is no one to ask.
    async fn generation(&self, chain: &Chain) -> Option<Generation>;

    /// Adds to [`Status::loaded_tokens`], for loads that were [uncounted](Claim::is_uncounted).
    fn count_loaded(&self, tokens: u64);

    async fn hint(&self, _keys: &[Key], _hint: Hint) {}

    /// Gives `found` the first `bytes` of each record of `namespace` that this process can see in
    /// place, and adds it to those `seen`, which it passes over. It says whether none is left.
    async fn glimpse(
        &self,
        _namespace: &Namespace,
        _bytes: usize,
        _seen: &mut HashSet<Key>,
        _found: &mut (dyn FnMut(Glimpse) + Send),
    ) -> bool {
        true
    }

    /// Whether this process knows of a tier that has the chunk. It counts as no use.
    fn holds(&self, _key: &Key) -> bool {
        false
    }

    /// The stores and removals from now on, if the cache is this process's own.
    fn follow(&self, _snapshots: bool) -> Option<Feed> {
        None
    }

    /// The pool, if it is this process's own.
    fn pool(&self) -> Option<&Pool> {
        None
    }

    /// The segments of the pool that this process has mapped, for a GPU to pin. The pool
    /// [grows ahead](Pool::grow_ahead) first. Call it until no new one comes, to have them all.
    async fn segments(&self, chunk_bytes: usize) -> Vec<Segment>;

    /// Whether a [`Staging`] could ever be used.
    fn wants_staging(&self) -> bool {
        false
    }
}

/// How a claim shows in eviction and in the counters.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// Eviction counts it as a use, of chunks that a lookup could not name.
    pub is_use: bool,
    /// Its loads add nothing to [`Status::loaded_tokens`]. An engine knows better how many tokens
    /// it got: it may want part of a chunk, and discards a load that any rank has failed.
    pub is_uncounted: bool,
}

/// The fastest tier that had a run of a lease's chunks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The tier's name.
    pub tier: String,
    pub is_ram: bool,
    pub is_shared: bool,
    /// The run's positions in the chain.
    pub chunks: Range<usize>,
}

/// While a namespace's stays the same, no clear has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    /// The manager's pool's. One that has started since may know nothing of a clear.
    pub epoch: u64,
    /// The stamp of the latest clear, or 0.
    pub cleared: u64,
}

/// How a record begins.
pub struct Glimpse {
    pub key: Key,
    /// The key before it in its chain, or the namespace's [`root`].
    pub parent: Key,
    pub len: usize,
    /// No checksum vouches for these bytes.
    pub start: Vec<u8>,
}

pub trait Leased: Send + Sync {
    fn chunks(&self) -> usize;
    fn load(&self, range: Range<usize>) -> Box<dyn Loading>;

    /// Where the chunks of a lookup are, in order.
    fn sources(&self) -> Vec<Source>;

    /// It may give pool buffers, which the caller copies.
    fn borrow(&self, range: Range<usize>) -> Box<dyn Loading> {
        self.load(range)
    }
}

#[async_trait]
pub trait Loading: Send {
    async fn next(&mut self) -> Option<Buffer>;

    /// The next chunk, if that needs no wait.
    fn try_next(&mut self) -> Option<Buffer> {
        None
    }

    /// The next chunk, for a caller that is still copying `in_flight` earlier ones. It waits for a
    /// read or a server's answer, but never for memory. Dropping the future loses no chunk.
    async fn next_ahead(&mut self, _in_flight: usize) -> Option<Buffer> {
        self.try_next()
    }

    /// From now on it may give chunks that lie in `staging`.
    fn stage(&mut self, _staging: Arc<dyn Staging>) {}
}

#[async_trait]
pub trait Storing: Send {
    async fn next(&mut self) -> Option<Slot>;

    /// A further slot, if that needs no wait. Slots are committed in order.
    fn try_next(&mut self) -> Option<Slot> {
        None
    }

    /// As [`Loading::next_ahead`].
    async fn next_ahead(&mut self, _in_flight: usize) -> Option<Slot> {
        self.try_next()
    }

    /// From now on it may give slots that lie in `staging`.
    fn stage(&mut self, _staging: Arc<dyn Staging>) {}

    fn commit(&mut self, slot: Slot);
    async fn finish(&mut self) -> Result<usize>;
}

pub fn manager(service: impl Service) -> Manager {
    Manager(Arc::new(service))
}

/// `backend` under the audit of `tier`, if that has one.
pub fn audited(backend: Arc<dyn Backend>, tier: &TierConfig) -> Result<Arc<dyn Backend>> {
    let Some(config) = &tier.audit else { return Ok(backend) };
    Ok(Audit::open(&tier.name, config, tier.timeout)?.around(backend))
}

pub fn of(manager: &Manager) -> &dyn Service {
    &*manager.0
}

/// What stands before the first key of a chain.
pub fn root(namespace: &Namespace) -> Key {
    namespace.root
}

/// A [`Manager::claim`] that eviction counts as a use, of chunks that a lookup could not name.
pub async fn claim_as_use(manager: &Manager, part: &Chain, range: Range<usize>) -> Lease {
    claim(manager, part, range, Claim { is_use: true, ..Claim::default() }).await
}

/// A [`Manager::claim`] whose loads the caller [counts](Service::count_loaded).
pub async fn claim_uncounted(manager: &Manager, part: &Chain, range: Range<usize>) -> Lease {
    claim(manager, part, range, Claim { is_uncounted: true, ..Claim::default() }).await
}

pub async fn claim(manager: &Manager, part: &Chain, range: Range<usize>, claim: Claim) -> Lease {
    manager.claim_with(part, range, claim).await
}

pub fn sources(lease: &Lease) -> Vec<Source> {
    lease.held.sources()
}

pub fn loading(load: Load) -> Box<dyn Loading> {
    load.0
}

pub fn storing(store: Store) -> Box<dyn Storing> {
    store.0
}

/// A slot of the store with this number.
pub fn slot(index: usize, buffer: BufferMut, store: u64) -> Slot {
    Slot { index, buffer, store }
}
