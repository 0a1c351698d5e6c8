//! What follows from the tiers' capacities, and eviction down to a smaller one.

use kvrack_backend::Result;

use super::{STRIDE, State, TierSet};
use crate::config::WriteMode;

impl State {
    /// Gives a tier a new capacity. What it holds beyond that stays until it is [shed](Self::shed).
    pub(crate) fn set_capacity(&mut self, tier: usize, capacity: u64, window: u64) -> Result<()> {
        let quotas = self.tiers[tier].quotas.as_ref();
        let shares = quotas.map(|quotas| quotas.resolve(capacity)).transpose()?;
        self.tiers[tier].set_capacity(capacity);
        self.index.shelves[tier].resize(capacity, shares);
        self.fit_lanes(window);
        Ok(())
    }

    /// Sets the bounds that depend on the capacities.
    pub(crate) fn fit_lanes(&mut self, window: u64) {
        let (pooled, lower): (Vec<_>, Vec<_>) =
            self.tiers.iter().partition(|tier| tier.keeps_pool_buffers());
        let cached: u64 = pooled.iter().map(|tier| tier.capacity()).sum();
        let queues = lower.iter().filter(|tier| !tier.read_only).count().max(1) as u64;
        let mut span = 0_u64;
        for (lane, tier) in self.lanes.iter_mut().zip(&*self.tiers) {
            // A queued chunk that RAM caches anyway takes no more of the pool, so a large RAM tier
            // can absorb a long prompt. A tier that hangs can cost it a quarter of its capacity at
            // most. What RAM has given up has only the staging area to wait in.
            let in_ram = if tier.write == WriteMode::OnEvict { 0 } else { cached / 4 };
            lane.queue_limit = (window + in_ram) / queues;
            // A key must be remembered while the faster tiers hold its chunk, and then for as long
            // as this one would have.
            span = span.saturating_add(tier.capacity());
            lane.seen.iter_mut().for_each(|seen| seen.span = span);
        }
    }

    /// Evicts some of what a tier holds beyond its capacity, up to about `bytes`, and says how many
    /// chunks that was. All of it is handed down, so the caller lets the heirs catch up.
    pub(crate) fn shed(&mut self, tier: usize, bytes: u64) -> u64 {
        let (capacity, open) = (self.tiers[tier].capacity(), TierSet::above(self.tiers.len()));
        let (before, mut freed) = (self.index.shelves[tier].chunks, 0);
        for _ in 0..STRIDE {
            if freed >= bytes || self.index.shelves[tier].used <= capacity {
                break;
            }
            let Some(victim) = self.index.surplus(tier) else { break };
            freed += self.evict_ranks(tier, self.index.siblings(victim), open) as u64;
        }
        self.index.shelves[tier].resize(capacity, None);
        before - self.index.shelves[tier].chunks
    }

    /// What a tier may still hold beyond its capacity, since it could not be shed yet.
    pub(crate) fn excess(&self, tier: usize) -> u64 {
        self.index.shelves[tier].limit.saturating_sub(self.tiers[tier].capacity())
    }
}
