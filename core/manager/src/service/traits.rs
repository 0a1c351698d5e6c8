//! What a manager in this process and a server's client both implement.
//!
//! Each method does what the one of the same name on the public type does.

use std::{collections::HashSet, net::TcpListener, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Buffer, Completion, Hint, Key, Result, Segment, async_trait};
use kvrack_chunk::{Chain, Namespace, Owner, Staging};
use kvrack_memory::Pool;

use crate::{
    catalog::Fields,
    embedded::Feed,
    explanation::{Explanation, Source},
    params::{Scope, Slot, Wait},
    saved::{Checkpoint, SavedLease, SavedStore},
    status::{PinStatus, Resized, Status, Verified},
};

#[async_trait]
pub trait Service: Send + Sync + 'static {
    async fn lookup(&self, chain: &Chain) -> Box<dyn Leased>;
    async fn claim(&self, part: &Chain, range: Range<usize>, claim: Claim) -> Box<dyn Leased>;
    /// `Manager::store` has checked `part`, `range` and `chunk_bytes`.
    fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>>;
    async fn flush(&self) -> Result<()>;
    async fn clear(&self, scope: Scope, shared: bool) -> Result<Cleared>;
    async fn resize(&self, tier: &str, capacity: u64, timeout: Duration) -> Result<Resized>;
    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>>;
    async fn pin(&self, chain: &Chain, time: Option<Duration>) -> Result<PinStatus>;
    /// Ends the pin with this [id](PinStatus::id).
    async fn unpin(&self, id: &str) -> Result<bool>;
    async fn prefetch(&self, chain: &Chain) -> Result<usize>;
    async fn explain(&self, chain: &Chain) -> Result<Explanation>;
    async fn status(&self) -> Result<Status>;
    async fn close(&self) -> Result<()>;

    /// That of `chain`'s namespace, or `None` if there is no one to ask.
    async fn generation(&self, chain: &Chain) -> Option<Generation>;

    /// The fields of a model's known namespaces, the latest used first.
    async fn namespaces(&self, model: &str) -> Result<Vec<Fields>>;

    /// Hears of a namespace whose chains come without their fields, as those of a client do.
    fn describe(&self, _fields: &Fields) {}

    /// Adds to [`Status::loaded_tokens`], for loads that were [uncounted](Claim::is_uncounted).
    fn count_loaded(&self, owner: Option<Owner>, tokens: u64);

    /// Tells the eviction policies that a request has been answered.
    fn complete(&self, request: Completion);

    async fn hint(&self, _keys: &[Key], _hint: Hint) {}

    /// Gives `found` the first `bytes` of each record of `namespace` that this process can see in
    /// place, and adds it to those `seen`, which it passes over. It says whether none is left.
    async fn list(
        &self,
        _namespace: &Namespace,
        _bytes: usize,
        _seen: &mut HashSet<Key>,
        _found: &mut (dyn FnMut(RecordHead) + Send),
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

    /// An error if the cache has stopped after a panic.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Grows the pool by `bytes` beyond its usual size, in place of memory that stalled clients
    /// hold, or shrinks it back.
    async fn replace_memory(&self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// The way to replace it while it serves, if the cache is this process's own.
    fn restart(&self) -> Option<&dyn Restart> {
        None
    }

    /// Whether a [`Staging`] could ever be used.
    fn wants_staging(&self) -> bool {
        false
    }
}

/// What a server needs of a manager that it replaces, and of the one that it replaces it with.
#[async_trait]
pub trait Restart: Send + Sync {
    /// The socket of its `peers` tier.
    fn peers_listener(&self) -> Option<Arc<TcpListener>>;

    /// Closes every tier but RAM, and goes on serving from that.
    async fn close_stores(&self);

    /// An error if a call to a closed tier has not ended, and so may still touch the pool.
    fn check_quiet(&self) -> Result<()>;

    /// It holds the lock for a time that grows with the number of chunks in RAM.
    fn checkpoint(&self) -> Result<Checkpoint>;

    /// Ends a manager that has been replaced. It writes nothing.
    async fn retire(&self);

    /// Gives a pool that it has inherited the size that its own tiers need.
    async fn fit_pool(&self) -> Result<()>;

    fn resume_lease(&self, chain: &Chain, saved: &SavedLease) -> Box<dyn Leased>;
    fn resume_store(&self, saved: &SavedStore) -> Result<Box<dyn Storing>>;
}

/// Where a claim looks, and how it shows in eviction and in the counters.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// Eviction counts it as a use, of chunks that a lookup could not name.
    pub is_use: bool,
    /// Its loads add nothing to [`Status::loaded_tokens`]. An engine knows better how many tokens
    /// it got: it may want part of a chunk, and discards a load that any rank has failed.
    pub is_uncounted: bool,
    /// It takes only what the index knows of, and asks no shared tier for the rest.
    pub skips_shared_tiers: bool,
}

/// While a namespace's stays the same, no clear has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation {
    /// The manager's pool's. One that has started since may know nothing of a clear.
    pub epoch: u64,
    /// It changes with each clear.
    pub cleared: u64,
}

/// How a record begins.
pub struct RecordHead {
    pub key: Key,
    /// The key before it in its chain, or the namespace's root.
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

    /// What another manager needs to [resume](Restart::resume_lease) it.
    fn save(&self) -> Option<SavedLease> {
        None
    }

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

    /// What another manager needs to [resume](Restart::resume_store) it.
    fn save(&self) -> Option<SavedStore> {
        None
    }

    fn commit(&mut self, slot: Slot);
    async fn finish(&mut self) -> Result<usize>;
}

/// What a clear has done.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Cleared {
    pub chunks: u64,
    /// About the stores that the config does not name.
    pub notes: Vec<String>,
}
