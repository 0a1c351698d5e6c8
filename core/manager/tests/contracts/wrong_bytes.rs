//! The right bytes or a miss.

use kvrack_backend::ErrorKind;
use kvrack_manager::{TierState, Wait};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::json;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_failed_write_is_a_miss_also_after_reopening_and_can_be_stored_again() {
    let (rig, prompt, tiers) = (Rig::new(), chain(1, 6), [slow(MIB)]);
    let manager = rig.open(&tiers).await;
    rig.slow.fail_key(Op::Put, prompt.keys()[3], Fault::Error);
    put(&manager, &prompt, PAGE).await;
    let error = manager.flush().await.unwrap_err().to_string();
    assert!(error.starts_with("tier \"slow\": 1 chunks were not written"), "{error}");
    assert_eq!(hits(&manager, &prompt).await, 3);
    manager.close().await.unwrap();

    rig.slow.heal();
    let manager = rig.open(&tiers).await;
    assert_eq!(hits(&manager, &prompt).await, 3);
    put(&manager, &prompt, PAGE).await;
    assert_eq!(status(&manager).stored_chunks, 1);
    assert_eq!(get(&manager, &prompt, PAGE).await, 6);
}

#[tokio::test(start_paused = true)]
async fn a_load_that_fails_at_chunk_k_reports_exactly_k_and_touches_no_later_buffer() {
    for fault in [Fault::Error, Fault::ShortRead, Fault::Damage] {
        let (rig, prompt) = (Rig::new(), chain(1, 8));
        let manager = rig.cold(&[cpu(MIB), slow(MIB)], &prompt, 100).await;
        rig.slow.fail_key(Op::Get, prompt.keys()[5], fault);
        let mut buffers = vec![vec![0xee; 100]; 8];
        assert_eq!(manager.lookup(&prompt).await.read_into(&mut buffers).await.unwrap(), 5);
        for (index, (key, buffer)) in prompt.keys().iter().zip(buffers).enumerate() {
            assert_eq!(buffer, if index < 5 { payload(key, 100) } else { vec![0xee; 100] });
        }
        assert_at_rest(&rig, &manager).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_or_deleted_record_costs_one_read_and_can_be_stored_again() {
    for (spoil, damaged) in [(Mock::damage as fn(&Mock, _) -> bool, 1), (Mock::delete, 0)] {
        let (rig, prompt) = (Rig::new(), chain(1, 4));
        let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
        assert!(spoil(&rig.slow, prompt.keys()[2]));
        assert_eq!(get(&manager, &prompt, PAGE).await, 2);
        assert_eq!(hits(&manager, &prompt).await, 2);
        assert_eq!(tier(&manager, "slow").damaged_chunks, damaged);
        put(&manager, &prompt, PAGE).await;
        manager.flush().await.unwrap();
        assert_eq!(get(&manager, &prompt, PAGE).await, 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_one_tier_has_damaged_comes_from_the_next_and_is_mended() {
    let (rig, upper, prompt) = (Rig::new(), Mock::new("upper"), chain(1, 4));
    let tiers = [json!({"type": "upper"}), slow(MIB)];
    let manager = rig.builder(&tiers).backend(upper.clone()).open().await.unwrap();
    put(&manager, &prompt, PAGE).await;
    manager.flush().await.unwrap();
    upper.damage(prompt.keys()[1]);
    for _ in 0..2 {
        assert_eq!(get(&manager, &prompt, PAGE).await, 4);
        manager.flush().await.unwrap();
    }
    assert_eq!((tier(&manager, "upper").hit_chunks, tier(&manager, "slow").hit_chunks), (7, 1));
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_never_reads_is_given_up_while_its_tier_works() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.cold(&[slow(MIB)], &prompt, PAGE).await;
    rig.slow.fail_key(Op::Get, prompt.keys()[2], Fault::Error);
    for _ in 0..4 {
        assert_eq!(hits(&manager, &prompt).await, 4);
        assert_eq!(get(&manager, &prompt, PAGE).await, 2);
    }
    assert_eq!(hits(&manager, &prompt).await, 2);
    assert_eq!(tier(&manager, "slow").state, TierState::Ready);
}

#[tokio::test(start_paused = true)]
async fn a_tiny_pool_and_delayed_writes_never_mix_prompts_up() {
    let rig = Rig { staging: MIB, ..Rig::new() };
    let lagging = with(slow(64 * MIB), "options", json!({"latency": "50ms"}));
    let manager = rig.open(&[cpu(MIB / 4), lagging]).await;
    let converse = async |prompt| {
        let prompt = chain(prompt, 6);
        assert_eq!(put(&manager, &prompt, 60_000).await, 6);
        assert_eq!(get(&manager, &prompt, 60_000).await, 6);
    };
    futures_util::future::join_all((0..40).map(converse)).await;
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_is_dropped_half_way_publishes_only_what_it_committed() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    put(&manager, &chain(1, 2), PAGE).await;
    let mut store = manager.store(&prompt, 0..4, PAGE, Wait::Never).unwrap();
    let slot = store.next().await.unwrap();
    assert_eq!((slot.index, hits(&manager, &prompt).await), (2, 2));

    // Nor does a slot publish anything through a store that is not its own.
    let mut other = manager.store(&chain(2, 4), 0..4, PAGE, Wait::Never).unwrap();
    other.commit(slot);
    assert_eq!((other.finish().await.unwrap(), tier(&manager, "cpu").chunks), (0, 2));
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_runs_out_during_a_read_gives_the_original_bytes_or_a_miss() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let patient = with(slow(4 * PAGE), "timeout", json!("1h"));
    let manager = rig.cold(&[patient], &prompt, PAGE).await;
    let (lease, gate) = (manager.lookup(&prompt).await, rig.slow.gate(Op::Get));
    let flood = async {
        gate.arrived(4).await;
        pass(61).await;
        put(&manager, &chain(2, 2), PAGE).await;
        manager.flush().await.unwrap();
        gate.open();
    };
    assert_eq!(tokio::join!(load(&lease, &prompt, PAGE), flood).0, 2);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn buffers_of_the_wrong_count_or_size_are_refused() {
    let (rig, prompt) = (Rig::new(), chain(1, 2));
    let manager = rig.open(&[cpu(MIB)]).await;
    let refusal = async |chunks: &[Vec<u8>]| {
        let error = manager.put(&prompt, chunks, Wait::ForRoom).await.unwrap_err();
        assert_eq!((error.kind(), status(&manager).stored_chunks), (ErrorKind::Input, 0));
        error.to_string()
    };
    assert_eq!(refusal(&[vec![1]]).await, "1 buffers were given for 2 chunks");
    assert_eq!(refusal(&[vec![1], vec![1, 2]]).await, "buffer 1 has 2 bytes, and the first has 1");
    for (len, problem) in
        [(0, "is empty"), (2 * MIB, "fits no tier"), (6 * MIB, "raise pool.staging")]
    {
        assert!(refusal(&[vec![0; len], vec![0; len]]).await.contains(problem));
    }
    let error = manager.store(&prompt, 0..2, (1 << 30) + 1, Wait::Never).unwrap_err();
    assert!(error.to_string().contains("limit of 1 GiB"));
    assert!(manager.store(&prompt, 1..3, 1, Wait::Never).is_err());

    assert_eq!(manager.put(&prompt, &[[1, 2], [3, 4]], Wait::ForRoom).await, Ok(2));
    let lease = manager.lookup(&prompt).await;
    let error = lease.read_into(&mut [vec![0, 0], vec![0]]).await.unwrap_err();
    assert_eq!(error.to_string(), "buffer 1 has 1 bytes, and its chunk has 2");
}

#[tokio::test(start_paused = true)]
async fn verify_drops_what_is_bad_and_keeps_what_it_cannot_read() {
    let (rig, prompt) = (Rig::new(), chain(1, 10));
    let manager = rig.cold(&[cpu(MIB), slow(MIB)], &prompt, PAGE).await;
    rig.slow.damage(prompt.keys()[7]);
    rig.slow.delete(prompt.keys()[8]);
    rig.slow.fail_key(Op::Get, prompt.keys()[2], Fault::Error);
    let mut last = (0, 0);
    let reports = manager.verify(|done, total| last = (done, total)).await.unwrap();
    let [found] = &reports[..] else { panic!("{reports:?}") };
    assert_eq!((found.chunks, found.damaged, found.missing, found.unreadable), (10, 1, 1, 1));
    assert_eq!((last, hits(&manager, &prompt).await), ((10, 10), 7));
    assert_at_rest(&rig, &manager).await;
}
