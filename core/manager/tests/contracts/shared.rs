//! Tiers that other hosts write too. Each manager over the one mock stands for a host.

use std::time::Duration;

use kvrack_manager::{Manager, Namespace, Scope, TierState};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    parts::{chain_of, put_one},
    rig::*,
};

pub(crate) fn fleet() -> Rig {
    Rig { slow: Mock::new("slow").shared(), ..Rig::new() }
}

pub(crate) fn store() -> Value {
    json!({"type": "slow"})
}

/// A fleet whose store has the first `chunks` chunks of prompt 1.
pub(crate) async fn fleet_with(chunks: usize) -> Rig {
    let rig = fleet();
    let writer = rig.open(&[store()]).await;
    assert_eq!(put(&writer, &chain(1, chunks), PAGE).await, chunks);
    writer.close().await.unwrap();
    rig
}

pub(crate) async fn put_all(manager: &Manager, chain: &kvrack_manager::Chain) {
    assert_eq!(put(manager, chain, PAGE).await, chain.len());
    manager.flush().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn what_one_host_stores_another_hits_at_once_and_does_not_upload_again() {
    let (rig, tiers, prompt) = (fleet(), [cpu(MIB), store()], chain(1, 20));
    let [first, second, third] =
        [rig.open(&tiers).await, rig.open(&tiers).await, rig.open(&tiers).await];
    assert_eq!(hits(&second, &prompt).await, 0);
    put_all(&first, &prompt.prefix(12)).await;
    assert_eq!(get(&second, &prompt, PAGE).await, 12);
    assert_eq!((tier(&second, "slow").hit_chunks, tier(&second, "cpu").chunks), (12, 12));

    put_all(&third, &prompt).await;
    let sent = tier(&third, "slow");
    assert_eq!((sent.written_chunks, sent.skipped_writes, rig.slow.count(Op::Put)), (8, 12, 20));
    assert_eq!((rig.slow.count(Op::Scan), rig.slow.count(Op::Remove)), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_long_prefix_takes_two_round_trips_and_a_new_prompt_four_keys() {
    let rig = fleet_with(128).await;
    let manager = rig.open(&[with(store(), "options", json!({"latency": "20ms"}))]).await;
    let (start, asked) = (Instant::now(), rig.slow.count(Op::Contains));
    assert_eq!(hits(&manager, &chain(1, 128)).await, 128);
    assert_eq!(start.elapsed(), Duration::from_millis(40));
    assert_eq!(hits(&manager, &chain(1, 128)).await + hits(&manager, &chain(2, 128)).await, 128);
    // Each round trip also asks for its first key under the name of a compressed record.
    assert_eq!(rig.slow.count(Op::Contains) - asked, 128 + 4 + 3);
}

#[tokio::test(start_paused = true)]
async fn every_rank_and_the_last_whole_window_are_found_and_a_claim_asks_too() {
    let (rig, whole) = (fleet(), chain_of(&[(None, 2), (Some(2), 3)], 1, 300));
    let writer = rig.open(&[store()]).await;
    for rank in 0..2 {
        put_all(&writer, &whole.part(0, rank).unwrap().prefix(290 + rank)).await;
    }
    for (rank, index) in (0..3).flat_map(|rank| [5, 6, 98, 99, 200, 290].map(|index| (rank, index)))
    {
        put_one(&writer, &whole.part(1, rank).unwrap(), index).await;
    }
    writer.flush().await.unwrap();
    assert_eq!(hits(&rig.open(&[store()]).await, &whole).await, 100);

    let (worker, part) = (rig.open(&[store()]).await, whole.part(0, 1).unwrap());
    assert_eq!(load(&worker.claim(&part, 0..300).await, &part, PAGE).await, 291);
}

#[tokio::test(start_paused = true)]
async fn what_is_known_expires_unless_it_is_leased() {
    let (rig, prompt) = (fleet_with(6).await, chain(1, 6));
    let manager = rig.open(&[store()]).await;
    assert_eq!(hits(&manager, &prompt).await, 6);
    pass(50).await;
    let lease = manager.lookup(&prompt.prefix(2)).await;
    pass(20).await;
    assert_eq!((tier(&manager, "slow").chunks, load(&lease, &prompt, PAGE).await), (2, 2));
    drop(lease);
    assert!(rig.slow.keys().into_iter().all(|key| rig.slow.delete(key)));
    pass(60).await;
    assert_eq!(hits(&manager, &prompt).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_deleted_or_damaged_from_outside_is_a_miss_and_is_stored_again() {
    for harm in [Mock::delete, Mock::damage] {
        let (rig, prompt) = (fleet_with(1).await, chain(1, 1));
        let manager = rig.open(&[store()]).await;
        assert_eq!(hits(&manager, &prompt).await, 1);
        assert!(harm(&rig.slow, rig.slow.keys()[0]));
        assert_eq!((get(&manager, &prompt, PAGE).await, hits(&manager, &prompt).await), (0, 0));
        assert_eq!(rig.slow.count(Op::Get), 1);
        // A long prefill comes between the miss and the store.
        pass(600).await;
        put_all(&manager, &prompt).await;
        assert_eq!(get(&rig.open(&[store()]).await, &prompt, PAGE).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_prompt_longer_than_the_window_is_stored_again_whole() {
    let (rig, prompt) = (fleet_with(600).await, chain(1, 600));
    let manager = rig.open(&[store()]).await;
    let lease = manager.lookup(&prompt).await;
    assert!(rig.slow.keys().into_iter().all(|key| rig.slow.delete(key)));
    assert_eq!((lease.chunks(), load(&lease, &prompt, PAGE).await), (600, 0));
    put_all(&manager, &prompt).await;
    assert_eq!(rig.slow.keys().len(), 600);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_known_for_longer_than_a_record_lasts_even_if_ram_serves_its_lease() {
    let rig = Rig { slow: fleet().slow.expiring(Duration::from_secs(10)), ..Rig::new() };
    let (manager, prompt) = (rig.open(&[cpu(MIB), store()]).await, chain(1, 3));
    put_all(&manager, &prompt).await;
    let _lease = manager.lookup(&prompt).await;
    assert_eq!(tier(&manager, "slow").chunks, 3);
    pass(10).await;
    assert_eq!(tier(&manager, "slow").chunks, 0);
}

#[tokio::test(start_paused = true)]
async fn a_load_during_a_shared_clear_leaves_no_copy_in_a_faster_store() {
    let (rig, near) = (fleet_with(3).await, Mock::new("near").shared());
    let builder = rig.builder(&[json!({"type": "near"}), store()]).backend(near.clone());
    let (manager, gate) = (builder.open().await.unwrap(), rig.slow.gate(Op::Scan));
    let (cleared, ()) = tokio::join!(manager.clear_shared(Scope::All), async {
        gate.arrived(1).await;
        assert_eq!(get(&manager, &chain(1, 3), PAGE).await, 0);
        pass(1).await;
        gate.open();
    });
    assert_eq!((cleared, records(&near), records(&rig.slow)), (Ok(()), vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_store_holds_up_one_lookup_spares_local_hits_and_returns_by_itself() {
    let (rig, local) = (fleet_with(3).await, chain(2, 3));
    let manager = rig.open(&[cpu(MIB), with(store(), "lookup_timeout", json!("200ms"))]).await;
    put_all(&manager, &local).await;
    rig.slow.fail(Op::Contains, Fault::Hang);
    let start = Instant::now();
    assert_eq!(get(&manager, &chain(2, 5), PAGE).await, 3);
    tokio::task::yield_now().await;
    assert_eq!(hits(&manager, &chain(1, 3)).await, 0);
    assert_eq!(start.elapsed(), Duration::from_millis(200));

    pass(11).await;
    assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
    put_all(&manager, &chain(3, 2)).await;
    assert_eq!(rig.slow.keys().len(), 6);
    rig.slow.heal();
    pass(30).await;
    assert_eq!(rig.slow.keys().len(), 6 + 2);
    assert_eq!(get(&manager, &chain(1, 3), PAGE).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_comes_back_empty_is_filled_again() {
    let (rig, prompt) = (fleet(), chain(1, 3));
    let manager = rig.open(&[cpu(MIB), store()]).await;
    put_all(&manager, &prompt).await;
    rig.slow.fail(Op::Contains, Fault::Error);
    for other in 2..5 {
        assert_eq!(hits(&manager, &chain(other, 1)).await, 0);
    }
    assert!(rig.slow.keys().into_iter().all(|key| rig.slow.delete(key)));
    rig.slow.heal();
    pass(2).await;
    put_all(&manager, &prompt).await;
    assert_eq!(rig.slow.keys().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_store_starts_bypassed_and_a_probe_says_so() {
    let rig = fleet_with(2).await;
    rig.slow.fail(Op::Contains, Fault::Error);
    let notices = rig.builder(&[store()]).probe().await.unwrap();
    assert!(notices[0].starts_with("tier \"slow\": it would start bypassed"), "{notices:?}");
    let manager = rig.open(&[store()]).await;
    assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
    rig.slow.heal();
    pass(2).await;
    assert_eq!(get(&manager, &chain(1, 2), PAGE).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_read_only_tier_is_read_and_never_changed() {
    let mut rig = fleet_with(4).await;
    rig.slow = rig.slow.expiring(Duration::from_secs(400));
    let manager = rig.open(&[cpu(MIB), with(store(), "read_only", json!(true))]).await;
    assert_eq!(get(&manager, &chain(1, 9), PAGE).await, 4);
    put_all(&manager, &chain(1, 9)).await;
    manager.clear_shared(Scope::All).await.unwrap();
    assert_eq!(
        (rig.slow.keys().len(), rig.slow.count(Op::Put), rig.slow.count(Op::Touch)),
        (4, 4, 0)
    );
    assert_eq!(tier(&manager, "slow").dropped_writes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_clear_touches_the_store_only_on_request_and_then_only_its_scope() {
    let (rig, disk) = (fleet(), Mock::new("disk").persistent());
    let tiers = [json!({"type": "disk", "capacity": "4MiB"}), store()];
    let open = async || rig.builder(&tiers).backend(disk.clone()).open().await.unwrap();
    let prompts = [("a", "x"), ("a", "y"), ("b", "x"), ("b", "y")].map(|(model, salt)| {
        chain_in(&Namespace::builder(model).salt(salt).chunk_tokens(1).build().unwrap(), 1, 100)
    });
    let manager = open().await;
    for prompt in &prompts {
        put_all(&manager, prompt).await;
    }
    manager.clear(Scope::All).await.unwrap();
    assert_eq!((records(&disk).len(), records(&rig.slow).len()), (0, 400));
    manager.close().await.unwrap();
    let manager = open().await;
    for prompt in &prompts {
        assert_eq!(hits(&manager, prompt).await, 0);
        put_all(&manager, prompt).await;
    }

    let scopes = [Scope::Model("a".into()), Scope::Tenant("x".into()), Scope::All];
    for (scope, left) in scopes.into_iter().zip([[0, 0, 100, 100], [0, 0, 0, 100], [0; 4]]) {
        manager.clear_shared(scope).await.unwrap();
        assert_eq!(records(&rig.slow).len(), left.iter().sum::<usize>());
        for (prompt, left) in prompts.iter().zip(left) {
            assert_eq!(get(&manager, prompt, PAGE).await, left);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_clear_fails_while_a_late_write_could_undo_it() {
    let rig = fleet();
    let manager = rig.open(&[store()]).await;
    rig.slow.fail(Op::Put, Fault::Late);
    put(&manager, &chain(1, 1), PAGE).await;
    pass(11).await;
    let error = manager.clear_shared(Scope::All).await.unwrap_err();
    assert!(error.to_string().starts_with("tier \"slow\""), "{error}");
    rig.slow.heal();
    pass(60).await;
    assert_eq!(hits(&rig.with_new_state().open(&[store()]).await, &chain(1, 1)).await, 0);
    manager.clear_shared(Scope::All).await.unwrap();
    assert_eq!(records(&rig.slow), []);
}

#[tokio::test(start_paused = true)]
async fn hits_in_ram_renew_a_stores_records_once_a_second_even_if_they_never_expire() {
    let rig = fleet();
    let (manager, prompt) = (rig.open(&[cpu(MIB), store()]).await, chain(1, 5));
    put_all(&manager, &prompt).await;
    for (pause, touches) in [(10, 5), (1000, 5), (10, 10)] {
        assert_eq!(hits(&manager, &prompt).await, 5);
        tokio::time::sleep(Duration::from_millis(pause)).await;
        assert_eq!(rig.slow.count(Op::Touch), touches);
    }
}

#[tokio::test]
async fn a_key_that_does_not_fit_the_kind_of_tier_is_refused() {
    let mistakes = [
        (with(store(), "capacity", json!("1GiB")), "capacity: other hosts write this store too"),
        (with(store(), "eviction", json!("lru")), "eviction: other hosts write this store too"),
        (
            with(cpu(MIB), "read_only", json!(true)),
            "read_only: it is only for a store that hosts share",
        ),
        (with(cpu(MIB), "lookup_timeout", json!("1s")), "lookup_timeout: it is only for a store"),
    ];
    for (tier, advice) in mistakes {
        let message = fleet().builder(&[tier]).check().unwrap_err().to_string();
        assert!(message.contains(advice), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_gives_up_on_a_stopped_store_long_before_its_timeout_and_the_next_does_not_wait() {
    let (rig, prompt) = (fleet_with(3).await, chain(1, 3));
    let manager = rig.open(&[store()]).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 3);
    let (gate, start) = (rig.slow.gate(Op::Get), Instant::now());
    assert_eq!((get(&manager, &prompt, PAGE).await, hits(&manager, &prompt).await), (0, 0));
    assert!((1000..1100).contains(&start.elapsed().as_millis()), "{:?}", start.elapsed());
    gate.open();
    pass(1).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_always_slow_is_waited_for_once_that_is_known() {
    let (rig, prompt) = (fleet_with(3).await, chain(1, 3));
    let slow = with(store(), "options", json!({"latency": "1200ms"}));
    let manager = rig.open(&[with(slow, "lookup_timeout", json!("1500ms"))]).await;
    for loaded in [0, 3, 3] {
        assert_eq!(get(&manager, &prompt, PAGE).await, loaded);
        pass(2).await;
    }
}
