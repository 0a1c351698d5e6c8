//! What each tenant has of a tier, against its share.

use std::collections::{BTreeMap, HashMap};

pub(crate) struct Shares {
    each: u64,
    named: BTreeMap<u32, u64>,
    used: HashMap<u32, u64>,
    /// How many tenants have more than their share.
    over: usize,
}

impl Shares {
    pub(crate) fn new((each, named): (u64, BTreeMap<u32, u64>)) -> Self {
        Self { each, named, used: HashMap::new(), over: 0 }
    }

    pub(super) fn add(&mut self, tenant: u32, bytes: i64) {
        self.over -= usize::from(self.is_over(tenant));
        match self.used(tenant).saturating_add_signed(bytes) {
            0 => self.used.remove(&tenant),
            used => self.used.insert(tenant, used),
        };
        self.over += usize::from(self.is_over(tenant));
    }

    pub(super) fn is_anyone_over(&self) -> bool {
        self.over > 0
    }

    /// Whether `tenant` can give up `bytes` for a chunk of the `newcomer`'s, and keep its share.
    pub(super) fn can_spare(&self, tenant: u32, bytes: u64, newcomer: Option<u32>) -> bool {
        match newcomer == Some(tenant) {
            true => self.is_over(tenant),
            false => self.used(tenant).saturating_sub(bytes) >= self.share(tenant),
        }
    }

    /// Whether `tenant` must give way when nobody can spare anything. Only the shares of those
    /// that are named are sure to fit.
    pub(super) fn must_give_way(&self, tenant: u32, newcomer: Option<u32>) -> bool {
        newcomer == Some(tenant) || !self.named.contains_key(&tenant)
    }

    fn is_over(&self, tenant: u32) -> bool {
        self.used(tenant) > self.share(tenant)
    }

    fn used(&self, tenant: u32) -> u64 {
        self.used.get(&tenant).copied().unwrap_or(0)
    }

    fn share(&self, tenant: u32) -> u64 {
        self.named.get(&tenant).copied().unwrap_or(self.each)
    }
}
