//! What a tier gives up next: its policy's choice, among what leases and quotas leave it.

use kvrack_backend::{ChunkId, Key};

use super::{Index, Kind, Shelf};
use crate::state::Shares;

impl Index {
    /// What the tier's policy gives up next: the `newcomer`, or a chunk that is `allowed` and has
    /// no lease, within the quotas. Any other answer is passed over, since a policy can be anyone's.
    pub(crate) fn victim(
        &mut self,
        tier: usize,
        newcomer: Option<&Key>,
        allowed: impl Fn(&Key) -> bool,
    ) -> Option<Key> {
        self.expire_leases();
        let evictable_key = |id: ChunkId| {
            let (key, entry) = self.entries.at(id.0)?;
            let key = Key::new(*key);
            let free = newcomer == Some(&key) || (entry.leases == 0 && allowed(&key));
            (free && entry.holders.contains(tier)).then_some(key)
        };
        let Shelf { policy, shares, footprint, .. } = &mut self.shelves[tier];
        let mut among = |is_open: &dyn Fn(&Kind) -> bool| {
            let key = |id: ChunkId| {
                evictable_key(id).filter(|_| {
                    self.entries.at(id.0).is_some_and(|(_, entry)| is_open(&self.kinds[entry.kind]))
                })
            };
            key(policy.victim(&|id| key(id).is_some(), self.clock.now())?)
        };
        let Some(shares) = shares else { return among(&|_| true) };
        let newcomer = newcomer.and_then(|key| self.entries.get(key.as_bytes()));
        let newcomer = newcomer.map(|entry| self.kinds[entry.kind].tenant);
        let spare = shares
            .can_anyone_spare(newcomer)
            .then(|| among(&|it| shares.can_spare(it.tenant, it.bytes(footprint), newcomer)));
        spare.flatten().or_else(|| among(&|it| shares.must_give_way(it.tenant, newcomer)))
    }

    /// What a shrinking tier gives up next. Tenants that are each less than a chunk above their
    /// shares can overfill it together, and then the capacity comes before the quotas.
    pub(crate) fn surplus(&mut self, tier: usize) -> Option<Key> {
        self.victim(tier, None, |_| true).or_else(|| {
            let shares = self.shelves[tier].shares.take_if(|it| !it.can_anyone_spare(None))?;
            let victim = self.victim(tier, None, |_| true);
            self.shelves[tier].shares = Some(shares);
            victim
        })
    }

    /// Whether a lease or a quota keeps a chunk in a tier.
    pub(crate) fn is_protected(&self, tier: usize, key: &Key) -> bool {
        let Some(entry) = self.entries.get(key.as_bytes()) else { return false };
        let Shelf { shares, footprint, .. } = &self.shelves[tier];
        let kind = &self.kinds[entry.kind];
        let may_go = |shares: &Shares| {
            shares.can_spare(kind.tenant, kind.bytes(footprint), None)
                || shares.must_give_way(kind.tenant, None)
        };
        entry.leases > 0 || !shares.as_ref().is_none_or(may_go)
    }
}
