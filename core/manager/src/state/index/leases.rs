//! Lookups and claims, and the leases that keep what they found.

use kvrack_backend::{ChunkId, Key};
use tokio::time::Instant;

use super::Index;
use crate::{
    Chain,
    service::LEASE_TIME,
    state::{TierSet, prefix::longest_prefix},
};

/// Names a lease. Later ones have later deadlines, so they expire in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaseId(Instant, u64);

impl Index {
    /// Leases what the longest servable prefix of `chain` needs from the `usable` tiers, and gives
    /// the prefix's length.
    pub(crate) fn lookup(&mut self, chain: &Chain, usable: TierSet) -> (Option<LeaseId>, usize) {
        self.expire_leases();
        let (hit, ids) = longest_prefix(chain, |key| self.leasable(key, usable));
        let now = self.clock.now();
        self.shelves.iter_mut().for_each(|shelf| shelf.policy.look_up(chain.keys(), now));
        self.tell_policies(&ids, |policy, chain, now| policy.touch(chain, now));
        (self.lease(ids), hit)
    }

    /// The length that a [`lookup`](Self::lookup) would find.
    pub(crate) fn peek(&self, chain: &Chain, usable: TierSet) -> usize {
        longest_prefix(chain, |key| self.leasable(key, usable)).0
    }

    /// Leases the leading `keys` that the `usable` tiers hold, and says how many those are.
    pub(crate) fn claim(&mut self, keys: &[Key], usable: TierSet) -> (Option<LeaseId>, usize) {
        self.expire_leases();
        let ids: Vec<_> = keys.iter().map_while(|key| self.leasable(key, usable)).collect();
        let count = ids.len();
        (self.lease(ids), count)
    }

    fn leasable(&self, key: &Key, usable: TierSet) -> Option<ChunkId> {
        let id = self.entries.id(key.as_bytes())?;
        let (_, entry) = self.entries.at(id)?;
        let is_overdue = |tier: &usize| {
            let deadlines = self.shelves[*tier].deadlines.as_ref();
            deadlines.is_some_and(|it| it.is_overdue(ChunkId(id), self.clock.now()))
        };
        let overdue = (entry.holders & self.with_ttl).iter().filter(is_overdue).collect();
        (!((entry.holders & usable) - overdue).is_empty() && entry.leases < u16::MAX)
            .then_some(ChunkId(id))
    }

    fn lease(&mut self, mut ids: Vec<ChunkId>) -> Option<LeaseId> {
        self.keep_alive(&ids);
        ids.retain(|id| {
            let entry = self.entries.at_mut(id.0).filter(|entry| entry.leases < u16::MAX);
            entry.map(|entry| entry.leases += 1).is_some()
        });
        self.leases_given += 1;
        let lease =
            (!ids.is_empty()).then(|| LeaseId(Instant::now() + LEASE_TIME, self.leases_given))?;
        self.leases.insert(lease, ids);
        Some(lease)
    }

    /// Ends a lease, unless it has ended already.
    pub(crate) fn release(&mut self, lease: LeaseId) {
        for id in self.leases.remove(&lease).unwrap_or_default() {
            if let Some(entry) = self.entries.at_mut(id.0) {
                entry.leases -= 1;
            }
            self.forget_if_unused(id);
        }
    }

    pub(crate) fn leased_keys(&self, lease: LeaseId) -> Vec<Key> {
        let ids = self.leases.get(&lease).into_iter().flatten();
        ids.filter_map(|id| Some(Key::new(*self.entries.at(id.0)?.0))).collect()
    }

    pub(crate) fn is_leased(&self, key: &Key) -> bool {
        self.entries.get(key.as_bytes()).is_some_and(|entry| entry.leases > 0)
    }

    pub(crate) fn live_leases(&mut self) -> usize {
        self.expire_leases();
        self.leases.len()
    }

    pub(super) fn expire_leases(&mut self) {
        while let Some((&lease, _)) = self.leases.first_key_value()
            && lease.0 <= Instant::now()
        {
            self.release(lease);
        }
    }
}
