//! A tier's capacity changes while it serves, and nothing that is in use is taken away.

use std::time::Duration;

use kvrack_backend::{ErrorKind, Result};
use kvrack_cpu::CpuFactory;
use kvrack_manager::{Config, Manager, Resized, Wait};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use crate::{quotas::of, rig::*};

const CHUNK: usize = 64 << 10;

pub(crate) async fn resize(manager: &Manager, tier: &str, capacity: usize) -> Result<Resized> {
    manager.resize(tier, capacity as u64, Duration::from_secs(10)).await
}

fn lru(tier: Value) -> Value {
    with(tier, "eviction", json!("lru"))
}

async fn preallocated(capacity: usize) -> Manager {
    let pool = json!({"staging": "1MiB", "preallocate": true, "hugepages": false});
    let config = Config::from_value(json!({"pool": pool, "tiers": [lru(cpu(capacity))]}));
    Manager::builder(config.unwrap()).backend(CpuFactory).open().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_shrink_keeps_what_the_policy_would_wherever_it_lies_and_growth_makes_room_again() {
    let rig = Rig::new();
    let manager = rig.open(&[lru(cpu(32 * MIB))]).await;
    for prompt in 0..128 {
        assert_eq!(put(&manager, &chain(prompt, 4), CHUNK).await, 4);
    }
    // Some in every segment.
    for prompt in (0..128).step_by(4) {
        hits(&manager, &chain(prompt, 4)).await;
    }
    let resized = resize(&manager, "cpu", 8 * MIB).await.unwrap();
    assert_eq!((resized.complete, resized.evicted_chunks), (true, 384));
    for prompt in 0..128 {
        let kept = if prompt % 4 == 0 { 4 } else { 0 };
        assert_eq!(get(&manager, &chain(prompt, 4), CHUNK).await, kept, "prompt {prompt}");
    }
    let pool = status(&manager).pool;
    assert_eq!((pool.capacity_bytes, pool.retiring_bytes), (12 * MIB as u64, 0));
    assert!(pool.mapped_bytes <= pool.capacity_bytes);
    assert_at_rest(&rig, &manager).await;

    assert!(resize(&manager, "CPU", 40 * MIB).await.unwrap().complete);
    put(&manager, &chain(200, 512), CHUNK).await;
    assert_eq!(tier(&manager, "cpu").chunks, 640);
    assert_at_rest(&rig, &manager).await;
}

#[tokio::test(start_paused = true)]
async fn a_preallocated_pool_is_mapped_whole_at_every_size() {
    let (manager, prompt) = (preallocated(16 * MIB).await, chain(1, 256));
    put(&manager, &prompt, CHUNK).await;
    for capacity in [4 * MIB, 24 * MIB] {
        assert!(resize(&manager, "cpu", capacity).await.unwrap().complete);
        assert_eq!(status(&manager).pool.mapped_bytes, (capacity + MIB) as u64);
        assert_eq!(get(&manager, &prompt, CHUNK).await, 64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffer_in_use_holds_its_segment_until_it_drops_or_the_tier_grows_back() {
    let (manager, prompt) = (preallocated(8 * MIB).await, chain(1, 1));
    put(&manager, &prompt, CHUNK).await;
    let chunk = manager.lookup(&prompt).await.load(0..1).next().await.unwrap();
    let retiring = || status(&manager).pool.retiring_bytes;
    let resized = resize(&manager, "cpu", MIB).await.unwrap();
    assert_eq!((resized.complete, resized.retiring_bytes), (false, 9 * MIB as u64));
    assert!(resize(&manager, "cpu", 16 * MIB).await.unwrap().complete);
    assert_eq!((retiring(), status(&manager).pool.mapped_bytes), (0, 17 * MIB as u64));

    assert!(!resize(&manager, "cpu", MIB).await.unwrap().complete);
    assert!(chunk.bytes().unwrap() == payload(&prompt.keys()[0], CHUNK));
    drop(chunk);
    pass(5).await;
    assert_eq!((retiring(), status(&manager).pool.mapped_bytes), (0, 2 * MIB as u64));
    assert_eq!(get(&manager, &prompt, CHUNK).await, 1);
}

#[tokio::test(start_paused = true)]
async fn leased_chunks_outlast_a_shrink_and_go_when_the_lease_ends() {
    for (name, config) in [("cpu", cpu(16 * MIB)), ("slow", slow(16 * MIB))] {
        let (rig, prompt) = (Rig::new(), chain(1, 128));
        let manager = rig.open(&[lru(config)]).await;
        put(&manager, &prompt, CHUNK).await;
        put(&manager, &chain(2, 128), CHUNK).await;
        let lease = manager.lookup(&prompt).await;
        let resized = resize(&manager, name, MIB).await.unwrap();
        assert_eq!((resized.complete, resized.excess_bytes), (false, 7 * MIB as u64));
        assert_eq!(load(&lease, &prompt, CHUNK).await, 128);
        drop(lease);
        assert_at_rest(&rig, &manager).await;
        assert_eq!(get(&manager, &prompt, CHUNK).await, 16);
        assert!(status(&manager).pool.mapped_bytes <= 5 * MIB as u64);
        assert_eq!(rig.slow.count(Op::Resize), u64::from(name == "slow"));
    }
}

#[tokio::test(start_paused = true)]
async fn stores_and_loads_of_all_sizes_race_resizes_and_leave_the_books_balanced() {
    for seed in 0..4 {
        let rig = Rig::new();
        let manager = rig.open(&[lru(cpu(8 * MIB)), lru(slow(8 * MIB))]).await;
        let traffic = async |mut random: fastrand::Rng| {
            for _ in 0..100 {
                let number = random.u32(0..24);
                let (prompt, len) = (chain(number, 4), PAGE << (number % 8));
                put(&manager, &prompt, len).await;
                get(&manager, &prompt, len).await;
                tokio::task::yield_now().await;
            }
        };
        let mut random = fastrand::Rng::with_seed(seed);
        let (first, second) = (traffic(random.fork()), traffic(random.fork()));
        let resizing = async {
            for name in ["cpu", "slow"].repeat(10) {
                assert!(resize(&manager, name, random.usize(1..12) * MIB).await.unwrap().complete);
            }
        };
        tokio::join!(first, second, resizing);
        assert_at_rest(&rig, &manager).await;
        let pool = status(&manager).pool;
        assert!(pool.retiring_bytes == 0 && pool.mapped_bytes <= pool.capacity_bytes, "{pool:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_a_shrink_evicts_is_handed_down() {
    let (rig, prompt) = (Rig::new(), chain(1, 256));
    let heir = with(slow(32 * MIB), "write", json!("on_evict"));
    let manager = rig.open(&[cpu(16 * MIB), heir]).await;
    put(&manager, &prompt, CHUNK).await;
    assert!(resize(&manager, "cpu", MIB).await.unwrap().complete);
    manager.flush().await.unwrap();
    assert_eq!((rig.slow.keys().len(), get(&manager, &prompt, CHUNK).await), (240, 256));
}

#[tokio::test(start_paused = true)]
async fn shares_follow_the_capacity() {
    let rig = Rig::new();
    let quotas = json!({"tenants": [{"salt": "a", "share": "50%"}, {"salt": "b", "share": "50%"}]});
    let manager = rig.open(&[with(lru(slow(100 * PAGE)), "quotas", quotas)]).await;
    let [a, b] = ["a", "b"].map(|salt| of(salt, 1, 50));
    for prompt in [&a, &b] {
        put(&manager, prompt, PAGE).await;
    }
    assert!(resize(&manager, "slow", 20 * PAGE).await.unwrap().complete);
    assert_eq!((hits(&manager, &a).await, hits(&manager, &b).await), (10, 10));
}

#[tokio::test(start_paused = true)]
async fn tenants_that_are_each_just_above_their_share_do_not_stop_a_shrink() {
    let rig = Rig::new();
    let manager = rig.open(&[with(slow(100 * PAGE), "quotas", json!({"each": "50%"}))]).await;
    for salt in ["a", "b"] {
        put(&manager, &of(salt, 1, 50), PAGE).await;
    }
    assert!(resize(&manager, "slow", 21 * PAGE).await.unwrap().complete);
    assert_eq!(rig.slow.keys().len(), 21);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_why_and_changes_nothing() {
    let rig = Rig::new();
    let with_share = with(slow(MIB), "quotas", json!({"each": "512KiB"}));
    let tiers = [cpu(MIB), with_share, json!({"type": "bucket"})];
    let manager = rig.builder(&tiers).backend(Mock::new("bucket").shared()).open().await.unwrap();
    put(&manager, &chain(1, 16), CHUNK).await;
    manager.flush().await.unwrap();
    let before = status(&manager);
    for (name, capacity, why) in [
        ("cpi", MIB, "did you mean"),
        ("bucket", MIB, "other hosts write this store too"),
        ("cpu", 100, "give at least 4 KiB"),
        ("cpu", 1 << 50, "pool.staging 4 MiB + tier \"cpu\" 1 PiB = "),
        ("slow", CHUNK, "the shares add up to 512 KiB"),
    ] {
        let error = resize(&manager, name, capacity).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
        let after = status(&manager);
        assert_eq!((&after.tiers, &after.pool), (&before.tiers, &before.pool));
    }
    manager.close().await.unwrap();
    assert_eq!(resize(&manager, "cpu", MIB).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_keeps_its_capacity() {
    let rig = Rig::new();
    let manager = rig.open(&[slow(10 * PAGE)]).await;
    rig.slow.fail(Op::Resize, Fault::Error);
    for capacity in [20 * PAGE, 5 * PAGE] {
        assert_eq!(resize(&manager, "slow", capacity).await.unwrap_err().kind(), ErrorKind::Io);
        put(&manager, &chain(capacity as u32, 20), PAGE).await;
        assert_at_rest(&rig, &manager).await;
        assert_eq!(rig.slow.keys().len(), 10);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hung_resize_holds_up_only_its_own_tier_and_goes_on_past_its_deadline() {
    let rig = Rig::new();
    let manager = rig.open(&[cpu(MIB), slow(MIB)]).await;
    let gate = rig.slow.gate(Op::Resize);
    let meanwhile = async |capacity| {
        gate.arrived(1).await;
        let refusal = resize(&manager, "slow", 4 * MIB).await.unwrap_err();
        assert!(refusal.to_string().contains("another resize"), "{refusal}");
        assert!(resize(&manager, "cpu", capacity).await.unwrap().complete);
    };
    let (first, ()) = tokio::join!(resize(&manager, "slow", 2 * MIB), meanwhile(4 * MIB));
    assert!(!first.unwrap().complete);
    meanwhile(3 * MIB).await;
    let capacity = |name| tier(&manager, name).capacity_bytes.unwrap() as usize;
    assert_eq!([capacity("cpu"), capacity("slow")], [3 * MIB, MIB]);
    gate.open();
    pass(1).await;
    assert_eq!(capacity("slow"), 2 * MIB);
}

#[tokio::test(start_paused = true)]
async fn a_retry_hears_of_the_failure_whenever_the_lease_ends() {
    for millis in (2000..3000).step_by(250) {
        let (rig, prompt) = (Rig::new(), chain(1, 10));
        let manager = rig.open(&[slow(10 * PAGE)]).await;
        put(&manager, &prompt, PAGE).await;
        let lease = manager.lookup(&prompt).await;
        let first = manager.resize("slow", 5 * PAGE as u64, Duration::from_millis(1500)).await;
        assert!(!first.unwrap().complete);
        rig.slow.fail(Op::Resize, Fault::Error);
        let release = async {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            drop(lease);
        };
        let (retry, ()) = tokio::join!(resize(&manager, "slow", 5 * PAGE), release);
        assert_eq!(retry.unwrap_err().kind(), ErrorKind::Io);
    }
}

#[tokio::test(start_paused = true)]
async fn a_growth_that_fails_carries_on_the_shrink_before_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 10));
    let manager = rig.open(&[slow(10 * PAGE)]).await;
    put(&manager, &prompt, PAGE).await;
    let lease = manager.lookup(&prompt).await;
    assert!(!resize(&manager, "slow", 5 * PAGE).await.unwrap().complete);
    rig.slow.fail(Op::Resize, Fault::Error);
    resize(&manager, "slow", 20 * PAGE).await.unwrap_err();
    rig.slow.heal();
    drop(lease);
    assert_at_rest(&rig, &manager).await;
    assert_eq!((rig.slow.keys().len(), rig.slow.count(Op::Resize)), (5, 2));
}

#[tokio::test(start_paused = true)]
async fn a_chunk_that_is_committed_to_a_leaving_segment_is_moved_even_after_a_growth() {
    let (manager, prompt) = (preallocated(8 * MIB).await, chain(1, 1));
    let mut store = manager.store(&prompt, 0..1, CHUNK, Wait::ForRoom).unwrap();
    let mut slot = store.next().await.unwrap();
    assert!(!resize(&manager, "cpu", MIB).await.unwrap().complete);
    assert!(resize(&manager, "cpu", 2 * MIB).await.unwrap().complete);
    pass(5).await;
    slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&prompt.keys()[0], CHUNK));
    store.commit(slot);
    pass(5).await;
    let pool = status(&manager).pool;
    assert_eq!((pool.retiring_bytes, pool.mapped_bytes), (0, 3 * MIB as u64));
    assert_eq!(get(&manager, &prompt, CHUNK).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_shrink_moves_chunks_that_a_slower_tier_was_still_writing() {
    let rig = Rig { staging: MIB, ..Rig::new() };
    let manager = rig.open(&[lru(cpu(32 * MIB)), slow(64 * MIB)]).await;
    let (writes, prompts) =
        (rig.slow.gate(Op::Put), [0, 1, 2, 3, 4, 5, 6, 7].map(|it| chain(it, 1)));
    for prompt in &prompts {
        put(&manager, prompt, MIB).await;
    }
    // A segment holds two chunks. Each keeps one, so none empties by itself.
    for prompt in prompts.iter().step_by(2) {
        assert_eq!(hits(&manager, prompt).await, 1);
    }
    let resized = manager.resize("cpu", 4 * MIB as u64, Duration::from_secs(2)).await.unwrap();
    assert!(!resized.complete && resized.evicted_chunks == 4, "{resized:?}");
    writes.open();
    pass(5).await;
    assert_eq!((status(&manager).pool.retiring_bytes, tier(&manager, "cpu").chunks), (0, 4));
}
