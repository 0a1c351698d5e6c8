//! `write_budget`: the cap, what it is spent on, and what RAM does with the rest.

use std::time::Duration;

use kvrack_manager::{Chain, Config, Manager, ManualClock, MissCause, Namespace, TierStatus, Wait};
use kvrack_mock::{Mock, Op};
use serde_json::{Value, json};

use crate::rig::*;

/// A page a minute, so a first start has 15 pages of credit and the burst is 60.
const A_DAY: usize = 24 * 60 * PAGE;

fn limited(tier: Value, bytes_a_day: usize) -> Value {
    with(tier, "write_budget", json!(bytes(bytes_a_day)))
}

fn two(ram: usize) -> [Value; 2] {
    [cpu(ram * PAGE), limited(slow(10_000 * PAGE), A_DAY)]
}

async fn open(rig: &Rig, tiers: &[Value]) -> (Manager, ManualClock) {
    let clock = ManualClock::default();
    (rig.builder(tiers).clock(clock.clone()).open().await.unwrap(), clock)
}

fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

async fn flushed(manager: &Manager) -> TierStatus {
    manager.flush().await.unwrap();
    let slow = tier(manager, "slow");
    assert_eq!(slow.dropped_writes, 0);
    slow
}

fn credit(manager: &Manager) -> usize {
    tier(manager, "slow").write_budget.unwrap().credit_bytes as usize / PAGE
}

/// A lookup, a load and a store, as an engine makes them. It gives the hits.
async fn request(manager: &Manager, chain: &Chain) -> usize {
    let hits = get(manager, chain, PAGE).await;
    put(manager, chain, PAGE).await;
    hits
}

#[tokio::test(start_paused = true)]
async fn no_stretch_of_time_writes_more_than_its_share_and_an_hours() {
    for tiers in [&two(8)[..], &two(8)[1..]] {
        let rig = Rig::new();
        let (manager, clock) = open(&rig, tiers).await;
        let mut written = vec![0];
        // After ten idle hours it is offered five times its budget.
        for minute in 0..300 {
            clock.set(minutes(600 + minute));
            request(&manager, &chain(minute as u32, 5)).await;
            written.push(flushed(&manager).await.written_chunks as usize);
        }
        for (from, to) in (0..300).flat_map(|from| (from + 1..=300).map(move |to| (from, to))) {
            assert!(written[to] - written[from] <= 60 + (to - from - 1), "{from}..{to}");
        }
        let slow = flushed(&manager).await;
        assert!(written[300] >= 340, "the budget was not spent: {slow:?}");
        assert_eq!(slow.written_chunks + slow.declined_writes, 1500);
        assert_eq!(status(&manager).dropped_chunks, 0);
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_is_never_reached_declines_nothing() {
    let tiers = [cpu(8 * PAGE), limited(slow(10_000 * PAGE), 1000 * A_DAY)];
    let (manager, clock) = open(&Rig::new(), &tiers).await;
    for step in 0..200 {
        clock.set(minutes(step));
        request(&manager, &chain(step as u32 / 2, 5)).await;
    }
    let slow = flushed(&manager).await;
    assert_eq!((slow.written_chunks, slow.declined_writes), (500, 0));
}

#[tokio::test(start_paused = true)]
async fn it_learns_which_prompts_come_again_whichever_those_are() {
    for (reused, unused) in [(2, 12), (12, 2)] {
        // The budget has room for the prompts that come again, and for a quarter of the others.
        let tiers = [limited(slow(10_000 * PAGE), A_DAY * (4 * reused + unused) / 4)];
        let (manager, clock) = open(&Rig::new(), &tiers).await;
        let mut hits = 0;
        for step in 5..500 {
            clock.set(minutes(step.into()));
            request(&manager, &chain(1000 + step, unused)).await;
            request(&manager, &chain(step, reused)).await;
            let found = request(&manager, &chain(step - 5, reused)).await;
            hits += if step >= 400 { found } else { 0 };
        }
        assert!(hits >= 90 * reused, "{hits} hits of {}", 100 * reused);
    }
}

#[tokio::test(start_paused = true)]
async fn a_clean_close_keeps_the_credit_and_a_crash_loop_gains_none() {
    let rig = Rig::new();
    let (manager, _) = open(&rig, &two(8)).await;
    assert_eq!(credit(&manager), 15);
    put(&manager, &chain(0, 4), PAGE).await;
    manager.close().await.unwrap();
    let (manager, _) = open(&rig, &two(8)).await;
    assert_eq!(credit(&manager), 11);
    // A manager that is never closed leaves what a killed one does.
    std::mem::forget(manager);
    for prompt in 1..4 {
        let (manager, _) = open(&rig, &two(8)).await;
        put(&manager, &chain(prompt, 4), PAGE).await;
        assert_eq!((credit(&manager), flushed(&manager).await.written_chunks), (0, 0));
        std::mem::forget(manager);
    }
    // A light load need not wait for the reserve to fill.
    let (manager, clock) = open(&rig, &two(8)).await;
    clock.set(minutes(3));
    put(&manager, &chain(9, 1), PAGE).await;
    assert_eq!(flushed(&manager).await.written_chunks, 1);
}

#[tokio::test(start_paused = true)]
async fn the_cap_holds_for_chunks_that_were_chosen_while_the_tier_was_busy() {
    let rig = Rig { staging: 4 * PAGE, ..Rig::new() };
    let (manager, _) = open(&rig, &two(200)).await;
    let gate = rig.slow.gate(Op::Put);
    put(&manager, &chain(1, 90), PAGE).await;
    drop(gate);
    let slow = flushed(&manager).await;
    assert!((1..=15).contains(&slow.written_chunks), "{slow:?}");
    assert_eq!(slow.written_chunks + slow.declined_writes, 90);
    manager.close().await.unwrap();
    let (manager, _) = open(&rig, &two(200)).await;
    assert_eq!(hits(&manager, &chain(1, 90)).await as u64, slow.written_chunks);
}

#[tokio::test(start_paused = true)]
async fn every_record_that_it_writes_can_hit_with_all_ranks_and_groups() {
    let plain = Namespace::builder("m").chunk_tokens(1).group(None, 3);
    let hybrid = plain.clone().group(Some(1), 3);
    for (namespace, groups) in [(plain, 1), (hybrid, 2)] {
        for tiers in [&two(64)[..], &two(64)[1..]] {
            let (rig, namespace) = (Rig::new(), namespace.clone().build().unwrap());
            let prompts = || (0..60).map(|at| chain_in(&namespace, at, 1 + at as usize % 3));
            let (manager, clock) = open(&rig, tiers).await;
            let mut now = Duration::ZERO;
            for prompt in prompts() {
                now += minutes(2);
                clock.set(now);
                hits(&manager, &prompt).await;
                // The credit grows between the parts, and each still has to go the way of the first.
                for part in 0..3 * groups {
                    put(&manager, &prompt.part(part / 3, part % 3).unwrap(), PAGE).await;
                    now += Duration::from_secs(9);
                    clock.set(now);
                }
            }
            assert!(flushed(&manager).await.declined_writes > 100);
            manager.close().await.unwrap();
            let (manager, mut usable) = (rig.open(&[slow(10_000 * PAGE)]).await, 0);
            for prompt in prompts() {
                usable += 3 * groups * hits(&manager, &prompt).await;
            }
            assert!(usable > 100, "{usable}");
            assert_eq!(records(&rig.slow).len(), usable, "{groups} groups");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn ram_keeps_what_was_declined_and_a_hit_writes_it() {
    let rig = Rig::new();
    let (manager, clock) = open(&rig, &two(16)).await;
    put(&manager, &chain(1, 8), PAGE).await;
    put(&manager, &chain(2, 8), PAGE).await;
    let slow = flushed(&manager).await;
    assert_eq!((slow.written_chunks, slow.declined_writes), (8, 8));
    // These are newer, but the tier below has them.
    for prompt in 3..6 {
        clock.set(minutes(10 * u64::from(prompt)));
        put(&manager, &chain(prompt, 4), PAGE).await;
    }
    assert_eq!(flushed(&manager).await.written_chunks, 20);
    assert_eq!(get(&manager, &chain(2, 8), PAGE).await, 8);
    let slow = flushed(&manager).await;
    assert_eq!((slow.written_chunks, slow.hit_chunks), (28, 0));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_is_written_after_all_is_kept_no_longer_than_others() {
    let tiers = [with(cpu(16 * PAGE), "eviction", json!("lru")), two(16)[1].clone()];
    let (manager, clock) = open(&Rig::new(), &tiers).await;
    for (prompt, chunks) in [(1, 8), (2, 4), (3, 4)] {
        put(&manager, &chain(prompt, chunks), PAGE).await;
    }
    clock.set(minutes(60));
    hits(&manager, &chain(3, 4)).await;
    assert_eq!(flushed(&manager).await.written_chunks, 12);
    put(&manager, &chain(4, 12), PAGE).await;
    for (prompt, tier) in [(2, "cpu"), (3, "slow")] {
        assert_eq!(manager.explain(&chain(prompt, 4)).await.unwrap().sources[0].tier, tier);
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_is_not_written_without_its_declined_parent() {
    let (manager, clock) = open(&Rig::new(), &two(0)[1..]).await;
    put(&manager, &chain(1, 8), PAGE).await;
    assert_eq!(put(&manager, &chain(2, 2), PAGE).await, 0);
    clock.set(minutes(60));
    let mut rest = manager.store(&chain(2, 4), 2..4, PAGE, Wait::ForRoom).unwrap();
    assert!(rest.next().await.is_none());
    assert_eq!(flushed(&manager).await.declined_writes, 4);
    assert_eq!(put(&manager, &chain(2, 4), PAGE).await, 4);
}

#[tokio::test(start_paused = true)]
async fn ram_gives_up_a_declined_chunk_that_nothing_uses() {
    let tiers = [with(cpu(16 * PAGE), "eviction", json!("lru")), two(16)[1].clone()];
    let (manager, clock) = open(&Rig::new(), &tiers).await;
    put(&manager, &chain(1, 8), PAGE).await;
    put(&manager, &chain(2, 8), PAGE).await;
    for prompt in 3..150 {
        clock.set(minutes(10 * u64::from(prompt)));
        put(&manager, &chain(prompt, 4), PAGE).await;
    }
    assert_eq!(hits(&manager, &chain(2, 8)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_pinned_prompt_needs_only_the_credit() {
    let (manager, _) = open(&Rig::new(), &two(100)).await;
    put(&manager, &chain(1, 8), PAGE).await;
    put(&manager, &chain(2, 3), PAGE).await;
    assert_eq!(flushed(&manager).await.written_chunks, 8);
    manager.pin(&chain(2, 3), None).await.unwrap();
    assert_eq!((flushed(&manager).await.written_chunks, credit(&manager)), (11, 4));
    manager.pin(&chain(3, 6), None).await.unwrap();
    put(&manager, &chain(3, 6), PAGE).await;
    assert_eq!((flushed(&manager).await.written_chunks, credit(&manager)), (15, 0));
    assert_eq!(get(&manager, &chain(3, 6), PAGE).await, 6);
}

#[tokio::test(start_paused = true)]
async fn explain_names_the_budget_unless_the_chunk_was_written_later() {
    let miss = async |manager: &Manager| {
        let miss = manager.explain(&chain(2, 2)).await.unwrap().miss.unwrap();
        (miss.cause, miss.tier.unwrap())
    };
    let tiers = [cpu(4 * PAGE), limited(slow(8 * PAGE), A_DAY)];
    let tiers = tiers.map(|tier| with(tier, "eviction", json!("lru")));
    for tiers in [&tiers[..], &tiers[1..]] {
        let (manager, clock) = open(&Rig::new(), tiers).await;
        for (prompt, chunks) in [(1, 8), (2, 2), (3, 4)] {
            put(&manager, &chain(prompt, chunks), PAGE).await;
        }
        assert_eq!(miss(&manager).await, (MissCause::Declined, "slow".into()));
        clock.set(minutes(60));
        for (prompt, chunks) in [(2, 2), (4, 4), (5, 4)] {
            put(&manager, &chain(prompt, chunks), PAGE).await;
        }
        assert_eq!(miss(&manager).await, (MissCause::Evicted, "slow".into()));
    }
}

#[tokio::test(start_paused = true)]
async fn only_what_is_really_written_is_paid_for() {
    let rig = Rig { slow: Mock::new("slow").shared(), ..Rig::new() };
    let tiers = [cpu(16 * PAGE), limited(json!({"type": "slow"}), A_DAY)];
    for (written, left) in [(4, 11), (0, 15)] {
        let other_host = rig.with_new_state();
        let (manager, _) = open(&other_host, &tiers).await;
        put(&manager, &chain(1, 4), PAGE).await;
        assert_eq!((flushed(&manager).await.written_chunks, credit(&manager)), (written, left));
    }
    // The payloads repeat, so they compress to almost nothing.
    let tiers = [with(two(16)[1].clone(), "compression", json!("lossless"))];
    let (manager, _) = open(&Rig::new(), &tiers).await;
    put(&manager, &chain(1, 4), PAGE).await;
    assert_eq!(flushed(&manager).await.written_chunks, 4);
    assert!(credit(&manager) > 11);
}

#[tokio::test(start_paused = true)]
async fn a_budget_too_small_for_one_chunk_has_a_notice() {
    let (manager, _) = open(&Rig::new(), &two(100)).await;
    put(&manager, &chain(1, 1), 61 * PAGE).await;
    let slow = flushed(&manager).await;
    assert_eq!(slow.declined_writes, 1);
    assert!(slow.notices.concat().contains("more than its write_budget allows"), "{slow:?}");
}

#[test]
fn it_is_refused_where_it_makes_no_sense() {
    let rig = Rig { slow: Mock::new("slow").shared(), ..Rig::new() };
    let shared = |key, value| limited(with(json!({"type": "slow"}), key, value), A_DAY);
    for (tiers, problem) in [
        (vec![limited(cpu(PAGE), A_DAY)], "RAM does not wear"),
        (vec![cpu(PAGE), shared("read_only", json!(true))], "is given with read_only"),
        (vec![cpu(PAGE), shared("write", json!("on_evict"))], "is given with write: on_evict"),
        (vec![cpu(PAGE), shared("write", json!("on_reuse"))], "is given with write: on_reuse"),
    ] {
        let error = rig.builder(&tiers).check().unwrap_err().to_string();
        assert!(error.contains("write_budget: ") && error.contains(problem), "{error}");
    }
    let error = Config::from_value(json!({"tiers": [limited(slow(PAGE), 0)]})).unwrap_err();
    assert!(error.to_string().contains("write_budget: is zero"), "{error}");
}
