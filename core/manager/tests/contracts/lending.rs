//! A load that borrows. To the mock, a loan is a get.

use std::{fs, time::Duration};

use kvrack_backend::{Buffer, Hint};
use kvrack_manager::{Chain, Manager, Scope, TierState};
use kvrack_mock::{Fault, Op};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::rig::*;

fn lender(capacity: usize) -> Value {
    with(slow(capacity), "options", json!({"lends": true}))
}

async fn borrow_unchecked(manager: &Manager, chain: &Chain) -> Vec<Buffer> {
    let lease = manager.lookup(chain).await;
    let (mut load, mut chunks) = (lease.borrow(0..usize::MAX), Vec::new());
    while let Some(chunk) = load.next().await {
        chunks.push(chunk);
    }
    chunks
}

/// Each has exactly the right bytes.
async fn borrow(manager: &Manager, chain: &Chain, len: usize) -> Vec<Buffer> {
    let chunks = borrow_unchecked(manager, chain).await;
    for (chunk, key) in chunks.iter().zip(chain.keys()) {
        assert!(chunk.bytes().unwrap() == payload(key, len));
    }
    chunks
}

#[tokio::test(start_paused = true)]
async fn a_loan_takes_nothing_from_the_pool_and_promotes_nothing_but_comes_first() {
    let (rig, prompt) = (Rig::new(), chain(1, 700));
    let manager = rig.cold(&[cpu(4 * MIB), lender(4 * MIB)], &prompt, PAGE).await;
    let held = borrow(&manager, &prompt, PAGE).await;
    assert_eq!((held.len(), status(&manager).pool.used_bytes), (700, 0));
    assert_eq!(get(&manager, &prompt, PAGE).await, 700);
    assert_eq!(tier(&manager, "cpu").chunks, 700);
    manager.flush().await.unwrap();
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 700);
    assert_eq!((tier(&manager, "cpu").hit_chunks, tier(&manager, "slow").hit_chunks), (0, 2100));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn chunks_from_a_queue_or_a_tier_that_does_not_lend_can_be_held_beyond_the_pool() {
    for tier in [lender(16 * MIB), slow(16 * MIB)] {
        let rig = Rig { staging: MIB, ..Rig::new() };
        let (manager, mut held) = (rig.open(&[tier]).await, Vec::new());
        for prompt in (0..8).map(|prompt| chain(prompt, 2)) {
            let gate = rig.slow.gate(Op::Put);
            assert_eq!(put(&manager, &prompt, MIB / 4).await, 2);
            held.extend(borrow(&manager, &prompt, MIB / 4).await);
            gate.open();
            manager.flush().await.unwrap();
            held.extend(borrow(&manager, &prompt, MIB / 4).await);
        }
        assert_eq!(held.len(), 32);
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_payload_is_checked_at_its_first_loan_after_an_open_or_a_store() {
    let (rig, prompt, tiers) = (Rig::new(), chain(1, 4), [lender(MIB)]);
    let manager = rig.cold(&tiers, &prompt, PAGE).await;
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 4);
    rig.slow.damage(prompt.keys()[2]);
    assert_eq!(borrow_unchecked(&manager, &prompt).await.len(), 4);
    manager.close().await.unwrap();

    let manager = rig.open(&tiers).await;
    for damaged in 1..=2 {
        assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 2);
        assert_eq!(hits(&manager, &prompt).await, 2);
        assert_eq!(tier(&manager, "slow").damaged_chunks, damaged);
        put(&manager, &prompt, PAGE).await;
        manager.flush().await.unwrap();
        assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 4);

        // What was known of a record says nothing about the next one under its key.
        manager.clear(Scope::All).await.unwrap();
        put(&manager, &prompt, PAGE).await;
        manager.flush().await.unwrap();
        rig.slow.damage(prompt.keys()[2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_loan_still_notices_a_short_or_missing_record() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[lender(MIB)], &prompt, PAGE).await;
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 4);
    rig.slow.fail_key(Op::Get, prompt.keys()[3], Fault::ShortRead);
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 3);
    rig.slow.delete(prompt.keys()[1]);
    assert_eq!(
        (borrow(&manager, &prompt, PAGE).await.len(), hits(&manager, &prompt).await),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn borrowers_share_one_loan_and_an_ordinary_load_reads_into_the_pool() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[lender(MIB)], &prompt, PAGE).await;
    let gate = rig.slow.gate(Op::Get);
    let load = async {
        gate.arrived(4).await;
        let mut load = manager.lookup(&prompt).await.load(0..1);
        tokio::join!(load.next(), async { gate.open() }).0.unwrap()
    };
    let (one, other, loaded) =
        tokio::join!(borrow(&manager, &prompt, PAGE), borrow(&manager, &prompt, PAGE), load);
    assert_eq!((one[3].span(), rig.slow.count(Op::Get)), (other[3].span(), 5));
    assert!(loaded.placement().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_lender_that_never_answers_costs_one_deadline_and_the_next_tier_serves() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.open(&[cpu(MIB), with(lender(MIB), "timeout", json!("2s"))]).await;
    put(&manager, &prompt, PAGE).await;
    manager.flush().await.unwrap();
    rig.slow.fail(Op::Get, Fault::Hang);
    let start = Instant::now();
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 4);
    assert_eq!(start.elapsed(), Duration::from_secs(2));
    assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
}

#[tokio::test(start_paused = true)]
async fn a_clear_during_a_loan_ends_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[lender(MIB)], &prompt, PAGE).await;
    // The records stay in the mock, so it is the manager that must refuse them.
    rig.slow.fail(Op::Remove, Fault::Error);
    let gate = rig.slow.gate(Op::Get);
    let clear = async {
        gate.arrived(4).await;
        manager.clear(Scope::All).await.unwrap_err();
        gate.open();
    };
    assert!(tokio::join!(borrow(&manager, &prompt, PAGE), clear).0.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_audit_logs_the_prefetch_the_loan_its_verdict_and_a_purge() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let log = rig.state.path().join("log");
    let manager =
        rig.cold(&[with(lender(MIB), "audit", json!({"path": log}))], &prompt, PAGE).await;
    rig.slow.damage(prompt.keys()[1]);
    assert_eq!(borrow(&manager, &prompt, PAGE).await.len(), 1);
    manager.hint(&prompt, 0..2, Hint::Purge).await.unwrap();
    assert!(manager.hint(&prompt, 0..3, Hint::Purge).await.is_err());
    manager.close().await.unwrap();

    let text = fs::read_to_string(log).unwrap();
    let told: Vec<_> = (text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
        .filter(|line| line["operation"] == "hint" || line["operation"] == "borrow")
        .map(|line| format!("{} {}", line["operation"], line["outcome"]).replace('"', ""))
        .collect();
    assert_eq!(told, ["hint ok", "hint ok", "borrow ok", "borrow wrong_bytes", "hint ok"]);
}
