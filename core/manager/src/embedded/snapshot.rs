//! All that the tiers held at one moment, taken without stopping the cache.
//!
//! The index is read in strides, and changes between them. What the journal says of a chunk in the
//! meantime overrules what a stride saw of it, so the result is exact as of the last stride.

use std::collections::HashMap;

use crate::{
    hub::Hub,
    state::{Holding, STRIDE},
};

pub(super) struct Snapshot {
    /// The number of the last change that it includes.
    pub(super) sequence: u64,
    pub(super) holdings: Vec<Holding>,
}

impl Snapshot {
    /// It blocks, and calls `pause` outside the lock after each stride. It fails if the journal is
    /// overrun between two, as a clear may do. The caller must have joined the journal.
    pub(super) fn take(hub: &Hub, mut pause: impl FnMut()) -> Option<Self> {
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
            pause();
        }
        holdings.retain(|holding| !changed.contains_key(&(holding.tier, holding.key)));
        holdings.extend(changed.into_values().flatten());
        Some(Self { sequence, holdings })
    }
}

#[cfg(test)]
mod tests {
    use kvrack_backend::{Change, Key, Reason};
    use kvrack_mock::Mock;
    use serde_json::json;

    use super::*;
    use crate::{Config, Manager, Namespace, chunk::Meta, service};

    #[tokio::test]
    async fn it_is_exact_whatever_changes_between_strides_and_fails_if_it_misses_a_change() {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({"state_dir": folder.path(), "tiers": [{"type": "a"}, {"type": "a"}]});
        let builder = Manager::builder(Config::from_value(config).unwrap());
        let manager = builder.backend(Mock::new("a")).open().await.unwrap();
        let feed = service::of(&manager).follow(true).unwrap();
        let hub = &feed.hub;

        let namespace = Namespace::builder("m").chunk_tokens(1).build().unwrap();
        let chain = namespace.chain(&[0; 6 * STRIDE]).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut churn = || {
            let mut state = hub.state.lock();
            for _ in 0..chain.len() {
                let (tier, at) = (random.usize(..2), random.usize(..chain.len()));
                if state.discard(tier, chain.keys()[at], Reason::Missing).is_none() {
                    state.learn(tier, &Meta::of(&chain, at, 0, 1));
                }
            }
        };
        churn();
        let mut moments = HashMap::new();
        let snapshot = Snapshot::take(hub, || {
            let held =
                [0, 1].map(|tier| hub.chunks_in(tier).map(|(key, _)| key).collect::<Vec<_>>());
            moments.insert(hub.state.lock().journal.sequence(), held);
            churn();
        });
        let Snapshot { sequence, holdings } = snapshot.unwrap();
        assert!(moments.len() > 3);
        for (tier, mut expected) in (0..).zip(moments.remove(&sequence).unwrap()) {
            let held = holdings.iter().filter(|holding| holding.tier == tier);
            let mut held: Vec<_> = held.map(|holding| holding.key).collect();
            held.sort();
            expected.sort();
            assert!(held == expected);
        }

        let store = |_| hub.state.lock().emit(Change::Stored, 0, Key::new([0; 32]), 1);
        assert!(Snapshot::take(hub, || (0..70_000).for_each(store)).is_none());
    }
}
