//! How full one tier is, and the books that its options call for.

use std::collections::{BTreeMap, BTreeSet};

use kvrack_backend::{EvictionPolicy, Footprint};

use super::ttl::Deadlines;
use crate::{config::WriteMode, state::Shares, tier::Tier};

/// One tier's part of the index.
pub(crate) struct Shelf {
    pub(super) policy: Box<dyn EvictionPolicy>,
    pub(super) footprint: Footprint,
    /// The tier's capacity, or what it holds if a shrink has left that above it.
    pub(crate) limit: u64,
    pub(super) shares: Option<Shares>,
    pub(super) deadlines: Option<Deadlines>,
    /// The model, the tenant and the id of each chunk, if the tier can be listed.
    pub(super) by_owner: Option<BTreeSet<(u32, u32, u32)>>,
    /// Whether a chunk may come before its parent, which a faster tier still holds.
    pub(super) writes_late: bool,
    pub(crate) used: u64,
    pub(crate) chunks: u64,
}

impl Shelf {
    pub(crate) fn new(
        tier: &Tier,
        policy: Box<dyn EvictionPolicy>,
        shares: Option<Shares>,
    ) -> Self {
        let (footprint, limit) = (tier.info.footprint, tier.capacity());
        let (deadlines, writes_late) =
            (tier.ttl.map(Deadlines::new), tier.write != WriteMode::Always);
        Self {
            policy,
            footprint,
            limit,
            shares,
            deadlines,
            by_owner: tier.can_be_listed().then(BTreeSet::new),
            writes_late,
            used: footprint.fixed,
            chunks: 0,
        }
    }

    pub(crate) fn is_overfull(&self) -> bool {
        self.used > self.limit
    }

    /// The limit stops at what it holds, so that no store has to do the evicting for a shrink.
    pub(crate) fn resize(&mut self, capacity: u64, shares: Option<(u64, BTreeMap<u32, u64>)>) {
        self.limit = capacity.max(self.used);
        if let Some((old, new)) = self.shares.as_mut().zip(shares) {
            old.resize(new, capacity);
        }
    }
}
