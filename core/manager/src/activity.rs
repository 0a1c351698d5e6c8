//! How many tokens each model and each tenant has asked for and got.

use std::collections::BTreeMap;

use kvrack_chunk::Owner;
use serde::{Deserialize, Serialize};

/// Past so many models or tenants, the half that has been idle for longest is forgotten.
const MAX_COUNTED: usize = 1024;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tokens {
    pub(crate) looked_up: u64,
    pub(crate) hit: u64,
    pub(crate) loaded: u64,
}

/// By id, each with the number of the change that last touched it.
pub(crate) type Counts = BTreeMap<u64, (u64, Tokens)>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Activity {
    pub(crate) models: Counts,
    pub(crate) tenants: Counts,
    changes: u64,
}

impl Activity {
    pub(crate) fn add(&mut self, owner: Owner, more: Tokens) {
        self.changes += 1;
        for (counts, id) in [(&mut self.models, owner.model), (&mut self.tenants, owner.tenant)] {
            let (changed, tokens) = counts.entry(id).or_default();
            *changed = self.changes;
            tokens.looked_up += more.looked_up;
            tokens.hit += more.hit;
            tokens.loaded = tokens.loaded.saturating_add(more.loaded);
            if counts.len() > MAX_COUNTED {
                let mut times: Vec<_> = counts.values().map(|(changed, _)| *changed).collect();
                let median = *times.select_nth_unstable(MAX_COUNTED / 2).1;
                counts.retain(|_, (changed, _)| *changed > median);
            }
        }
    }
}
