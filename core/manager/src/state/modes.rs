//! The write modes: which tiers are offered a chunk, and what a tier hands down to the next.

use std::{iter, sync::Arc};

use kvrack_backend::{Key, Reason};

use super::{State, TierSet};
use crate::{chunk::Chunk, config::WriteMode};

impl State {
    /// The tiers whose mode lets them have a chunk, when those that are `able` can take it.
    pub(crate) fn offered(&self, able: TierSet, is_reused: impl Fn(usize) -> bool) -> TierSet {
        let mut is_passed_on = false;
        let is_offered = |tier: &usize| {
            let is_offered = match self.tiers[*tier].write {
                WriteMode::Always => true,
                WriteMode::OnEvict => is_passed_on,
                WriteMode::OnReuse => is_reused(*tier),
            };
            is_passed_on = is_offered && !able.contains(*tier);
            is_offered
        };
        (0..self.tiers.len()).filter(is_offered).collect()
    }

    /// Whether a chunk has been stored before, and the tiers above `tier` no longer have it.
    pub(crate) fn has_come_back(&self, tier: usize, key: &Key) -> bool {
        self.lanes[tier].seen.as_ref().is_some_and(|seen| seen.contains(key))
            && (self.index.holders(key) & self.ready & TierSet::above(tier)).is_empty()
    }

    /// A store has had these chunks, each of `len` bytes.
    pub(crate) fn saw(&mut self, keys: &[Key], len: usize) {
        for seen in self.lanes.iter_mut().filter_map(|lane| lane.seen.as_mut()) {
            keys.iter().for_each(|key| seen.add(key, len));
        }
    }

    /// The tiers below `tier` that write on reuse.
    pub(crate) fn reusers_below(&self, tier: usize) -> TierSet {
        let below = tier + 1..self.tiers.len();
        below.filter(|it| self.tiers[*it].write == WriteMode::OnReuse).collect()
    }

    /// Those of them that lack a chunk.
    pub(crate) fn awaiting_reuse(&self, tier: usize, key: &Key) -> TierSet {
        let reusers = self.reusers_below(tier);
        if reusers.is_empty() { reusers } else { reusers - self.index.holders(key) }
    }

    /// The tier that takes what `tier` gives up.
    pub(crate) fn heir(&self, tier: usize) -> Option<usize> {
        (self.tiers.get(tier + 1)?.write == WriteMode::OnEvict).then_some(tier + 1)
    }

    /// Its heir, that one's heir, and so on.
    pub(crate) fn heirs(&self, tier: usize) -> TierSet {
        iter::successors(self.heir(tier), |tier| self.heir(*tier)).collect()
    }

    /// A chunk of a tier that has an heir, with the header that it came with, unless its time to
    /// live has run out.
    pub(crate) fn heirloom(&self, tier: usize, key: &Key) -> Option<Arc<Chunk>> {
        let lane = &self.lanes[tier];
        let meta =
            lane.metas.get(key.as_bytes()).filter(|_| !self.index.is_overdue(tier, key))?.clone();
        let queued = lane.queue.unwritten(key).map(|chunk| chunk.payload.clone());
        Some(Chunk::pooled(meta, queued.or_else(|| self.tiers[tier].backend.peek(key))?))
    }

    /// Evicts a chunk, and gives its length if it was there.
    pub(crate) fn give_up(&mut self, tier: usize, key: Key, open: TierSet) -> Option<usize> {
        // In this order it keeps its id, by which the heir's policy knows its children's parent.
        if let Some(chunk) = self.heirloom(tier, &key) {
            self.hand_down(tier, &chunk, open);
        }
        self.discard(tier, key, Reason::Evicted)
    }

    /// Offers a chunk that `tier` does not keep to the first of its heirs that can take it.
    pub(crate) fn hand_down(&mut self, tier: usize, chunk: &Arc<Chunk>, open: TierSet) {
        for heir in self.heirs(tier).iter() {
            if self.offer(heir, chunk, open).is_some() {
                break;
            }
        }
    }

    /// As [`admit`](Self::admit), or else `None` and a dropped write if the tier is in no state to.
    pub(crate) fn offer(&mut self, tier: usize, chunk: &Arc<Chunk>, open: TierSet) -> Option<bool> {
        let has_it = self.index.holders(&chunk.meta.key).contains(tier);
        if has_it || (open.contains(tier) && self.can_take(tier, &chunk.meta)) {
            return Some(self.admit(tier, chunk, open));
        }
        self.lanes[tier].totals.dropped_writes += 1;
        None
    }
}
