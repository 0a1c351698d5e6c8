//! All that the tiers held at one moment, taken without stopping the cache.
//!
//! The index is read in strides, and changes between them. What the journal says of a chunk in the
//! meantime overrules what a stride saw of it, so the result is exact as of the last stride.

use std::collections::HashMap;

use crate::{hub::Hub, state::Holding};

/// How many chunks are looked at in one hold of the lock.
const STRIDE: usize = 1024;

pub(super) struct Snapshot {
    /// The number of the last change that it includes.
    pub(super) sequence: u64,
    pub(super) holdings: Vec<Holding>,
}

impl Snapshot {
    /// It blocks, and fails if the journal was overrun between two strides, as a clear may do. The
    /// caller must have joined the journal.
    pub(super) fn take(hub: &Hub) -> Option<Self> {
        let mut sequence = hub.state.lock().journal.sequence();
        let (mut holdings, mut changed, mut next) = (Vec::new(), HashMap::new(), Some(0));
        while let Some(first) = next {
            let state = hub.state.lock();
            let changes: Vec<_> = state.journal.after(sequence)?.collect();
            sequence = state.journal.sequence();
            let stride: Vec<_> = state.index.chunks_from(first).take(STRIDE).collect();
            drop(state);

            next = stride.get(STRIDE - 1).map(|(id, ..)| id + 1);
            for (_, key, holders, len) in stride {
                holdings.extend(holders.iter().map(|tier| Holding { tier: tier as u8, key, len }));
            }
            for (holding, removal) in changes {
                changed.insert((holding.tier, holding.key), removal.is_none().then_some(holding));
            }
        }
        holdings.retain(|holding| !changed.contains_key(&(holding.tier, holding.key)));
        holdings.extend(changed.into_values().flatten());
        Some(Self { sequence, holdings })
    }
}
