//! What a full tier keeps.

use kvrack_manager::Wait;
use kvrack_mock::Op;
use serde_json::json;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn what_survives_of_a_prompt_stored_over_several_calls_is_a_prefix() {
    for policy in ["learned", "lru"] {
        let (rig, prompt) = (Rig::new(), chain(0, 12));
        let manager = rig.open(&[with(cpu(10 * PAGE), "eviction", json!(policy))]).await;
        for (other, start) in (1..).zip((0..12).step_by(3)) {
            let mut store = manager.store(&prompt, start..start + 3, PAGE, Wait::ForRoom).unwrap();
            while let Some(slot) = store.next().await {
                store.commit(slot);
            }
            put(&manager, &chain(other, 2), PAGE).await;
        }
        assert_eq!(hits(&manager, &chain(4, 2)).await, 2);
        assert_eq!(hits(&manager, &prompt).await, 8, "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_policy_gives_up_another_prompt() {
    for (policy, evicted) in [("lru", 1), ("fifo", 0), ("lfu", 2), ("mru", 3)] {
        let manager = Rig::new().open(&[with(cpu(4 * PAGE), "eviction", json!(policy))]).await;
        for prompt in 0..4 {
            put(&manager, &chain(prompt, 1), PAGE).await;
        }
        for prompt in [1, 1, 2, 0, 0, 3, 3] {
            hits(&manager, &chain(prompt, 1)).await;
        }
        put(&manager, &chain(4, 1), PAGE).await;
        for prompt in 0..5 {
            let expected = usize::from(prompt != evicted);
            assert_eq!(hits(&manager, &chain(prompt, 1)).await, expected, "{policy}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_promotes_as_much_of_a_prompts_head_as_fits() {
    let (rig, prompt) = (Rig::new(), chain(1, 10));
    let manager = rig.cold(&[cpu(4 * PAGE), slow(MIB)], &prompt, PAGE).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 10);
    assert_eq!(get(&manager, &chain(1, 4), PAGE).await, 4);
    assert_eq!((tier(&manager, "cpu").hit_chunks, rig.slow.count(Op::Get)), (4, 10));
}

#[tokio::test(start_paused = true)]
async fn ram_serves_the_very_buffer_that_was_filled() {
    let (manager, prompt) = (Rig::new().open(&[cpu(MIB)]).await, chain(1, 1));
    let mut store = manager.store(&prompt, 0..1, PAGE, Wait::ForRoom).unwrap();
    let slot = store.next().await.unwrap();
    let filled = slot.buffer.span();
    store.commit(slot);
    manager.flush().await.unwrap();
    assert_eq!(manager.lookup(&prompt).await.load(0..1).next().await.unwrap().span(), filled);
}

#[tokio::test(start_paused = true)]
async fn one_missing_record_shows_the_others_that_a_store_has_lost() {
    let (rig, prompts) = (Rig::new(), [1, 2, 3].map(|prompt| chain(prompt, 4)));
    let manager = rig.open(&[slow(MIB)]).await;
    for prompt in &prompts {
        put(&manager, prompt, PAGE).await;
    }
    manager.flush().await.unwrap();
    assert!(prompts[..2].iter().all(|prompt| rig.slow.delete(prompt.keys()[2])));
    assert_eq!(get(&manager, &prompts[0], PAGE).await, 2);
    pass(1).await;
    assert_eq!([hits(&manager, &prompts[1]).await, hits(&manager, &prompts[2]).await], [2, 4]);
}

#[tokio::test]
async fn learned_knows_after_a_restart_which_prompts_return() {
    /// Short and long prompts take turns, and the short ones come again just after `lru` has lost them.
    async fn hits_in(manager: &kvrack_manager::Manager, requests: std::ops::Range<u32>) -> usize {
        let mut all = 0;
        for request in requests.clone() {
            let prompt = chain(request, [3, 12][request as usize % 2]);
            hits(manager, &prompt).await;
            put(manager, &prompt, PAGE).await;
            if request % 2 == 0 && request >= requests.start + 60 {
                all += hits(manager, &chain(request - 60, 3)).await / 3;
            }
        }
        all
    }
    let (trained, tiers) = (Rig::new(), [cpu(400 * PAGE)]);
    let first = trained.builder(&tiers).open_early().await.unwrap();
    hits_in(&first, 0..600).await;
    // As a reload does, which never closes the manager.
    kvrack_manager::service::of(&first).restart().unwrap().close_stores().await;
    let mut results = Vec::new();
    for rig in [trained, Rig::new()] {
        results.push(hits_in(&rig.builder(&tiers).open_early().await.unwrap(), 1000..1120).await);
    }
    assert!(results[0] >= 25 && results[1] < 15, "{results:?} of 30");
}
