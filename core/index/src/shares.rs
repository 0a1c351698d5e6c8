//! What each tenant has of a tier, against its share.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

/// The bytes that each tenant is sure of, and those of the tenants that are named.
pub type Quotas = (u64, BTreeMap<u32, u64>);

#[derive(Clone, Copy, Default)]
struct Usage {
    bytes: u64,
    /// Its largest chunk, with all ranks, since it last held nothing.
    largest: u64,
}

pub(crate) struct Shares {
    each: u64,
    named: BTreeMap<u32, u64>,
    capacity: u64,
    usages: HashMap<u32, Usage>,
    /// The sum of the shares of the tenants that hold anything.
    promised: u128,
    /// How many tenants can spare any chunk of theirs.
    sparing: usize,
}

impl Shares {
    pub(crate) fn new((each, named): Quotas, capacity: u64) -> Self {
        Self { each, named, capacity, usages: HashMap::new(), promised: 0, sparing: 0 }
    }

    /// Takes the shares of a new capacity, and keeps what everyone holds.
    pub(crate) fn resize(&mut self, shares: Quotas, capacity: u64) {
        for (tenant, usage) in mem::replace(self, Self::new(shares, capacity)).usages {
            self.change(tenant, |_| usage);
        }
    }

    /// Counts one rank of a chunk that has `ranks`.
    pub(crate) fn add(&mut self, tenant: u32, bytes: u64, ranks: u64) {
        self.change(tenant, |old| Usage {
            bytes: old.bytes + bytes,
            largest: old.largest.max(bytes * ranks),
        });
    }

    pub(crate) fn remove(&mut self, tenant: u32, bytes: u64) {
        self.change(tenant, |old| Usage { bytes: old.bytes.saturating_sub(bytes), ..old });
    }

    /// Whether to look for a chunk that can be spared. A search in vain covers the whole tier, so
    /// a tenant that is less than a chunk above its share does not count.
    pub(crate) fn can_anyone_spare(&self, newcomer: Option<u32>) -> bool {
        self.sparing > 0 || newcomer.is_some_and(|tenant| self.is_over(tenant))
    }

    /// Whether `tenant` can give up `bytes` for a chunk of the `newcomer`'s, and keep its share.
    pub(crate) fn can_spare(&self, tenant: u32, bytes: u64, newcomer: Option<u32>) -> bool {
        match newcomer == Some(tenant) {
            true => self.is_over(tenant),
            false => self.used(tenant).saturating_sub(bytes) >= self.share(tenant),
        }
    }

    /// Whether `tenant` must give way when nobody can spare anything. Only the shares of those
    /// that are named are sure to fit, and the others hold for as long as they do.
    pub(crate) fn must_give_way(&self, tenant: u32, newcomer: Option<u32>) -> bool {
        let is_overbooked = self.promised > self.capacity.into();
        newcomer == Some(tenant) || (is_overbooked && !self.named.contains_key(&tenant))
    }

    fn change(&mut self, tenant: u32, change: impl FnOnce(Usage) -> Usage) {
        let share = self.share(tenant);
        let spares = |it: Usage| usize::from(it.bytes.saturating_sub(it.largest) >= share);
        let old = self.usages.remove(&tenant);
        if let Some(old) = old {
            self.promised -= u128::from(share);
            self.sparing -= spares(old);
        }
        let new = change(old.unwrap_or_default());
        if new.bytes > 0 {
            self.promised += u128::from(share);
            self.sparing += spares(new);
            self.usages.insert(tenant, new);
        }
    }

    fn is_over(&self, tenant: u32) -> bool {
        self.used(tenant) > self.share(tenant)
    }

    fn used(&self, tenant: u32) -> u64 {
        self.usages.get(&tenant).map_or(0, |usage| usage.bytes)
    }

    fn share(&self, tenant: u32) -> u64 {
        self.named.get(&tenant).copied().unwrap_or(self.each)
    }
}
