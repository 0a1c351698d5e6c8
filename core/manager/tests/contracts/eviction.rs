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
