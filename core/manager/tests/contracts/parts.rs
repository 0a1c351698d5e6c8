//! Several layer groups and ranks.

use kvrack_manager::{Chain, Manager, Namespace, Wait};

use crate::rig::*;

pub(crate) fn chain_of(groups: &[(Option<usize>, usize)], prompt: u32, chunks: usize) -> Chain {
    let builder = Namespace::builder("model").chunk_tokens(1);
    let builder =
        groups.iter().fold(builder, |builder, (window, ranks)| builder.group(*window, *ranks));
    chain_in(&builder.build().unwrap(), prompt, chunks)
}

pub(crate) async fn put_one(manager: &Manager, part: &Chain, index: usize) {
    let mut store = manager.store(part, index..index + 1, PAGE, Wait::ForRoom).unwrap();
    let mut slot = store.next().await.unwrap();
    slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&part.keys()[index], PAGE));
    store.commit(slot);
}

#[tokio::test(start_paused = true)]
async fn a_hit_is_what_every_rank_has_and_each_loads_its_own_bytes() {
    let (manager, whole) = (Rig::new().open(&[cpu(MIB)]).await, chain_of(&[(None, 3)], 1, 6));
    let parts = [0, 1, 2].map(|rank| whole.part(0, rank).unwrap());
    for ((part, stored), hit) in parts.iter().zip([6, 4, 5]).zip([0, 0, 4]) {
        put(&manager, &part.prefix(stored), PAGE).await;
        assert_eq!(hits(&manager, &whole).await, hit);
    }
    let (lease, counted) = (manager.lookup(&whole).await, status(&manager).hit_chunks);
    for part in &parts {
        assert_eq!(load(&manager.claim(part, 0..4).await, part, PAGE).await, 4);
    }
    assert_eq!(status(&manager).hit_chunks, counted);
    assert!(lease.load(0..4).next().await.is_none() && lease.read_into(&mut [[0]]).await.is_err());
    assert!(manager.store(&whole, 0..1, PAGE, Wait::Never).is_err() && whole.part(0, 3).is_err());
}

#[tokio::test(start_paused = true)]
async fn the_ranks_of_a_chunk_are_evicted_together_also_after_a_restart() {
    let (rig, tiers) = (Rig::new(), [slow(9 * PAGE)]);
    let mut manager = rig.open(&tiers).await;
    let whole = chain_of(&[(None, 2)], 1, 4);
    for rank in 0..2 {
        put(&manager, &whole.part(0, rank).unwrap(), PAGE).await;
    }
    for (others, left) in [(2, 3), (4, 2)] {
        put(&manager, &chain(9, others), PAGE).await;
        manager.close().await.unwrap();
        assert_eq!(rig.slow.keys().len(), 2 * left + others);
        manager = rig.open(&tiers).await;
        assert_eq!(hits(&manager, &whole).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hit_ends_where_every_group_can_and_leases_only_what_it_needs() {
    let manager = Rig::new().open(&[cpu(20 * PAGE)]).await;
    let whole = chain_of(&[(None, 1), (Some(2), 1), (Some(1), 1)], 1, 8);
    let [full, window, state] = [0, 1, 2].map(|group| whole.part(group, 0).unwrap());
    put(&manager, &full.prefix(7), PAGE).await;
    for index in [0, 1, 3, 4, 6, 7] {
        put_one(&manager, &window, index).await;
    }
    for (index, hit) in [(3, 0), (1, 2), (7, 2), (6, 2), (4, 5)] {
        put_one(&manager, &state, index).await;
        assert_eq!(hits(&manager, &whole).await, hit);
    }

    let lease = manager.lookup(&whole).await;
    put(&manager, &chain(9, 30), PAGE).await;
    assert_eq!(hits(&manager, &chain(9, 30)).await, 20 - (5 + 2 + 1));
    for (part, start) in [(&full, 0), (&window, 3), (&state, 4)] {
        let claimed = manager.claim(part, start..lease.chunks()).await;
        let first = claimed.load(start..5).next().await.unwrap();
        assert_eq!(
            (claimed.chunks(), first.bytes().unwrap()),
            (5, &*payload(&part.keys()[start], PAGE))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_one_group_loses_after_the_lookup_shrinks_the_hit_for_all() {
    // The recurrent group has a state after chunks 1 and 5 only.
    for (group, lost, left) in [(0, 4, 2), (0, 1, 0), (1, 5, 2)] {
        let (rig, whole) = (Rig::new(), chain_of(&[(None, 1), (Some(1), 1)], 1, 6));
        let manager = rig.open(&[slow(MIB)]).await;
        let parts = [0, 1].map(|group| whole.part(group, 0).unwrap());
        put(&manager, &parts[0], PAGE).await;
        put_one(&manager, &parts[1], 1).await;
        put_one(&manager, &parts[1], 5).await;
        manager.flush().await.unwrap();

        let lease = manager.lookup(&whole).await;
        assert!(rig.slow.delete(parts[group].keys()[lost]));
        let claim = manager.claim(&parts[group], lost..6).await;
        assert_eq!((lease.chunks(), claim.chunks()), (6, 6));
        assert!(claim.load(lost..6).next().await.is_none());
        assert_eq!(hits(&manager, &whole).await, left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_device_with_room_for_one_rank_of_two_fails_the_flush() {
    let small = with(slow(MIB), "options", serde_json::json!({"capacity": bytes(PAGE)}));
    let (manager, whole) = (Rig::new().open(&[small]).await, chain_of(&[(None, 2)], 1, 1));
    for rank in 0..2 {
        put(&manager, &whole.part(0, rank).unwrap(), PAGE).await;
        assert_eq!(manager.flush().await.is_ok(), rank == 0);
    }
}
