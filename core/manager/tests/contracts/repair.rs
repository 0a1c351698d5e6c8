//! What is in use reaches every tier that should have it, whatever was lost on the way.

use std::time::Duration;

use futures_util::future::join_all;
use kvrack_manager::{Chain, Manager, Namespace, TierState, Wait, service};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use crate::{
    parts::chain_of,
    rig::*,
    shared::{fleet, store},
};

const SYSTEM: usize = 4;

/// A system prompt, and then so many chunks of one conversation.
fn talk(number: u32, chunks: usize) -> Chain {
    let tokens: Vec<_> =
        (0..SYSTEM + chunks).map(|at| if at < SYSTEM { 0 } else { number }).collect();
    Namespace::builder("model").chunk_tokens(1).build().unwrap().chain(&tokens).unwrap()
}

async fn store_range(
    manager: &Manager,
    part: &Chain,
    range: std::ops::Range<usize>,
    len: usize,
    wait: Wait,
) {
    let mut store = manager.store(part, range, len, wait).unwrap();
    while let Some(mut slot) = store.next().await {
        slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&part.keys()[slot.index], len));
        store.commit(slot);
    }
}

/// As an engine does: it loads the hit, and stores only the rest.
async fn serve(manager: &Manager, prompt: &Chain) -> usize {
    let loaded = get(manager, prompt, PAGE).await;
    store_range(manager, prompt, loaded..prompt.len(), PAGE, Wait::Never).await;
    pass(1).await;
    loaded
}

fn at_speed(tier: Value, speed: &str) -> Value {
    with(tier, "options", json!({"write_throughput": speed}))
}

#[tokio::test(start_paused = true)]
async fn a_lost_write_of_a_system_prompt_costs_under_one_in_a_hundred_of_the_later_hits() {
    for policy in ["learned", "lru"] {
        let mut hits = Vec::new();
        for fails in [false, true] {
            let tiers =
                [cpu(64 * PAGE), slow(512 * PAGE)].map(|it| with(it, "eviction", json!(policy)));
            let rig = Rig::new();
            let manager = rig.open(&tiers).await;
            for old in 0..70 {
                serve(&manager, &chain(10_000 + old, 8)).await;
            }
            if fails {
                rig.slow.fail(Op::Put, Fault::Error);
            }
            serve(&manager, &talk(1, 0)).await;
            rig.slow.heal();
            let mut loaded = 0;
            // Each second turn comes after RAM has let go of the first.
            for number in 100..190 {
                serve(&manager, &talk(number, 4)).await;
                loaded += serve(&manager, &talk(number - 25, 8)).await.saturating_sub(SYSTEM);
            }
            assert_eq!(tier(&manager, "slow").failed_writes, if fails { 4 } else { 0 });
            let _ = manager.close().await;
            assert_eq!(get(&rig.open(&tiers).await, &talk(164, 8), PAGE).await, SYSTEM + 8);
            hits.push(loaded);
        }
        assert!(hits[0] > 200 && hits[1] * 100 >= hits[0] * 99, "{policy}: {hits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_ram_holds_reaches_each_slower_tier_and_nobody_waits() {
    for ranks in [1, 4] {
        let (rig, far) = (Rig { staging: MIB, ..Rig::new() }, Mock::new("far").shared());
        let tiers = [
            cpu(10 * MIB),
            at_speed(slow(64 * MIB), "8MiB"),
            at_speed(json!({"type": "far"}), "2MiB"),
        ];
        let manager = rig.builder(&tiers).backend(far.clone()).open().await.unwrap();
        let (whole, start) = (chain_of(&[(None, ranks)], 1, 32), tokio::time::Instant::now());
        for rank in 0..ranks {
            let part = whole.part(0, rank).unwrap();
            assert_eq!(put_as(&manager, &part, MIB / 4 / ranks, Wait::Never).await, 32);
        }
        assert_eq!(start.elapsed(), Duration::ZERO);
        manager.flush().await.unwrap();
        assert_eq!([rig.slow.keys().len(), far.keys().len()], [32 * ranks; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_waits_loses_nothing_however_little_ram_there_is() {
    for (ram, policy, ranks) in
        [(0, "lru", 4), (1, "lru", 1), (3, "learned", 4), (8, "fifo", 4), (8, "lru", 1)]
    {
        let rig = Rig { staging: MIB, ..Rig::new() };
        let ram = (ram > 0).then(|| with(cpu(ram * MIB / 4), "eviction", json!(policy)));
        let tiers: Vec<_> = ram.into_iter().chain([at_speed(slow(64 * MIB), "8MiB")]).collect();
        let manager = rig.open(&tiers).await;
        for prompt in 0..3 {
            let whole = chain_of(&[(None, ranks)], prompt, 32);
            join_all(
                (0..ranks).map(async |it| {
                    put(&manager, &whole.part(0, it).unwrap(), MIB / 4 / ranks).await
                }),
            )
            .await;
        }
        manager.flush().await.unwrap();
        assert_eq!(rig.slow.keys().len(), 3 * 32 * ranks, "{tiers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overloaded_tier_writes_whole_chunks_and_prefixes() {
    const RANKS: usize = 4;
    for ram in [None, Some(cpu(4 * MIB))] {
        let rig = Rig { staging: MIB, ..Rig::new() };
        let tiers: Vec<_> = ram.into_iter().chain([at_speed(slow(64 * MIB), "6MiB")]).collect();
        let manager = rig.open(&tiers).await;
        let prompts: Vec<_> =
            (0..12).map(|prompt| chain_of(&[(None, RANKS)], prompt, 32)).collect();
        for (whole, step) in
            prompts.iter().flat_map(|it| (0..32).step_by(8).map(move |step| (it, step)))
        {
            for part in (0..RANKS).map(|rank| whole.part(0, rank).unwrap()) {
                store_range(&manager, &part, step..step + 8, 4 * PAGE, Wait::Never).await;
                tokio::time::sleep(Duration::from_millis(8)).await;
            }
        }
        let _ = manager.close().await;
        let manager = rig.open(&[slow(64 * MIB)]).await;
        let usable: usize =
            join_all(prompts.iter().map(|it| hits(&manager, it))).await.iter().sum();
        let written = rig.slow.keys().len();
        assert!((100..12 * 32 * RANKS).contains(&written), "{written}");
        assert!(usable * RANKS * 100 >= written * 95, "{usable} chunks of {written} records");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_tier_that_is_added_later_gets_what_hits_even_if_it_is_never_loaded() {
    let (rig, far) = (Rig::new(), Mock::new("far").shared());
    let local = rig.open(&[slow(MIB)]).await;
    for prompt in 0..3 {
        put(&local, &chain(prompt, 5), PAGE).await;
    }
    local.close().await.unwrap();
    let tiers = [cpu(MIB), slow(MIB), json!({"type": "far"})];
    let manager = rig.builder(&tiers).backend(far.clone()).open().await.unwrap();
    assert_eq!(
        (get(&manager, &chain(0, 5), PAGE).await, hits(&manager, &chain(1, 5)).await),
        (5, 5)
    );
    pass(1).await;
    let other = rig.builder(&tiers[2..]).backend(far.clone()).open().await.unwrap();
    for (prompt, chunks) in [(0, 5), (1, 5), (2, 0)] {
        assert_eq!(get(&other, &chain(prompt, 5), PAGE).await, chunks);
    }
    // Once this host has forgotten that the store has them, it asks, and reads nothing again.
    pass(100).await;
    assert_eq!(hits(&manager, &chain(1, 5)).await, 5);
    pass(1).await;
    assert_eq!((rig.slow.count(Op::Get), far.count(Op::Put)), (10, 10));
}

#[tokio::test(start_paused = true)]
async fn a_tier_whose_writes_fail_goes_on_serving_and_gets_what_it_is_owed_when_it_is_back() {
    let (rig, old) = (Rig::new(), chain(0, 4));
    let manager = rig.cold(&[cpu(4 * PAGE), slow(MIB)], &old, PAGE).await;
    rig.slow.fail(Op::Put, Fault::Error);
    for prompt in 1..40 {
        put(&manager, &chain(prompt, 4), PAGE).await;
        pass(3).await;
        let slow = tier(&manager, "slow");
        assert_eq!((slow.state == TierState::Bypassed, slow.readable), (prompt >= 3, true));
        assert_eq!(get(&manager, &old, PAGE).await, 4);
    }
    put(&manager, &chain(40, 4), PAGE).await;
    rig.slow.heal();
    assert_at_rest(&rig, &manager).await;
    assert_eq!((tier(&manager, "slow").state, rig.slow.keys().len()), (TierState::Ready, 8));
}

#[tokio::test(start_paused = true)]
async fn a_failed_load_from_a_shared_tier_fails_no_other() {
    let (rig, prompt) = (fleet(), chain(1, 8));
    let writer = rig.open(&[store()]).await;
    put(&writer, &prompt.prefix(1), PAGE).await;
    writer.flush().await.unwrap();
    let first = rig.slow.keys()[0];
    put(&writer, &prompt, PAGE).await;
    writer.close().await.unwrap();

    let manager = rig.open(&[store()]).await;
    let (failing, other) = (manager.lookup(&prompt).await, manager.lookup(&prompt).await);
    assert!(rig.slow.delete(first));
    assert_eq!(load(&failing, &prompt, PAGE).await, 0);
    for lease in [&other, &manager.claim(&prompt, 4..8).await] {
        let mut load = lease.load(4..8);
        for key in &prompt.keys()[4..] {
            assert_eq!(load.next().await.unwrap().bytes().unwrap(), payload(key, PAGE));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_of_the_end_of_a_chain_keeps_its_head_in_use() {
    let manager = Rig::new().open(&[with(cpu(12 * PAGE), "eviction", json!("lru"))]).await;
    let prompt = chain(1, 9);
    put(&manager, &prompt.prefix(8), PAGE).await;
    put(&manager, &chain(2, 4), PAGE).await;
    // An engine sends only the key before the new chunks.
    let mut bytes = service::encode(&prompt);
    let keys = bytes.len() - 9 * 32;
    bytes.drain(keys..keys + 7 * 32);
    store_range(&manager, &service::decode(&bytes).unwrap(), 1..2, PAGE, Wait::Never).await;
    assert_eq!((get(&manager, &prompt, PAGE).await, hits(&manager, &chain(2, 4)).await), (9, 3));
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_was_dropped_is_stored_whole_by_a_caller_that_takes_slots_ahead() {
    let (rig, prompt) = (Rig { staging: 16 * PAGE, ..Rig::new() }, chain(1, 40));
    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!(put_as(&manager, &prompt, PAGE, Wait::Never).await, 8);
    manager.flush().await.unwrap();
    // As the server does for a client.
    let mut store = service::storing(manager.store(&prompt, 0..40, PAGE, Wait::ForRoom).unwrap());
    while let Some(first) = store.next().await {
        let slots: Vec<_> =
            [first].into_iter().chain(std::iter::from_fn(|| store.try_next())).collect();
        slots.into_iter().for_each(|slot| store.commit(slot));
    }
    assert_eq!(store.finish().await, Ok(40));
}

#[tokio::test(start_paused = true)]
async fn a_put_that_never_ends_holds_up_neither_later_debts_nor_a_flush() {
    // The larger one holds more of the pool than a tier may, so that gets no further writes.
    for (len, is_written) in [(2 * MIB, true), (3 * MIB, false)] {
        let (rig, hung, next) = (Rig::new(), chain(1, 1), chain(2, 2));
        let manager = rig.open(&[cpu(12 * MIB), slow(64 * MIB)]).await;
        rig.slow.fail_key(Op::Put, hung.keys()[0], Fault::Hang);
        put(&manager, &hung, len).await;
        pass(100).await;
        assert_eq!(put(&manager, &next, 3 * MIB).await, 2);
        let flushed = tokio::time::timeout(Duration::from_secs(1), manager.flush()).await;
        assert!(flushed.unwrap().is_err());
        assert_eq!(rig.slow.keys().len(), if is_written { 2 } else { 0 });
        rig.slow.heal();
        assert_at_rest(&rig, &manager).await;
        assert!(next.keys().iter().all(|key| rig.slow.keys().contains(key)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_shared_store_is_not_sent_a_prompt_with_every_hit() {
    let (rig, prompt) = (fleet(), chain(1, 10));
    let manager = rig.open(&[cpu(MIB), with(store(), "options", json!({"capacity": "1B"}))]).await;
    put(&manager, &prompt, PAGE).await;
    for _ in 0..1000 {
        assert_eq!(hits(&manager, &prompt).await, 10);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert!(rig.slow.count(Op::Put) < 200, "{}", rig.slow.count(Op::Put));
    assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
}

#[tokio::test(start_paused = true)]
async fn the_writes_that_an_outage_begins_with_are_made_when_it_ends() {
    let (rig, prompt) = (Rig::new(), chain(1, 10));
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    rig.slow.fail(Op::Put, Fault::Hang);
    put(&manager, &prompt, PAGE).await;
    pass(60).await;
    rig.slow.heal();
    assert_at_rest(&rig, &manager).await;
    assert_eq!(rig.slow.keys().len(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_disk_that_is_added_later_gets_what_only_another_disk_has() {
    let (rig, second, prompt) = (Rig::new(), Mock::new("second").persistent(), chain(1, 5));
    rig.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
    let tiers = [slow(MIB), json!({"type": "second", "capacity": "1MiB"})];
    let manager = rig.builder(&tiers).backend(second.clone()).open().await.unwrap();
    assert_eq!(hits(&manager, &prompt).await, 5);
    pass(1).await;
    assert_eq!(second.keys().len(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_rank_is_not_turned_away_for_another_once_the_tier_has_room() {
    let (rig, whole) = (Rig::new(), chain_of(&[(None, 2)], 1, 1));
    // The rest is for the marks of the clear.
    let manager = rig.open(&[slow(2 * PAGE + 1000)]).await;
    put(&manager, &chain(2, 2), PAGE).await;
    let lease = manager.lookup(&chain(2, 2)).await;
    assert_eq!(put(&manager, &whole.part(0, 0).unwrap(), PAGE).await, 0);
    drop(lease);
    manager.clear(kvrack_manager::Scope::All).await.unwrap();
    assert_eq!(put(&manager, &whole.part(0, 1).unwrap(), PAGE).await, 1);
}
