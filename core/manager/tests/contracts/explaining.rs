//! `explain` names the cause of each kind of miss.

use kvrack_manager::{Chain, Manager, MissCause, Scope, Wait};
use kvrack_mock::{Fault, Op};
use serde_json::json;

use crate::{parts::chain_of, rig::*};

#[track_caller]
fn assert_miss(manager: &Manager, chain: &Chain, hit: usize, cause: MissCause, tier: Option<&str>) {
    let found = futures_util::FutureExt::now_or_never(manager.explain(chain)).unwrap().unwrap();
    let miss = found.miss.unwrap();
    assert_eq!((found.hit_tokens, miss.cause, miss.tier.as_deref()), (hit, cause, tier));
}

#[tokio::test(start_paused = true)]
async fn a_hit_has_its_tiers_and_what_follows_it_was_never_stored() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[cpu(MIB), slow(MIB)], &prompt, PAGE).await;
    get(&manager, &prompt.prefix(1), PAGE).await;
    pass(7).await;
    let found = manager.explain(&prompt).await.unwrap();
    let runs: Vec<_> = found.sources.iter().map(|it| (&*it.tier, it.chunks.clone())).collect();
    assert_eq!((runs, &found.miss), (vec![("cpu", 0..1), ("slow", 1..4)], &None));
    assert_miss(&manager, &chain(1, 6), 4, MissCause::NeverStored, None);
    assert_eq!(manager.explain(&chain(2, 1)).await.unwrap().miss.unwrap().seconds_ago, Some(7));
    assert_eq!(status(&manager).looked_up_chunks, 1);
}

#[tokio::test(start_paused = true)]
async fn an_eviction_is_that_of_the_last_tier_and_to_explain_protects_nothing() {
    let rig = Rig::new();
    let tiers = [cpu(2 * PAGE), slow(6 * PAGE)].map(|it| with(it, "eviction", json!("lru")));
    let manager = rig.open(&tiers).await;
    for prompt in [chain(1, 4), chain(2, 2), chain(3, 2)] {
        manager.explain(&chain(1, 4)).await.unwrap();
        put(&manager, &prompt, PAGE).await;
        manager.flush().await.unwrap();
    }
    pass(30).await;
    assert_miss(&manager, &chain(1, 4), 2, MissCause::Evicted, Some("slow"));
    assert_eq!(manager.explain(&chain(1, 4)).await.unwrap().miss.unwrap().seconds_ago, Some(30));
}

#[tokio::test(start_paused = true)]
async fn it_tells_expiry_from_a_clear() {
    let rig = Rig::new();
    let manager = rig.open(&[with(cpu(MIB), "ttl", json!("10s"))]).await;
    put(&manager, &chain(1, 2), PAGE).await;
    pass(12).await;
    put(&manager, &chain(2, 2), PAGE).await;
    manager.clear(Scope::All).await.unwrap();
    assert_miss(&manager, &chain(1, 2), 0, MissCause::Expired, Some("cpu"));
    assert_miss(&manager, &chain(2, 2), 0, MissCause::Cleared, Some("cpu"));
}

#[tokio::test(start_paused = true)]
async fn a_store_without_room_has_dropped_the_rest() {
    let rig = Rig { staging: MIB, ..Rig::new() };
    let manager = rig.open(&[slow(64 * MIB)]).await;
    let _held = rig.slow.gate(Op::Put);
    let accepted = put_as(&manager, &chain(1, 16), MIB / 4, Wait::Never).await;
    assert!((1..16).contains(&accepted));
    assert_miss(&manager, &chain(1, 16), accepted, MissCause::Dropped, Some("slow"));
}

#[tokio::test(start_paused = true)]
async fn it_tells_a_damaged_record_from_a_tier_that_is_down() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    rig.slow.damage(prompt.keys()[2]);
    get(&manager, &prompt, PAGE).await;
    assert_miss(&manager, &prompt, 2, MissCause::Lost, Some("slow"));
    rig.slow.fail(Op::Get, Fault::Hang);
    get(&manager, &prompt, PAGE).await;
    assert_miss(&manager, &prompt, 0, MissCause::Unreachable, Some("slow"));
}

#[tokio::test(start_paused = true)]
async fn a_chunk_without_one_of_its_ranks_or_groups_is_incomplete() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(MIB)]).await;
    for groups in [&[(None, 2)][..], &[(None, 1), (Some(1), 1)]] {
        let whole = chain_of(groups, 1, 2);
        put(&manager, &whole.part(0, 0).unwrap(), PAGE).await;
        assert_miss(&manager, &whole, 0, MissCause::Incomplete, None);
    }
}
