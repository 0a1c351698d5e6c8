//! A pin keeps a prompt in every tier, until it is ended, runs out or is cleared.

use std::{fs, time::Duration};

use kvrack_backend::ErrorKind;
use kvrack_manager::{Manager, Namespace, Scope};
use serde_json::json;

use crate::{parts::chain_of, rig::*};

/// Stores so many chunks, and hits each prompt, so that no policy prefers an old one.
async fn flood(manager: &Manager, first: u32, chunks: u32) {
    for prompt in (first..first + chunks / 4).map(|prompt| chain(prompt, 4)) {
        put(manager, &prompt, PAGE).await;
        hits(manager, &prompt).await;
    }
}

fn files(rig: &Rig) -> usize {
    fs::read_dir(rig.state.path().join("pins")).unwrap().count()
}

#[tokio::test(start_paused = true)]
async fn a_pinned_prompt_outlasts_a_flood_and_a_restart_under_every_policy() {
    for policy in ["learned", "lru", "fifo", "mru", "lfu"] {
        let (rig, pinned) = (Rig::new(), chain(1, 4));
        let tiers = [cpu(16 * PAGE), slow(32 * PAGE)].map(|it| with(it, "eviction", json!(policy)));
        let manager = rig.open(&tiers).await;
        put(&manager, &pinned, PAGE).await;
        assert_eq!(manager.pin(&pinned, None).await.unwrap().held_tokens, 4);
        flood(&manager, 100, 3200).await;
        assert_eq!(get(&manager, &pinned, PAGE).await, 4, "{policy}");
        assert_eq!(tier(&manager, "cpu").hit_chunks, 4, "{policy}");
        manager.close().await.unwrap();

        let manager = rig.open(&tiers).await;
        flood(&manager, 1000, 3200).await;
        assert_eq!(get(&manager, &pinned, PAGE).await, 4, "{policy}");
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_pin_takes_chunks_that_come_later_and_overrides_the_write_mode() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let tiers = [cpu(16 * PAGE), with(slow(32 * PAGE), "write", json!("on_evict"))];
    let manager = rig.open(&tiers).await;
    put(&manager, &prompt.prefix(2), PAGE).await;
    let pin = manager.pin(&prompt, None).await.unwrap();
    assert_eq!((pin.tokens, pin.held_tokens, pin.model.as_str()), (4, 2, "model"));
    flood(&manager, 100, 400).await;
    put(&manager, &prompt, PAGE).await;
    flood(&manager, 200, 400).await;
    assert_eq!(status(&manager).pins[0].held_tokens, 4);
    manager.close().await.unwrap();

    // The pinned chunks are the oldest, so a smaller tier would otherwise drop them first.
    let manager = rig.open(&[slow(16 * PAGE)]).await;
    assert_eq!(get(&manager, &prompt, PAGE).await, 4);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_pin_covers_every_rank_and_layer_group() {
    let (rig, whole) = (Rig::new(), chain_of(&[(None, 2), (Some(1), 1)], 1, 2));
    let manager = rig.open(&[cpu(24 * PAGE)]).await;
    for (group, rank) in [(0, 0), (0, 1), (1, 0)] {
        put(&manager, &whole.part(group, rank).unwrap(), PAGE).await;
    }
    manager.pin(&whole, None).await.unwrap();
    flood(&manager, 100, 400).await;
    assert_eq!(hits(&manager, &whole).await, 2);
    assert_eq!(tier(&manager, "cpu").pinned_bytes, 6 * PAGE as u64);
}

#[tokio::test(start_paused = true)]
async fn pins_that_share_a_prefix_count_it_once_and_end_apart() {
    let (rig, long) = (Rig::new(), chain(1, 4));
    let manager = rig.open(&[with(cpu(16 * PAGE), "eviction", json!("lru"))]).await;
    put(&manager, &long, PAGE).await;
    manager.pin(&long.prefix(2), None).await.unwrap();
    manager.pin(&long, None).await.unwrap();
    manager.pin(&long, None).await.unwrap();
    assert_eq!(tier(&manager, "cpu").pinned_bytes, 4 * PAGE as u64);
    assert!(manager.unpin(&long).await.unwrap());
    assert!(!manager.unpin(&long).await.unwrap());
    assert_eq!((hits(&manager, &long).await, files(&rig)), (4, 1));
    flood(&manager, 100, 40).await;
    assert_eq!(hits(&manager, &long).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_pin_holds_off_the_ttl_until_its_own_time_has_run_out() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let manager = rig.open(&[with(cpu(MIB), "ttl", json!("10s"))]).await;
    put(&manager, &prompt, PAGE).await;
    manager.pin(&prompt, Some(Duration::from_secs(5))).await.unwrap();
    manager.pin(&prompt, Some(Duration::from_secs(100))).await.unwrap();
    pass(98).await;
    assert_eq!((tier(&manager, "cpu").chunks, status(&manager).pins.len()), (2, 1));
    pass(5).await;
    assert_eq!((tier(&manager, "cpu").chunks, status(&manager).pins.len(), files(&rig)), (2, 0, 0));
    pass(10).await;
    assert_eq!(tier(&manager, "cpu").chunks, 0);
}

#[tokio::test(start_paused = true)]
async fn a_clear_ends_the_pins_in_its_scope_for_good() {
    let (rig, tiers) = (Rig::new(), [cpu(MIB), slow(MIB)]);
    let of =
        |salt| chain_in(&Namespace::builder("m").chunk_tokens(1).salt(salt).build().unwrap(), 1, 2);
    let manager = rig.open(&tiers).await;
    for prompt in [of("a"), of("b")] {
        put(&manager, &prompt, PAGE).await;
        manager.pin(&prompt, None).await.unwrap();
    }
    manager.clear(Scope::Tenant(b"a".into())).await.unwrap();
    assert_eq!(
        (hits(&manager, &of("a")).await, status(&manager).pins.len(), files(&rig)),
        (0, 1, 1)
    );
    manager.close().await.unwrap();

    let manager = rig.open(&tiers).await;
    assert_eq!(status(&manager).pins[0].model, "m");
    assert!(!manager.unpin(&of("a")).await.unwrap());
    assert!(manager.unpin(&of("b")).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn pins_stay_within_each_tiers_limit() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(16 * PAGE), slow(MIB)]).await;
    put(&manager, &chain(1, 1), PAGE).await;
    let refusal = manager.pin(&chain(1, 5), None).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Full);
    let said = "tier \"cpu\": this prompt needs 20 KiB, and pins hold 0 B of the 16 KiB";
    assert!(refusal.to_string().starts_with(said), "{refusal}");
    assert!(status(&manager).pins.is_empty());

    // Its size is not known yet, so the limit holds as its chunks come.
    manager.pin(&chain(2, 9), None).await.unwrap();
    put(&manager, &chain(2, 9), PAGE).await;
    let pinned = ["cpu", "slow"].map(|name| tier(&manager, name).pinned_bytes as usize / PAGE);
    assert_eq!(pinned, [4, 9]);
    let shrink = manager.resize("cpu", 8 * PAGE as u64, Duration::from_secs(9)).await;
    assert!(shrink.unwrap_err().to_string().contains("pins hold 16 KiB of it"));
    manager.close().await.unwrap();

    let manager = rig.open(&[with(cpu(16 * PAGE), "pin_limit", json!("0%")), slow(MIB)]).await;
    put(&manager, &chain(1, 5), PAGE).await;
    assert_eq!(manager.pin(&chain(1, 5), None).await.unwrap().held_tokens, 5);
    assert_eq!(tier(&manager, "cpu").pinned_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_pin_that_was_over_the_limit_gets_the_room_of_an_unpin_and_of_a_resize() {
    let (rig, first, second) = (Rig::new(), chain(1, 4), chain(2, 8));
    let manager = rig.open(&[cpu(16 * PAGE)]).await;
    for prompt in [&first, &second] {
        manager.pin(prompt, None).await.unwrap();
        put(&manager, prompt, PAGE).await;
    }
    manager.unpin(&first).await.unwrap();
    assert_eq!(status(&manager).pins[0].held_tokens, 4);
    manager.resize("cpu", 32 * PAGE as u64, Duration::from_secs(9)).await.unwrap();
    pass(2).await;
    flood(&manager, 100, 400).await;
    assert_eq!(hits(&manager, &second).await, 8);
}

#[tokio::test(start_paused = true)]
async fn a_pin_that_runs_out_in_one_manager_leaves_the_file_that_another_has_renewed() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let one = rig.open(&[cpu(MIB)]).await;
    one.pin(&prompt, Some(Duration::from_secs(5))).await.unwrap();
    let other = rig.open(&[cpu(MIB)]).await;
    one.pin(&prompt, None).await.unwrap();
    pass(10).await;
    assert_eq!([status(&one).pins.len(), status(&other).pins.len(), files(&rig)], [1, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_pin_that_cannot_be_saved_is_refused_and_a_damaged_one_stops_no_start() {
    let rig = Rig::new();
    let (manager, folder) = (rig.open(&[cpu(MIB)]).await, rig.state.path().join("pins"));
    fs::write(&folder, "in the way").unwrap();
    let refusal = manager.pin(&chain(1, 1), None).await.unwrap_err();
    assert!(refusal.to_string().contains("set state_dir to a writable folder"), "{refusal}");
    assert!(status(&manager).pins.is_empty());
    assert!(manager.pin(&chain(1, 0), None).await.unwrap_err().to_string().contains("shorter"));

    fs::remove_file(&folder).unwrap();
    manager.pin(&chain(1, 1), None).await.unwrap();
    fs::write(folder.join("other"), "{}\nno chain").unwrap();
    assert_eq!(status(&rig.open(&[cpu(MIB)]).await).pins.len(), 1);
}
