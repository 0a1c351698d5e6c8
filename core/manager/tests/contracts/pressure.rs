//! Leases, shared reads, and a pool that is short of room.

use futures_util::{FutureExt, future::join_all};
use kvrack_manager::{Manager, Namespace, Scope, Wait};
use kvrack_mock::Op;
use serde_json::{Value, json};

use crate::{quotas::of, rig::*};

#[tokio::test(start_paused = true)]
async fn a_prompt_larger_than_the_pool_streams_through() {
    let prompt = chain(1, 40);
    for len in [100_000, MIB] {
        let rig = Rig { staging: MIB, ..Rig::new() };
        let manager = rig.cold(&[slow(64 * MIB)], &prompt, len).await;
        let loaded = join_all((0..3).map(|_| get(&manager, &prompt, len))).await;
        assert_eq!((loaded, status(&manager).pool.mapped_bytes), (vec![40; 3], MIB as u64));
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_holds_through_a_flood_until_its_last_holder_lets_go() {
    for tiers in [[cpu(6 * PAGE)], [slow(6 * PAGE)]] {
        let (rig, prompt) = (Rig::new(), chain(0, 4));
        let manager = rig.open(&tiers).await;
        let flood = async || {
            for other in 1..20 {
                put(&manager, &chain(other, 5), PAGE).await;
            }
        };
        put(&manager, &prompt, PAGE).await;
        let (first, second) = (manager.lookup(&prompt).await, manager.lookup(&prompt).await);
        drop(first);
        flood().await;
        assert_eq!(load(&second, &prompt, PAGE).await, 4);
        drop(second);
        flood().await;
        assert_eq!(hits(&manager, &prompt).await, 0);
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_expired_and_is_then_dropped_does_not_release_anothers() {
    let (rig, prompt) = (Rig::new(), chain(0, 4));
    let manager = rig.open(&[cpu(4 * PAGE)]).await;
    put(&manager, &prompt, PAGE).await;
    let forgotten = manager.lookup(&prompt).await;
    pass(61).await;
    assert_eq!(status(&manager).leases, 0);
    let live = manager.lookup(&prompt).await;
    drop(forgotten);
    put(&manager, &chain(1, 4), PAGE).await;
    assert_eq!(load(&live, &prompt, PAGE).await, 4);
}

#[tokio::test(start_paused = true)]
async fn fifty_readers_share_one_read_and_the_one_who_began_it_may_leave() {
    let (rig, prompt) = (Rig::new(), chain(1, 1));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    let gate = rig.slow.gate(Op::Get);
    tokio::select! {
        _ = get(&manager, &prompt, PAGE) => panic!("the gate is shut"),
        () = gate.arrived(1) => {}
    }
    let readers = join_all((0..50).map(|_| get(&manager, &prompt, PAGE)));
    let (loaded, ()) = tokio::join!(readers, pass(1).map(|()| gate.open()));
    assert_eq!((loaded, rig.slow.count(Op::Get)), (vec![1; 50], 1));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_pool_drops_an_engines_store_at_once_and_a_waiting_one_at_its_deadline() {
    let rig = Rig { staging: MIB, ..Rig::new() };
    let manager = rig.open(&[slow(8 * MIB)]).await;
    let mut hog = manager.store(&chain(0, 1), 0..1, MIB, Wait::Never).unwrap();
    let slot = hog.next().await.unwrap();
    for (wait, seconds) in [(Wait::Never, 0), (Wait::ForRoom, 10)] {
        let start = tokio::time::Instant::now();
        assert_eq!(put_as(&manager, &chain(1, 3), PAGE, wait).await, 0);
        assert_eq!(start.elapsed().as_secs(), seconds);
    }
    assert_eq!(status(&manager).dropped_chunks, 6);
    let prompt = chain(1, 3);
    assert_eq!(tokio::join!(put(&manager, &prompt, PAGE), pass(5).map(|()| drop(slot))).0, 3);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_waits_for_the_pool_goes_on_when_a_lease_ends() {
    let rig = Rig { staging: PAGE, ..Rig::new() };
    let manager = rig.open(&[cpu(4 * PAGE)]).await;
    put(&manager, &chain(0, 4), PAGE).await;
    let lease = manager.lookup(&chain(0, 4)).await;
    let mut hog = manager.store(&chain(1, 1), 0..1, PAGE, Wait::Never).unwrap();
    let _slot = hog.next().await.unwrap();
    let (prompt, start) = (chain(2, 1), tokio::time::Instant::now());
    let (stored, ()) = tokio::join!(put(&manager, &prompt, PAGE), pass(1).map(|()| drop(lease)));
    assert_eq!((stored, start.elapsed().as_secs()), (1, 1));
}

/// The staging area is smaller than one large chunk, and the small chunks that are evicted lie
/// between those that stay, so each large one needs memory to be compacted.
#[tokio::test(start_paused = true)]
async fn going_from_4_kib_to_32_mib_chunks_in_a_full_tier_evicts_no_more_than_it_must() {
    const CAPACITY: usize = 96 * MIB;
    const SMALL: usize = CAPACITY / PAGE;
    let rig = Rig::new();
    let manager = rig.open(&[with(cpu(CAPACITY), "eviction", "lru".into())]).await;
    let namespace = Namespace::builder("small").chunk_tokens(1).build().unwrap();
    let small: Vec<_> =
        (0..SMALL as u32 / 8).map(|prompt| chain_in(&namespace, prompt, 8)).collect();
    for prompt in &small {
        put(&manager, prompt, PAGE).await;
    }
    for prompt in small.iter().step_by(3) {
        assert_eq!(hits(&manager, prompt).await, 8);
    }
    for large in 1..=2 {
        assert_eq!(put(&manager, &chain(0, large), 32 * MIB).await, large);
        assert_eq!(tier(&manager, "cpu").chunks as usize, SMALL * (3 - large) / 3 + large);
    }
    for prompt in small.iter().step_by(3) {
        assert_eq!(get(&manager, prompt, PAGE).await, 8);
    }
    assert_eq!(get(&manager, &chain(0, 2), 32 * MIB).await, 2);

    // And back again.
    for prompt in &small {
        assert_eq!(put(&manager, prompt, PAGE).await, 8);
    }
    assert_eq!(tier(&manager, "cpu").chunks as usize, SMALL);
    assert_at_rest(&rig, &manager).await;
}

/// A chunk of two pages for each salt, between gaps of one page, so that none can be moved.
async fn scattered(tiers: &[Value], salts: [&str; 4]) -> (Rig, Manager) {
    let rig = Rig { staging: PAGE, ..Rig::new() };
    let manager = rig.open(tiers).await;
    let filler = Namespace::builder("filler").chunk_tokens(1).build().unwrap();
    for (prompt, salt) in (0..).zip(salts) {
        put(&manager, &chain_in(&filler, prompt, 1), PAGE).await;
        put(&manager, &of(salt, prompt, 1), 2 * PAGE).await;
    }
    manager.flush().await.unwrap();
    manager.clear(Scope::Model("filler".into())).await.unwrap();
    (rig, manager)
}

#[tokio::test(start_paused = true)]
async fn compaction_spares_a_share_and_takes_the_room_from_another_tenant() {
    let quotas = json!({"tenants": [{"salt": "a", "share": bytes(8 * PAGE)}]});
    let tiers = [with(cpu(12 * PAGE), "quotas", quotas)];
    for (salts, accepted) in [(["a", "a", "a", "a"], 0), (["a", "a", "b", "a"], 1)] {
        let (_rig, manager) = scattered(&tiers, salts).await;
        assert_eq!(put(&manager, &chain(9, 1), 3 * PAGE).await, accepted);
        for (prompt, salt) in (0..).zip(salts) {
            let left = get(&manager, &of(salt, prompt, 1), 2 * PAGE).await;
            assert_eq!(left, usize::from(salt == "a"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_is_stored_where_every_run_is_broken_up_by_others_as_long() {
    for is_leased in [false, true] {
        let rig = Rig { staging: PAGE, ..Rig::new() };
        let manager = rig.open(&[with(cpu(36 * PAGE), "eviction", json!("lru"))]).await;
        for prompt in 0..12 {
            put(&manager, &chain(prompt, 1), PAGE).await;
            put(&manager, &chain(100 + prompt, 1), 2 * PAGE).await;
        }
        let mut leases =
            join_all((100..112).map(async |it| manager.lookup(&chain(it, 1)).await)).await;
        leases.retain(|_| is_leased);
        let stored = manager.put(&chain(200, 1), &[vec![7; 2 * PAGE]], Wait::Never).await;
        // Nothing can help while the long ones are leased, so it stops early.
        let expected = if is_leased { (Ok(0), 7) } else { (Ok(1), 13) };
        assert_eq!((stored, tier(&manager, "cpu").evicted_chunks), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn compaction_demotes_all_that_it_evicts() {
    let tiers = [cpu(12 * PAGE), with(slow(MIB), "write", json!("on_evict"))];
    let (rig, manager) = scattered(&tiers, ["a"; 4]).await;
    assert_eq!(put(&manager, &chain(9, 1), 5 * PAGE).await, 1);
    manager.flush().await.unwrap();
    assert_eq!((tier(&manager, "cpu").evicted_chunks, records(&rig.slow).len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_tier_that_is_full_of_leased_chunks_accepts_none() {
    let manager = Rig::new().open(&[slow(2 * PAGE)]).await;
    put(&manager, &chain(1, 2), PAGE).await;
    let _lease = manager.lookup(&chain(1, 2)).await;
    assert_eq!(
        (put(&manager, &chain(2, 3), PAGE).await, tier(&manager, "slow").evicted_chunks),
        (0, 3)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn every_call_can_run_in_a_task_of_its_own() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let task = tokio::spawn(async move {
        let manager = rig.builder(&[cpu(PAGE), slow(MIB)]).open().await?;
        manager.put(&prompt, &[[1], [2]], Wait::ForRoom).await?;
        manager.flush().await?;
        let mut chunks = [[0]; 2];
        manager.lookup(&prompt).await.read_into(&mut chunks).await?;
        manager.verify(|_, _| {}).await?;
        manager.clear(kvrack_manager::Scope::All).await?;
        manager.close().await.map(|()| chunks)
    });
    assert_eq!(task.await.unwrap(), Ok([[1], [2]]));
}
