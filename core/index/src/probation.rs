//! RAM's second eviction order, for the chunks that a write budget has kept from every slower tier.
//!
//! Evicting such a chunk loses it, while any other can be read back. So they are on *probation*:
//! RAM gives up the others first, and a chunk that is hit meanwhile gets another chance of a write.
//! A second instance of the tier's policy orders them, and the first never has them.

use std::time::Duration;

use kvrack_backend::{Candidate, ChunkId, Completion, EvictionPolicy, Key, Parent, Reason};
use kvrack_collections::SparseArray;

/// One part in this many of the tier stays with its own policy, for the hottest chunks.
const KEPT_PART: u64 = 8;
/// On average a chunk stays on probation no longer than the tier needs to take this many times its
/// size. Otherwise it would stay for ever when the budget declines no more.
const TURNOVERS: f64 = 8.0;

/// A tier's own policy, and the chunks that it has on probation.
pub(crate) struct Policies {
    own: Box<dyn EvictionPolicy>,
    probation: Option<Probation>,
}

struct Probation {
    order: Box<dyn EvictionPolicy>,
    /// By id, the bytes of each chunk on probation.
    members: SparseArray<u64>,
    chunks: u64,
    bytes: u64,
    /// The bytes that should have left by now, to keep to [`TURNOVERS`].
    due: f64,
    /// The tier's size at its last eviction.
    limit: u64,
    /// The chunk that is about to be inserted on probation.
    expected: Option<Key>,
}

impl Policies {
    pub(crate) fn new(own: Box<dyn EvictionPolicy>) -> Self {
        Self { own, probation: None }
    }

    pub(crate) fn allow_probation(&mut self, order: Box<dyn EvictionPolicy>) {
        let (members, chunks, bytes, due, expected) = Default::default();
        self.probation =
            Some(Probation { order, members, chunks, bytes, due, limit: u64::MAX, expected });
    }

    /// Says which chunk, if any, is to go on probation when it is inserted.
    pub(crate) fn expect(&mut self, key: Option<Key>) {
        self.probation.iter_mut().for_each(|probation| probation.expected = key);
    }

    pub(crate) fn is_on_probation(&self, id: ChunkId) -> bool {
        self.probation.as_ref().is_some_and(|probation| probation.has(id))
    }

    /// The chunk to give up next, in a tier of `limit` bytes.
    pub(crate) fn victim_within(
        &mut self,
        limit: u64,
        evictable: &dyn Fn(ChunkId) -> bool,
        now: Duration,
    ) -> Option<ChunkId> {
        let Some(probation) = &mut self.probation else { return self.own.victim(evictable, now) };
        probation.limit = limit;
        let is_due = probation.bytes > limit - limit / KEPT_PART
            || probation.due * probation.chunks as f64 >= probation.bytes.max(1) as f64;
        let (first, second) = match is_due {
            true => (&mut probation.order, &mut self.own),
            false => (&mut self.own, &mut probation.order),
        };
        first.victim(evictable, now).or_else(|| second.victim(evictable, now))
    }

    /// Calls `tell` for each order, with those of the chunks that it has.
    fn tell(&mut self, chain: &[ChunkId], tell: impl Fn(&mut dyn EvictionPolicy, &[ChunkId])) {
        let Some(probation) = &mut self.probation else { return tell(&mut *self.own, chain) };
        let (members, others): (Vec<ChunkId>, Vec<_>) =
            chain.iter().partition(|id| probation.has(**id));
        for (policy, ids) in [(&mut probation.order, members), (&mut self.own, others)] {
            if !ids.is_empty() {
                tell(&mut **policy, &ids);
            }
        }
    }
}

impl Probation {
    fn has(&self, id: ChunkId) -> bool {
        self.members[id.0] > 0
    }
}

impl EvictionPolicy for Policies {
    fn look_up(&mut self, keys: &[Key], now: Duration) {
        self.own.look_up(keys, now);
        self.probation.iter_mut().for_each(|probation| probation.order.look_up(keys, now));
    }

    fn store(&mut self, keys: &[Key], now: Duration) {
        self.own.store(keys, now);
        self.probation.iter_mut().for_each(|probation| probation.order.store(keys, now));
    }

    fn complete(&mut self, request: &Completion, now: Duration) {
        self.own.complete(request, now);
        self.probation.iter_mut().for_each(|probation| probation.order.complete(request, now));
    }

    fn save(&self) -> Option<Vec<u8>> {
        self.own.save()
    }

    fn insert(&mut self, chunk: &Candidate, now: Duration) {
        let Some(probation) = &mut self.probation else { return self.own.insert(chunk, now) };
        let (mut chunk, is_member) = (*chunk, probation.expected.take() == Some(chunk.key));
        // Neither order knows the other's chunks.
        if matches!(chunk.parent, Parent::Held(parent) if probation.has(parent) != is_member) {
            chunk.parent = Parent::None;
        }
        let turnover = chunk.bytes as f64 / probation.limit.max(1) as f64;
        probation.due += probation.bytes as f64 * turnover / TURNOVERS;
        if !is_member {
            return self.own.insert(&chunk, now);
        }
        probation.members[chunk.id.0] = chunk.bytes;
        probation.chunks += 1;
        probation.bytes += chunk.bytes;
        probation.order.insert(&chunk, now);
    }

    fn restore(&mut self, chunk: &Candidate, now: Duration) {
        self.own.restore(chunk, now);
    }

    fn touch(&mut self, chain: &[ChunkId], now: Duration) {
        self.tell(chain, |policy, ids| policy.touch(ids, now));
    }

    fn extend(&mut self, chain: &[ChunkId], now: Duration) {
        self.tell(chain, |policy, ids| policy.extend(ids, now));
    }

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, now: Duration) -> Option<ChunkId> {
        self.victim_within(u64::MAX, evictable, now)
    }

    fn remove(&mut self, id: ChunkId, reason: Reason, now: Duration) {
        let Some(probation) = self.probation.as_mut().filter(|it| it.has(id)) else {
            return self.own.remove(id, reason, now);
        };
        let bytes = std::mem::take(&mut probation.members[id.0]);
        (probation.chunks, probation.bytes) = (probation.chunks - 1, probation.bytes - bytes);
        probation.due = (probation.due - bytes as f64).max(0.0);
        probation.order.remove(id, reason, now);
    }
}
