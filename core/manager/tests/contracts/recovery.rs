//! What a restart finds.

use kvrack_backend::{ErrorKind, Factory, Header, Key, Record, Settings};
use kvrack_manager::TierState;
use kvrack_mock::{Fault, Op};
use serde_json::json;

use crate::rig::*;

async fn plant(rig: &Rig, key: Key, header: &[u8]) {
    let backend = rig.slow.open(&Settings::new("slow", None, json!({}))).await.unwrap();
    let record = Record { key, header: Header::new(header).unwrap(), payload: vec![1].into() };
    assert_eq!(backend.put(vec![record]).await, [Ok(())]);
}

#[tokio::test(start_paused = true)]
async fn what_was_flushed_survives_power_loss_and_is_found_without_a_read() {
    let (rig, tiers) = (Rig::new(), [cpu(MIB), slow(MIB)]);
    let manager = rig.open(&tiers).await;
    put(&manager, &chain(1, 5), PAGE).await;
    manager.flush().await.unwrap();
    put(&manager, &chain(1, 9), PAGE).await;
    pass(1).await;
    rig.slow.power_loss();

    let manager = rig.open(&tiers).await;
    assert_eq!((hits(&manager, &chain(1, 9)).await, rig.slow.count(Op::Get)), (5, 0));
    assert_eq!(get(&manager, &chain(1, 9), PAGE).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_smaller_capacity_keeps_the_latest_prompts_and_only_prefixes() {
    let rig = Rig::new();
    let manager = rig.open(&[slow(MIB)]).await;
    for (prompt, chunks) in [(1, 3), (2, 4), (3, 4), (1, 6)] {
        put(&manager, &chain(prompt, chunks), PAGE).await;
    }
    manager.close().await.unwrap();

    let manager = rig.open(&[slow(8 * PAGE)]).await;
    assert_eq!(rig.slow.used_bytes(), 8 * PAGE as u64);
    for (prompt, left) in [(1, 6), (2, 0), (3, 2)] {
        assert_eq!(get(&manager, &chain(prompt, 6), PAGE).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_with_a_bad_header_is_dropped_and_counted() {
    let rig = Rig::new();
    plant(&rig, chain(1, 1).keys()[0], b"not a header").await;
    let manager = rig.open(&[slow(MIB)]).await;
    assert_eq!((hits(&manager, &chain(1, 1)).await, tier(&manager, "slow").damaged_chunks), (0, 1));
    assert_eq!(rig.slow.keys(), []);
    assert_eq!(manager.verify(|_, _| {}).await.unwrap()[0].damaged, 1);
}

#[tokio::test(start_paused = true)]
async fn records_of_a_newer_version_stop_the_start_and_nothing_is_removed() {
    let (rig, key, version) = (Rig::new(), Key::new([7; 32]), [3, 0]);
    rig.cold(&[slow(MIB)], &chain(1, 5), PAGE).await.close().await.unwrap();
    let sum = kvrack_kernels::checksum(&[key.as_bytes(), &version]).to_le_bytes();
    plant(&rig, key, &[&version[..], &sum].concat()).await;
    let error = rig.builder(&[slow(PAGE)]).open().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    pass(100).await;
    assert_eq!(rig.slow.keys().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_tier_that_cannot_be_scanned_joins_later_without_what_was_cleared_meanwhile() {
    for (clear, left) in [(false, 5), (true, 0)] {
        let (rig, prompt) = (Rig::new(), chain(1, 5));
        rig.cold(&[slow(MIB)], &prompt, PAGE).await.close().await.unwrap();
        rig.slow.fail(Op::Scan, Fault::Error);
        let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
        assert_eq!(tier(&manager, "slow").state, TierState::Bypassed);
        if clear {
            manager.clear(kvrack_manager::Scope::All).await.unwrap_err();
        }
        rig.slow.heal();
        pass(31).await;
        assert_eq!(get(&manager, &prompt, PAGE).await, left);
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn ram_serves_while_a_slower_tier_is_still_being_scanned() {
    let (rig, old, new) = (Rig::new(), chain(1, 5), chain(2, 3));
    rig.cold(&[slow(MIB)], &old, PAGE).await.close().await.unwrap();
    let gate = rig.slow.gate(Op::Scan);
    let manager = rig.builder(&[cpu(MIB), slow(MIB)]).open_early().await.unwrap();
    assert_eq!(
        (tier(&manager, "slow").state, hits(&manager, &old).await),
        (TierState::Recovering, 0)
    );
    assert_eq!((put(&manager, &new, PAGE).await, get(&manager, &new, PAGE).await), (3, 3));
    gate.open();
    pass(1).await;
    assert_eq!(get(&manager, &old, PAGE).await, 5);
}
