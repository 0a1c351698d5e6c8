//! How the tree learns of what was stored before a restart.

use kvrack_manager::Manager;
use kvrack_mock::{Fault, Op};
use kvrack_radix::PrefixCache;

use crate::rig::*;

async fn restarted(rig: &Rig, tokens: u32) -> (Manager, PrefixCache) {
    let (manager, cache) = rig.open().await;
    serve(&cache, &prompt(tokens)).await;
    manager.close().await.unwrap();
    rig.open().await
}

#[tokio::test]
async fn a_salt_is_listed_in_full_and_only_once_however_many_others_come() {
    let rig = Rig::new(1, 1200);
    let (_manager, cache) = restarted(&rig, 1100).await;
    assert_eq!((matched(&cache, &[]).await, cache.records()), (0, 1100));
    for salt in 0..4200_u32 {
        cache.sequence(salt.to_le_bytes(), &[]).await.unwrap();
    }
    matched(&cache, &[]).await;
    assert_eq!(rig.mock.count(Op::Get), 1100);
}

#[tokio::test]
async fn only_a_record_that_failed_to_read_is_listed_again() {
    let rig = Rig::new(4, 64);
    let (_manager, cache) = restarted(&rig, 11).await;
    rig.mock.fail_key(Op::Get, rig.keys(SALT, &prompt(11))[2], Fault::Error);
    assert_eq!((matched(&cache, &[]).await, cache.records()), (0, 2));
    rig.mock.heal();
    assert_eq!((matched(&cache, &[]).await, cache.records()), (0, 3));
    assert_eq!(rig.mock.count(Op::Get), 4);
    assert_eq!(matched(&cache, &prompt(10)).await, 10);
}

#[tokio::test]
async fn a_record_that_never_reads_is_given_up_and_can_be_stored_again() {
    let rig = Rig::new(4, 64);
    let (manager, cache) = restarted(&rig, 11).await;
    rig.mock.fail_key(Op::Get, rig.keys(SALT, &prompt(11))[2], Fault::Error);
    for _ in 0..6 {
        assert_eq!(matched(&cache, &prompt(10)).await, 8);
    }
    assert_eq!(manager.status().await.unwrap().tiers[0].damaged_chunks, 1);
    rig.mock.heal();
    serve(&cache, &prompt(11)).await;
    assert_eq!(matched(&cache, &prompt(10)).await, 10);
}
