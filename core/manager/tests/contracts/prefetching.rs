//! A prefetch brings a prompt into RAM, and counts as no hit.

use kvrack_mock::Op;

use crate::{parts::chain_of, rig::*};

#[tokio::test(start_paused = true)]
async fn a_prefetched_prompt_is_served_from_a_ram_that_was_full_of_hotter_ones() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[cpu(16 * PAGE), slow(MIB)], &prompt, PAGE).await;
    for hot in (2..6).cycle().take(40) {
        put(&manager, &chain(hot, 4), PAGE).await;
        hits(&manager, &chain(hot, 4)).await;
    }
    let before = status(&manager);
    assert_eq!(manager.prefetch(&chain(1, 9)).await.unwrap(), 4);
    let after = status(&manager);
    assert_eq!((after.looked_up_tokens, after.loaded_tokens), (before.looked_up_tokens, 0));
    assert_eq!(after.tiers[1].hit_chunks, 0);

    let reads = rig.slow.count(Op::Get);
    assert_eq!(get(&manager, &prompt, PAGE).await, 4);
    assert_eq!(rig.slow.count(Op::Get), reads);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn it_reads_every_rank_and_of_a_window_only_what_the_hit_needs() {
    let (rig, whole) = (Rig::new(), chain_of(&[(None, 2), (Some(2), 1)], 1, 5));
    let manager = rig.open(&[slow(MIB)]).await;
    for (group, rank) in [(0, 0), (0, 1), (1, 0)] {
        put(&manager, &whole.part(group, rank).unwrap(), PAGE).await;
    }
    manager.close().await.unwrap();
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    assert_eq!(manager.prefetch(&whole).await.unwrap(), 5);
    assert_eq!(tier(&manager, "cpu").chunks, 2 * 5 + 2);
}

#[tokio::test(start_paused = true)]
async fn of_a_prompt_that_is_larger_than_ram_it_keeps_the_start() {
    let (rig, prompt) = (Rig::new(), chain(1, 12));
    let manager = rig.cold(&[cpu(4 * PAGE), slow(MIB)], &prompt, PAGE).await;
    assert_eq!(manager.prefetch(&prompt).await.unwrap(), 12);
    let sources = manager.explain(&prompt).await.unwrap().sources;
    let runs: Vec<_> = sources.into_iter().map(|it| (it.is_ram, it.chunks)).collect();
    assert_eq!(runs, [(true, 0..4), (false, 4..12)]);
}
