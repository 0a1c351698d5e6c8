//! A client cannot borrow in place, so it gets copies.

use kvrack::{
    Namespace, Scope,
    mock::Mock,
    radix::{Dtype, Geometry, PrefixCache, Sequence},
};

use crate::rig::*;

#[tokio::test]
async fn a_clients_sequences_match_by_the_token_and_can_hold_more_than_the_pool() {
    let rig = Rig::new();
    rig.embed(&Mock::new("unused")).await;
    let (manager, geometry) = (rig.connect().await, Geometry::new(1, 1, 8192, Dtype::F32, 16));
    let cache = PrefixCache::open(&manager, Namespace::builder("model"), geometry).await.unwrap();
    let (tokens, rows) = (Vec::from_iter(0..40), vec![0.5; 40 * 8192]);
    let mut sequence = cache.sequence("", &[]).await.unwrap();
    sequence.extend(&tokens).unwrap();
    sequence.write(0, &rows, &rows).unwrap();
    assert_eq!(sequence.publish(40).await, Ok(40));

    // Each holds 2.5 MiB, and the pool has 16.
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(cache.sequence("", &tokens[..39]).await.unwrap());
    }
    for sequence in &held {
        let (pages, table) = sequence.pages(0).unwrap();
        assert_eq!(table.len(), 39);
        assert!(pages[2].values == 0.5_f32.to_le_bytes().repeat(8 * 8192));
    }
    let [one, other] = [0, 1].map(|at| held[at].pages(0).unwrap().0[0].keys.as_ptr());
    assert_ne!(one, other);
}

async fn small_cache(rig: &Rig) -> PrefixCache {
    let (manager, geometry) = (rig.connect().await, Geometry::new(1, 1, 1, Dtype::F32, 4));
    PrefixCache::open(&manager, Namespace::builder("model"), geometry).await.unwrap()
}

/// Six tokens, of which it reuses what it can.
async fn computed(cache: &PrefixCache) -> Sequence {
    let mut sequence = cache.sequence("salt", &[1; 6]).await.unwrap();
    let lacking = 6 - sequence.len();
    sequence.extend(&vec![1; lacking]).unwrap();
    sequence.write(0, &vec![0.5; lacking], &vec![0.5; lacking]).unwrap();
    sequence
}

#[tokio::test]
async fn a_clients_sequence_from_before_a_clear_brings_nothing_back() {
    let rig = Rig::new();
    rig.embed(&Mock::new("unused")).await;
    let (cache, operator) = (small_cache(&rig).await, rig.connect().await);
    for scope in [Scope::Tenant("salt".into()), Scope::Model("model".into()), Scope::All] {
        let fresh = computed(&cache).await;
        operator.clear(Scope::Tenant("another".into())).await.unwrap();
        assert_eq!(fresh.publish(6).await, Ok(6));
        let reusing = computed(&cache).await;
        assert_eq!((fresh.reused(), reusing.reused()), (0, 6));
        operator.clear(scope).await.unwrap();
        assert_eq!((fresh.publish(6).await, reusing.publish(6).await), (Ok(0), Ok(0)));
        assert_eq!(operator.status().await.unwrap().tiers[0].chunks, 0);
    }
}

#[tokio::test]
async fn a_server_that_knows_nothing_of_a_clear_gets_nothing_from_before_it_started() {
    let rig = Rig::new();
    let server = rig.serve();
    let cache = small_cache(&rig).await;
    let old = computed(&cache).await;
    rig.connect().await.clear(Scope::All).await.unwrap();
    drop(server);
    let _server = rig.serve();
    eventually(async || (computed(&cache).await.publish(1).await == Ok(1)).then_some(())).await;
    assert_eq!(old.publish(6).await, Ok(0));
}

#[tokio::test]
async fn a_page_that_a_client_matches_in_part_counts_as_used() {
    let tier = serde_json::json!({"type": "small", "capacity": "288 B", "eviction": "lru"});
    let rig = Rig::with(serde_json::json!({"tiers": [tier]}));
    rig.embed(&Mock::new("small")).await;
    let (cache, operator) = (small_cache(&rig).await, rig.connect().await);
    eventually(async || (computed(&cache).await.publish(4).await == Ok(4)).then_some(())).await;
    for other in 0..6 {
        assert_eq!(cache.sequence("salt", &[1, 1]).await.unwrap().len(), 2, "after {other}");
        // On the same connection, so the server has seen the lease end.
        let mut sequence = cache.sequence("salt", &[]).await.unwrap();
        sequence.extend(&[2 + other; 4]).unwrap();
        sequence.write(0, &[0.5; 4], &[0.5; 4]).unwrap();
        assert_eq!(sequence.publish(4).await, Ok(4));
        operator.flush().await.unwrap();
    }
    assert_eq!(operator.status().await.unwrap().tiers[0].evicted_chunks, 4);
}
