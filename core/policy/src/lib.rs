//! The eviction policies that come with kvrack, and the choice of what a write budget is spent on.
#![forbid(unsafe_code)]

mod budget;
mod learned;
mod lfu;
mod lineage;
mod list;
mod none;
mod ordered;
mod simulation;

use std::sync::Arc;

use kvrack_backend::EvictionPolicy;

pub use self::{
    budget::{Credit, Offer, Request, WriteBudget},
    simulation::{Simulation, TOKEN_TIME, policies},
};
use self::{
    learned::Learned,
    lfu::Lfu,
    ordered::{Order, Ordered},
};

/// Makes a policy for one tier.
pub type MakePolicy = Arc<dyn Fn() -> Box<dyn EvictionPolicy> + Send + Sync>;

/// The policy of a tier that names none.
pub const DEFAULT: &str = "learned";

/// For a shared tier, which evicts by itself.
pub fn none() -> MakePolicy {
    Arc::new(|| Box::new(none::NoPolicy))
}

/// Each by its name.
pub fn built_in() -> Vec<(String, MakePolicy)> {
    let ordered = |order| -> MakePolicy { Arc::new(move || Box::new(Ordered::new(order))) };
    vec![
        ("learned".into(), Arc::new(|| Box::new(Learned::default()))),
        ("lru".into(), ordered(Order::Lru)),
        ("fifo".into(), ordered(Order::Fifo)),
        ("lfu".into(), Arc::new(|| Box::new(Lfu::default()))),
        ("mru".into(), ordered(Order::Mru)),
    ]
}

#[cfg(test)]
mod tests {
    use std::{iter, time::Duration};

    use kvrack_backend::{Candidate, ChunkId, Key, Parent, Reason};

    /// Stores the chain 0-1-2 and then 3 and 4, uses 3 twice and 0-1 once, and stores 5.
    fn order_of_eviction(name: &str, spared: u32) -> Vec<u32> {
        let (_, make) = super::built_in().into_iter().find(|(known, _)| known == name).unwrap();
        let (mut policy, now) = (make(), Duration::ZERO);
        let candidate = |id| {
            let parent =
                if matches!(id, 1 | 2) { Parent::Held(ChunkId(id - 1)) } else { Parent::None };
            Candidate::new(ChunkId(id), Key::new([id as u8; 32]), parent, 1)
        };
        (0..5).for_each(|id| policy.insert(&candidate(id), now));
        policy.touch(&[ChunkId(3)], now);
        policy.touch(&[ChunkId(3)], now);
        policy.touch(&[ChunkId(0), ChunkId(1)], now);
        policy.insert(&candidate(5), now);
        policy.restore(&candidate(6), now);
        let evict = || {
            let victim = policy.victim(&|id| id.0 != spared, now)?;
            policy.remove(victim, Reason::Evicted, now);
            Some(victim.0)
        };
        iter::from_fn(evict).collect()
    }

    #[test]
    fn each_policy_evicts_in_its_own_order() {
        assert_eq!(order_of_eviction("lru", 9), [6, 2, 4, 3, 1, 0, 5]);
        assert_eq!(order_of_eviction("fifo", 9), [6, 0, 1, 2, 3, 4, 5]);
        assert_eq!(order_of_eviction("lfu", 9), [6, 2, 4, 1, 0, 3, 5]);
        assert_eq!(order_of_eviction("mru", 9), [1, 0, 3, 4, 2, 6, 5]);
    }

    #[test]
    fn no_policy_names_a_chunk_that_is_not_evictable() {
        // `learned` goes round a chunk that it cannot take, and has tests of its own.
        for (name, _) in super::built_in().into_iter().filter(|(name, _)| name != "learned") {
            for spared in 0..7 {
                let mut expected = order_of_eviction(&name, 9);
                expected.retain(|id| *id != spared);
                assert_eq!(order_of_eviction(&name, spared), expected, "{name}");
            }
        }
    }
}
