//! The hook that chooses what a full tier gives up.

use std::time::Duration;

use crate::{Key, Reason};

/// Stands for a chunk, with all its ranks, while it is cached. Ids are small and are reused, so they can index a `Vec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChunkId(pub u32);

/// The chunk without which another is of no use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parent {
    /// It needs none: it starts a prompt, is in no chain, or a slower tier serves its parent.
    None,
    /// This tier holds it.
    Held(ChunkId),
    /// A faster tier holds it, and this tier may get it from there later.
    Above(ChunkId),
    /// No tier holds it.
    Absent,
}

/// A chunk that enters a tier.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Candidate {
    /// Its id until it is removed.
    pub id: ChunkId,
    /// Its name, by which a policy can know it again after an eviction.
    pub key: Key,
    /// The chunk before it.
    pub parent: Parent,
    /// The bytes that it takes in this tier, with all its ranks.
    pub bytes: u64,
}

impl Candidate {
    /// A candidate with these fields.
    pub fn new(id: ChunkId, key: Key, parent: Parent, bytes: u64) -> Self {
        Self { id, key, parent, bytes }
    }
}

/// What an engine knows of a request once its reply has ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The last key of the request's lookup.
    pub key: Key,
    /// The length of its prompt, with the tokens after the last chunk.
    pub prompt_tokens: u32,
    /// The length of its reply.
    pub output_tokens: u32,
}

impl Completion {
    /// A completion with these fields.
    pub fn new(key: Key, prompt_tokens: u32, output_tokens: u32) -> Self {
        Self { key, prompt_tokens, output_tokens }
    }
}

/// Orders the chunks of one tier for eviction.
///
/// It is called under the index's lock, so it must be quick. `now` is the time since some fixed
/// start, on a clock that can be injected, and never runs backward.
pub trait EvictionPolicy: Send + 'static {
    /// A lookup asks for these keys, whichever of them are cached. It comes before
    /// [`touch`](Self::touch). The keys of a chunk's other groups and ranks differ from these only
    /// in their last three bytes.
    fn look_up(&mut self, _keys: &[Key], _now: Duration) {}

    /// A store has these keys, up to the last that it may add. It comes before
    /// [`extend`](Self::extend).
    fn store(&mut self, _keys: &[Key], _now: Duration) {}

    /// A request that was looked up has been answered. Only an engine says so, and not for every
    /// request.
    fn complete(&mut self, _request: &Completion, _now: Duration) {}

    /// The tier takes a chunk. If that overfills it, calls to [`victim`](Self::victim) follow, and
    /// naming the new chunk there turns it away.
    fn insert(&mut self, chunk: &Candidate, now: Duration);

    /// The tier found a chunk at start. It is older than all that the policy has seen so far, and
    /// comes after its parent.
    fn restore(&mut self, chunk: &Candidate, now: Duration) {
        self.insert(chunk, now);
    }

    /// A lookup used these chunks: all of its chain that this tier holds, from the head on.
    fn touch(&mut self, chain: &[ChunkId], now: Duration);

    /// A store is about to add to this chain. That keeps the chain in use, but is no hit.
    fn extend(&mut self, chain: &[ChunkId], now: Duration) {
        self.touch(chain, now);
    }

    /// The chunk to give up next, among those that are `evictable`. It stays in the policy until
    /// [`remove`](Self::remove).
    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, now: Duration) -> Option<ChunkId>;

    /// A chunk has left the tier.
    fn remove(&mut self, id: ChunkId, reason: Reason, now: Duration);

    /// What it has learnt, in at most 1 MiB, for a later run to [`load`](Self::load). A clear does
    /// not erase this, so it must tell nothing of any one prompt.
    fn save(&self) -> Option<Vec<u8>> {
        None
    }

    /// Takes what a policy of the same name has [saved](Self::save) for this tier, before any other
    /// call. That may have been another version of it.
    fn load(&mut self, _saved: &[u8]) {}
}
