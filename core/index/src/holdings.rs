//! What each model and each tenant has in this host's own tiers.

use std::collections::BTreeMap;

use kvrack_chunk::Owner;

/// Summed over the tiers, so a chunk that two of them hold counts twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Holding {
    pub bytes: u64,
    pub records: u64,
}

/// By id. Whoever holds nothing has no entry.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Holdings {
    pub models: BTreeMap<u64, Holding>,
    pub tenants: BTreeMap<u64, Holding>,
}

impl Holdings {
    /// A tier's totals have gone from `before` to `after`, by a change to a chunk of `owner`'s.
    pub(crate) fn change(&mut self, owner: Owner, before: Holding, after: Holding) {
        for (all, id) in [(&mut self.models, owner.model), (&mut self.tenants, owner.tenant)] {
            let holding = all.entry(id).or_default();
            holding.bytes = holding.bytes.wrapping_add(after.bytes).wrapping_sub(before.bytes);
            holding.records = holding.records + after.records - before.records;
            if holding.records == 0 {
                all.remove(&id);
            }
        }
    }
}
