//! What a lookup of a long prompt asks of a shared tier.

use std::{collections::HashSet, time::Duration};

use kvrack_manager::{Chain, Manager};
use kvrack_mock::Op;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    parts::{chain_of, put_one},
    rig::*,
    shared::{fleet, put_all, store},
};

fn roomy_fleet() -> Rig {
    Rig { staging: 64 * MIB, ..fleet() }
}

/// A lookup by a host that knows nothing yet: its hit, its round trips and the keys asked for.
async fn cold_lookup(rig: &Rig, chain: &Chain) -> (Manager, [usize; 3]) {
    let manager = rig.open(&[with(store(), "options", json!({"latency": "10ms"}))]).await;
    let (start, asked) = (Instant::now(), rig.slow.count(Op::Contains));
    let hit = hits(&manager, chain).await;
    let trips = start.elapsed().div_duration_f64(Duration::from_millis(10)).round() as usize;
    (manager, [hit, trips, (rig.slow.count(Op::Contains) - asked) as usize])
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_has_stopped_early_ends_the_hit_and_few_keys_are_asked_for() {
    let (rig, whole) = (roomy_fleet(), chain_of(&[(None, 16)], 1, 512));
    let writer = rig.open(&[store()]).await;
    for rank in 0..16 {
        let part = whole.part(0, rank).unwrap().prefix(if rank == 5 { 501 } else { 512 });
        put_all(&writer, &part).await;
    }
    writer.close().await.unwrap();
    let (manager, [hit, trips, asked]) = cold_lookup(&rig, &whole).await;
    assert!(hit == 501 && trips <= 4 && asked < 600, "{hit}, {trips}, {asked}");
    for rank in 0..16 {
        let part = whole.part(0, rank).unwrap();
        assert_eq!(load(&manager.claim(&part, 0..501).await, &part, PAGE).await, 501);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hit_of_any_length_in_a_prompt_of_60_000_chunks_is_exact_within_four_round_trips() {
    let (rig, prompt) = (roomy_fleet(), chain(1, 60_000));
    for stored in [0, 3, 4, 5, 238, 239, 240, 4099] {
        let writer = rig.open(&[store()]).await;
        put_all(&writer, &prompt.prefix(stored)).await;
        writer.close().await.unwrap();
        let (_, [hit, trips, asked]) = cold_lookup(&rig, &prompt).await;
        assert!(hit == stored && trips <= 4 && asked < 600, "{stored}: {hit}, {trips}, {asked}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_missing_between_samples_ends_the_load_and_is_stored_again() {
    let (rig, prompt) = (roomy_fleet(), chain(1, 5000));
    let writer = rig.open(&[store()]).await;
    put_all(&writer, &prompt.prefix(1001)).await;
    let before: HashSet<_> = rig.slow.keys().into_iter().collect();
    put_all(&writer, &prompt.prefix(1002)).await;
    let lost = rig.slow.keys().into_iter().find(|key| !before.contains(key));
    put_all(&writer, &prompt).await;
    writer.close().await.unwrap();
    assert!(rig.slow.delete(lost.unwrap()));
    let (manager, [hit, ..]) = cold_lookup(&rig, &prompt).await;
    assert_eq!((hit, get(&manager, &prompt, PAGE).await), (5000, 1001));
    assert_eq!(hits(&manager, &prompt).await, 1001);
    put_all(&manager, &prompt).await;
    assert_eq!(rig.slow.keys().len(), 5000);
}

#[tokio::test(start_paused = true)]
async fn a_window_that_is_kept_in_one_place_is_found_however_far_back_that_is() {
    for end in [0, 3, 8, 1001, 1993, 2000_usize] {
        let groups = [(None, 1), (Some(2), 2), (Some(8), 2)];
        let (rig, whole) = (roomy_fleet(), chain_of(&groups, 1, 2000));
        let writer = rig.open(&[store()]).await;
        put_all(&writer, &whole.part(0, 0).unwrap()).await;
        for (group, width, rank) in [(1, 2, 0), (1, 2, 1), (2, 8, 0), (2, 8, 1)] {
            for chunk in end.saturating_sub(width)..end {
                put_one(&writer, &whole.part(group, rank).unwrap(), chunk).await;
            }
        }
        // The remains of another window, which serve nothing.
        put_one(&writer, &whole.part(2, 0).unwrap(), 1504).await;
        writer.close().await.unwrap();
        let (_, [hit, trips, asked]) = cold_lookup(&rig, &whole).await;
        assert!(hit == end && trips <= 9 && asked < 2000 + 500, "{end}: {hit}, {trips}, {asked}");
    }
}
