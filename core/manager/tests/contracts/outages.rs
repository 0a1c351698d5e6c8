//! A failing tier costs hits, and never a wait without end.

use std::time::Duration;

use kvrack_backend::ErrorKind;
use kvrack_manager::{TierState, Wait};
use kvrack_mock::{Fault, Op};
use serde_json::json;
use tokio::time::Instant;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_backend_that_never_answers_costs_one_deadline_and_is_then_bypassed() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager =
        rig.cold(&[cpu(MIB), with(slow(MIB), "timeout", json!("2s"))], &prompt, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Hang);
    let start = Instant::now();
    assert_eq!(get(&manager, &prompt, PAGE).await, 0);
    assert_eq!(start.elapsed(), Duration::from_secs(2));
    assert_eq!(hits(&manager, &prompt).await, 0);
    assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
    assert_eq!(put(&manager, &chain(2, 4), PAGE).await, 4);
    assert_eq!(get(&manager, &chain(2, 4), PAGE).await, 4);
    assert_eq!(start.elapsed(), Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_waits_for_a_queue_goes_on_when_a_read_has_the_tier_bypassed() {
    let (rig, old, new) = (Rig { staging: MIB, ..Rig::new() }, chain(1, 1), chain(2, 8));
    let tiers = [cpu(2 * MIB), with(slow(8 * MIB), "timeout", json!("4s"))];
    let manager = rig.cold(&tiers, &old, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Hang);
    rig.slow.fail(Op::Put, Fault::Hang);
    let start = Instant::now();
    let store = async {
        pass(2).await;
        put(&manager, &new, MIB / 4).await
    };
    assert_eq!(tokio::join!(get(&manager, &old, PAGE), store), (0, 8));
    assert_eq!(start.elapsed(), Duration::from_secs(4));
}

#[tokio::test(start_paused = true)]
async fn flush_and_close_end_whichever_call_hangs() {
    for op in [Op::Put, Op::Remove, Op::Flush] {
        let rig = Rig::new();
        let manager = rig.cold(&[slow(2 * PAGE)], &chain(1, 2), PAGE).await;
        rig.slow.fail(op, Fault::Hang);
        put(&manager, &chain(2, 2), PAGE).await;
        let error = manager.flush().await.unwrap_err();
        assert!(error.to_string().contains("no answer within 10s"), "{op:?}: {error}");
        assert!(manager.close().await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_read_lands_in_its_own_buffer_and_not_in_the_next_owners() {
    let (rig, old, new) = (Rig { staging: MIB, ..Rig::new() }, chain(1, 2), chain(2, 4));
    let manager = rig.cold(&[cpu(MIB), slow(4 * MIB)], &old, MIB / 4).await;
    rig.slow.fail(Op::Get, Fault::Late);
    assert_eq!(get(&manager, &old, MIB / 4).await, 0);
    assert_eq!(status(&manager).pool.used_bytes, MIB as u64 / 2);
    assert_eq!(put(&manager, &new, MIB / 4).await, 4);
    rig.slow.heal();
    pass(60).await;
    assert_eq!(get(&manager, &new, MIB / 4).await, 4);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_late_write_is_a_miss_and_its_record_is_removed() {
    let (rig, prompt) = (Rig::new(), chain(1, 3));
    let manager = rig.open(&[slow(MIB)]).await;
    rig.slow.fail(Op::Put, Fault::Late);
    put(&manager, &prompt, PAGE).await;
    pass(20).await;
    assert_eq!(hits(&manager, &prompt).await, 0);
    assert_eq!(tier(&manager, "slow").queued_bytes, 3 * PAGE as u64);
    rig.slow.heal();
    assert_at_rest(&rig, &manager).await;
    assert_eq!(rig.slow.keys(), []);
}

#[tokio::test(start_paused = true)]
async fn a_tier_returns_by_itself_with_all_its_chunks_however_long_it_was_down() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Error);
    for _ in 0..10 {
        assert_eq!(get(&manager, &prompt, PAGE).await, 0);
    }
    assert_eq!(rig.slow.count(Op::Get), 12);
    // It answers every other call, but a probe reads.
    for _ in 0..600 {
        pass(7).await;
        assert_eq!(
            (tier(&manager, "slow").state, hits(&manager, &prompt).await),
            (TierState::Bypassed, 0)
        );
    }
    assert_eq!(put(&manager, &chain(2, 1), PAGE).await, 0);

    rig.slow.heal();
    pass(31).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 4);
}

#[tokio::test(start_paused = true)]
async fn a_slow_tier_loses_writes_and_neither_holds_up_an_engine_nor_starves_ram() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(4 * MIB), slow(64 * MIB)]).await;
    let (gate, start) = (rig.slow.gate(Op::Put), Instant::now());
    for prompt in (0..20).map(|prompt| chain(prompt, 4)) {
        assert_eq!(put_as(&manager, &prompt, MIB / 4, Wait::Never).await, 4);
        assert_eq!(get(&manager, &prompt, MIB / 4).await, 4);
    }
    let behind = tier(&manager, "slow");
    // RAM holds 16 chunks, which are owed, and 8 are in the queue.
    assert_eq!((behind.queued_chunks, behind.dropped_writes), (16 + 8, 80 - 16 - 8));
    assert_eq!(start.elapsed(), Duration::ZERO);

    gate.open();
    assert!(manager.flush().await.unwrap_err().to_string().contains("56 chunks were not written"));
    // Storing a prompt again makes up for it.
    put(&manager, &chain(9, 4), MIB / 4).await;
    manager.flush().await.unwrap();
    assert!(chain(9, 4).keys().iter().all(|key| rig.slow.keys().contains(key)));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_device_that_is_smaller_than_its_tier_holds_the_latest_prompts() {
    let rig = Rig::new();
    let manager =
        rig.open(&[with(slow(MIB), "options", json!({"capacity": bytes(6 * PAGE)}))]).await;
    for prompt in 0..10 {
        put(&manager, &chain(prompt, 3), PAGE).await;
        manager.flush().await.unwrap();
    }
    for (prompt, left) in [(7, 0), (8, 3), (9, 3)] {
        assert_eq!(get(&manager, &chain(prompt, 3), PAGE).await, left);
    }
    let notices = tier(&manager, "slow").notices;
    assert!(
        notices.iter().any(|it| it.contains("run out of room at") && it.contains("of its 1 MiB")),
        "{notices:?}"
    );
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn after_close_lookups_miss_and_all_else_says_so() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let manager = rig.open(&[cpu(MIB)]).await;
    put(&manager, &prompt, PAGE).await;
    let lease = manager.lookup(&prompt).await;
    manager.clone().close().await.unwrap();
    assert_eq!((load(&lease, &prompt, PAGE).await, hits(&manager, &prompt).await), (0, 0));
    let errors = [
        manager.store(&prompt, 0..2, PAGE, Wait::Never).unwrap_err(),
        manager.flush().await.unwrap_err(),
        manager.clear(kvrack_manager::Scope::All).await.unwrap_err(),
        manager.verify(|_, _| {}).await.unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Closed), "{errors:?}");
    manager.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_device_with_no_room_at_all_fails_the_flush() {
    let manager = Rig::new().open(&[with(slow(MIB), "options", json!({"capacity": "1B"}))]).await;
    put(&manager, &chain(1, 3), PAGE).await;
    assert!(manager.flush().await.unwrap_err().to_string().contains("3 chunks were not written"));
}

#[tokio::test(start_paused = true)]
async fn writes_that_never_end_hold_up_a_waiting_store_only_once() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(4 * MIB), slow(64 * MIB)]).await;
    rig.slow.fail(Op::Put, Fault::Hang);
    put(&manager, &chain(1, 3), MIB).await;
    pass(100).await;
    let start = Instant::now();
    assert_eq!(put(&manager, &chain(2, 2), MIB).await, 2);
    assert_eq!((start.elapsed(), hits(&manager, &chain(2, 2)).await), (Duration::ZERO, 2));
}

#[tokio::test(start_paused = true)]
async fn storing_again_reaches_a_persistent_tier_that_stands_above_the_one_with_the_chunk() {
    let (rig, prompt) = (Rig::new(), chain(1, 1));
    let manager = rig.open(&[slow(MIB), cpu(MIB)]).await;
    rig.slow.fail(Op::Put, Fault::Error);
    put(&manager, &prompt, PAGE).await;
    assert!(manager.flush().await.is_err());
    rig.slow.heal();
    put(&manager, &prompt, PAGE).await;
    assert_eq!((manager.flush().await, &*rig.slow.keys()), (Ok(()), prompt.keys()));
}
