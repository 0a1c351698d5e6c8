//! One tenant's flood cannot push another below its share.

use std::time::Duration;

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Reason};
use kvrack_manager::{Chain, Manager, Namespace};
use serde_json::{Value, json};

use crate::rig::*;

pub(crate) fn of(salt: &str, prompt: u32, chunks: usize) -> Chain {
    chain_in(
        &Namespace::builder("model").salt(salt).chunk_tokens(1).build().unwrap(),
        prompt,
        chunks,
    )
}

fn tier_with(policy: &str, quotas: Value) -> Value {
    with(with(slow(100 * PAGE), "eviction", json!(policy)), "quotas", quotas)
}

async fn flood(manager: &Manager, salt: &str) {
    for prompt in 100..200 {
        put(manager, &of(salt, prompt, 7), PAGE).await;
        hits(manager, &of(salt, prompt, 7)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_leaves_each_tenant_the_head_of_its_prompt_also_after_a_restart() {
    let quotas = json!({"each": "10%", "tenants": [{"salt": "a", "share": bytes(30 * PAGE)}]});
    for policy in ["lru", "learned"] {
        let (rig, tiers) = (Rig::new(), [tier_with(policy, quotas.clone())]);
        let mut manager = rig.open(&tiers).await;
        // Room that nobody else wants is anyone's.
        for salt in ["a", "b"] {
            assert_eq!(put(&manager, &of(salt, 1, 50), PAGE).await, 50);
        }
        for _ in 0..2 {
            flood(&manager, "c").await;
            assert_eq!(tier(&manager, "slow").chunks, 100);
            manager.close().await.unwrap();
            manager = rig.open(&tiers).await;
        }
        let left = [
            get(&manager, &of("a", 1, 50), PAGE).await,
            get(&manager, &of("b", 1, 50), PAGE).await,
        ];
        assert_eq!(left, [30, 10], "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn more_tenants_than_shares_take_turns_and_spare_those_that_are_named() {
    let quotas = json!({"each": "30%", "tenants": [{"salt": "", "share": "20%"}]});
    let manager = Rig::new().open(&[tier_with("lru", quotas)]).await;
    put(&manager, &of("", 1, 20), PAGE).await;
    for salt in ["a", "b", "c", "d", "e", "f"] {
        assert_eq!(put(&manager, &of(salt, 1, 20), PAGE).await, 20);
    }
    for (salt, left) in [("", 20), ("a", 0), ("b", 0), ("c", 20), ("f", 20)] {
        assert_eq!(hits(&manager, &of(salt, 1, 20)).await, left, "{salt:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn shares_that_fit_hold_while_all_that_could_be_spared_is_leased() {
    let manager = Rig::new().open(&[tier_with("lru", json!({"each": "20%"}))]).await;
    put(&manager, &of("a", 1, 10), PAGE).await;
    put(&manager, &of("flood", 1, 90), PAGE).await;
    let lease = manager.lookup(&of("flood", 1, 90)).await;
    assert_eq!(put(&manager, &of("b", 1, 5), PAGE).await, 0);
    drop(lease);
    assert_eq!(put(&manager, &of("b", 1, 5), PAGE).await, 5);
    assert_eq!(hits(&manager, &of("a", 1, 10)).await, 10);
}

/// Gives up the oldest chunk, and must not be sent on a search in vain.
struct Impatient(Vec<ChunkId>);

impl EvictionPolicy for Impatient {
    fn insert(&mut self, chunk: &Candidate, _: Duration) {
        self.0.push(chunk.id);
    }

    fn touch(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        Some(*self.0.iter().find(|id| evictable(**id)).expect("a search in vain"))
    }

    fn remove(&mut self, id: ChunkId, _: Reason, _: Duration) {
        self.0.retain(|held| *held != id);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_less_than_a_chunk_above_its_share_starts_no_search() {
    let builder = Rig::new().builder(&[tier_with("own", json!({"each": "45.5%"}))]);
    let manager = builder.policy("own", || Box::new(Impatient(Vec::new()))).open().await.unwrap();
    for (salt, chunks) in [("a", 100), ("b", 45), ("c", 20)] {
        assert_eq!(put(&manager, &of(salt, 1, chunks), PAGE).await, chunks);
    }
}

#[test]
fn a_mistake_names_its_key_and_never_a_salt() {
    let tenant = |share: &str| json!({"salt": "s3cret", "share": share});
    let mistakes = [
        (json!({"each": "50%", "tenants": [tenant("60%")]}), "quotas: the shares add up to"),
        (json!({"each": 10}), "quotas.each:"),
        (json!({"tenants": [tenant("120%")]}), "tenants[0].share: write a percentage"),
        (json!({"tenants": [tenant("1%"), tenant("2%")]}), "tenants[1].salt: has a share already"),
        (json!({"tenants": {"s3cret": "1%"}}), "quotas.tenants: write a list"),
    ];
    for (quotas, advice) in mistakes {
        let config =
            kvrack_manager::Config::from_value(json!({"tiers": [tier_with("lru", quotas)]}));
        let checked = config.and_then(|it| Manager::builder(it).backend(Rig::new().slow).check());
        let message = checked.unwrap_err().to_string();
        assert!(message.contains(advice) && !message.contains("s3cret"), "{message}");
    }
}
