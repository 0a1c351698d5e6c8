//! All that the tiers held at one moment, taken without stopping the cache.
//!
//! The index is read in batches, and changes between them. What the events say of a chunk in the
//! meantime overrules what a batch saw of it, so the result is exact as of the last event.

use std::collections::HashMap;

use kvrack_backend::Change;

use crate::{
    events::{Holding, Position},
    hub::Hub,
};

pub(super) struct Snapshot {
    /// Just after the last change that it includes.
    pub(super) position: Position,
    pub(super) holdings: Vec<Holding>,
}

impl Snapshot {
    /// It blocks, and calls `pause` outside the lock after each batch. It fails if it loses events
    /// between two, as a clear may make it. The caller must have joined the readers of events.
    pub(super) fn take(hub: &Hub, mut pause: impl FnMut()) -> Option<Self> {
        let events = hub.state.lock().events.clone();
        let (mut position, mut holdings, mut changed) = (events.end(), Vec::new(), HashMap::new());
        for batch in hub.walk(|state, id| {
            Some((state.index.entries().key(id)?, state.index.entries().rank(id)))
        }) {
            for (key, rank) in batch {
                let len = rank.bytes() as u32;
                holdings.extend(rank.holders().iter().map(|tier| Holding {
                    tier: tier as u8,
                    key,
                    len,
                }));
            }
            let end = events.end().changes;
            while position.changes < end {
                for (change, it) in events.changes(&mut position)? {
                    changed.insert((it.tier, it.key), (change == Change::Stored).then_some(it));
                }
            }
            pause();
        }
        holdings.retain(|holding| !changed.contains_key(&(holding.tier, holding.key)));
        holdings.extend(changed.into_values().flatten());
        Some(Self { position, holdings })
    }
}

#[cfg(test)]
mod tests {
    use kvrack_backend::{Key, Reason};
    use kvrack_chunk::{Meta, Origin, Stored};
    use kvrack_mock::Mock;
    use serde_json::json;

    use super::*;
    use crate::{Config, Manager, Namespace, service, state::BATCH};

    #[tokio::test]
    async fn it_is_exact_whatever_changes_between_batches_and_fails_if_it_misses_a_change() {
        let folder = tempfile::tempdir().unwrap();
        let config = json!({"state_dir": folder.path(), "tiers": [{"type": "a"}, {"type": "a"}]});
        let builder = Manager::builder(Config::from_value(config).unwrap());
        let manager = builder.backend(Mock::new("a")).open().await.unwrap();
        let feed = service::of(&manager).follow(true).unwrap();
        let hub = &feed.hub;

        let namespace = Namespace::builder("m").chunk_tokens(1).build().unwrap();
        let chain = namespace.chain(&[0; 6 * BATCH]).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut churn = || {
            let mut state = hub.state.lock();
            for _ in 0..chain.len() {
                let (tier, at) = (random.usize(..2), random.usize(..chain.len()));
                if !state.enter(
                    tier,
                    &Meta::of(&chain, at, Origin::default(), 1),
                    Stored::default(),
                    None,
                ) {
                    state.discard(tier, &chain.keys()[at], Reason::Missing);
                }
            }
        };
        churn();
        let mut moments = HashMap::new();
        let snapshot = Snapshot::take(hub, || {
            let held =
                [0, 1].map(|tier| hub.records_in(tier).map(|meta| meta.key).collect::<Vec<_>>());
            moments.insert(hub.state.lock().events.end().changes, held);
            churn();
        });
        let Snapshot { position, holdings } = snapshot.unwrap();
        assert!(moments.len() > 3);
        for (tier, mut expected) in (0..).zip(moments.remove(&position.changes).unwrap()) {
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
