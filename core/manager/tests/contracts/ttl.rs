//! A chunk leaves a tier once it has been neither stored nor hit for the tier's `ttl`.

use std::{thread, time::Duration};

use kvrack_manager::{ManualClock, TierState};
use kvrack_mock::{Fault, Op};
use serde_json::{Value, json};

use crate::{parts::chain_of, rig::*};

fn living(ttl: &str, tier: Value) -> Value {
    with(tier, "ttl", json!(ttl))
}

#[tokio::test(start_paused = true)]
async fn a_hit_or_a_store_starts_the_time_again_on_the_injected_clock() {
    let (rig, clock) = (Rig::new(), ManualClock::default());
    let builder = rig.builder(&[living("100s", slow(MIB))]);
    let manager = builder.clock(clock.clone()).open().await.unwrap();
    let windowed = chain_of(&[(Some(2), 1)], 4, 2).part(0, 0).unwrap();
    for prompt in [&chain(1, 4), &chain(2, 4), &chain(3, 4), &windowed] {
        put(&manager, prompt, PAGE).await;
    }
    pass(1000).await;
    clock.set(Duration::from_secs(99));
    assert_eq!(hits(&manager, &chain(1, 2)).await, 2);
    put(&manager, &chain(2, 3), PAGE).await;
    put(&manager, &windowed, PAGE).await;
    clock.set(Duration::from_secs(100));
    assert_eq!(tier(&manager, "slow").chunks, 2 + 3 + 2);
    for (prompt, left) in [(1, 2), (2, 3), (3, 0)] {
        assert_eq!(get(&manager, &chain(prompt, 4), PAGE).await, left);
    }
    assert_eq!(put(&manager, &chain(3, 4), PAGE).await, 4);
    assert_eq!(get(&manager, &chain(3, 4), PAGE).await, 4);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_tier_frees_its_space_by_its_own_ttl_and_hands_nothing_down() {
    let rig = Rig::new();
    let below = with(living("60s", slow(16 * MIB)), "write", json!("on_evict"));
    let manager = rig.open(&[living("10s", cpu(4 * PAGE)), below]).await;
    put(&manager, &chain(1, 3004), PAGE).await;
    pass(12).await;
    assert_eq!(rig.slow.keys().len(), 3000);
    assert_eq!(status(&manager).pool.used_bytes, 0);
    pass(50).await;
    assert_eq!(rig.slow.keys(), []);
    assert_eq!(tier(&manager, "slow").evicted_chunks, 0);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn an_overdue_chunk_serves_only_the_lease_that_holds_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.open(&[living("10s", slow(MIB))]).await;
    put(&manager, &prompt, PAGE).await;
    let lease = manager.lookup(&prompt).await;
    pass(20).await;
    assert_eq!(
        (hits(&manager, &prompt).await, manager.claim(&prompt, 0..4).await.chunks()),
        (0, 4)
    );
    assert_eq!(load(&lease, &prompt, PAGE).await, 4);
    put(&manager, &chain(1, 1), PAGE).await;
    drop(lease);
    pass(2).await;
    assert_eq!((rig.slow.keys().len(), hits(&manager, &prompt).await), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_close_hands_down_no_overdue_chunk() {
    let (rig, clock) = (Rig::new(), ManualClock::default());
    let tiers = [living("10s", cpu(MIB)), with(slow(MIB), "write", json!("on_evict"))];
    let manager = rig.builder(&tiers).clock(clock.clone()).open().await.unwrap();
    put(&manager, &chain(1, 4), PAGE).await;
    let _lease = manager.lookup(&chain(1, 4)).await;
    clock.set(Duration::from_secs(10));
    put(&manager, &chain(2, 1), PAGE).await;
    manager.close().await.unwrap();
    assert_eq!(rig.slow.keys(), chain(2, 1).keys());
}

#[tokio::test(start_paused = true)]
async fn what_expires_during_an_outage_is_removed_after_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[living("1h", slow(MIB))], &prompt, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Error);
    rig.slow.fail(Op::Contains, Fault::Error);
    for _ in 0..3 {
        get(&manager, &prompt, PAGE).await;
    }
    pass(4000).await;
    assert_eq!((tier(&manager, "slow").state, rig.slow.keys().len()), (TierState::Bypassed, 4));
    rig.slow.heal();
    assert_at_rest(&rig, &manager).await;
    assert_eq!(rig.slow.keys(), []);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_age_counts_from_the_records_stamp() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    manager.close().await.unwrap();
    // Stamps are on the wall clock, so the records are at least this old.
    thread::sleep(Duration::from_millis(20));
    let clock = ManualClock::default();
    let builder = rig.builder(&[living("1h", slow(MIB))]);
    let manager = builder.clock(clock.clone()).open().await.unwrap();
    assert_eq!(hits(&manager, &chain(1, 2)).await, 2);
    clock.set(Duration::from_secs(3600) - Duration::from_millis(20));
    assert_eq!(hits(&manager, &prompt).await, 2);
    manager.close().await.unwrap();

    let _manager = rig.open(&[living("20ms", slow(MIB))]).await;
    assert_eq!(rig.slow.keys(), []);
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_is_handed_down_keeps_the_stamp_of_its_store() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(4 * PAGE), with(slow(MIB), "write", json!("on_evict"))]).await;
    put(&manager, &chain(1, 4), PAGE).await;
    thread::sleep(Duration::from_millis(200));
    put(&manager, &chain(2, 4), PAGE).await;
    manager.close().await.unwrap();
    assert_eq!(rig.slow.keys().len(), 8);
    let manager = rig.open(&[living("200ms", slow(MIB))]).await;
    assert_eq!(hits(&manager, &chain(1, 4)).await, 0);
}
