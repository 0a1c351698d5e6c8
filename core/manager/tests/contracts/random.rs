//! Seeded traffic from several callers over a tier with every fault.

use futures_util::future::join_all;
use kvrack_manager::{Manager, Scope, Wait};
use serde_json::json;

use crate::rig::*;

async fn traffic(manager: &Manager, seed: u64) -> usize {
    let (mut random, mut loaded) = (fastrand::Rng::with_seed(seed), 0);
    for _ in 0..150 {
        let number = random.u32(..12);
        let (prompt, len) = (chain(number, random.usize(1..9)), 1 + number.pow(5) as usize);
        match random.u8(..100) {
            ..20 => assert!(put_as(manager, &prompt, len, Wait::Never).await <= prompt.len()),
            20..40 => assert!(put(manager, &prompt, len).await <= prompt.len()),
            40..85 => loaded += get(manager, &prompt, len).await,
            85..92 => tokio::select! {
                biased;
                _ = get(manager, &prompt, len) => {}
                () = tokio::task::yield_now() => {}
            },
            92..95 => drop(manager.flush().await),
            95..99 => pass(random.u64(..20)).await,
            99.. => drop(manager.clear(Scope::All).await),
        }
    }
    loaded
}

#[tokio::test(start_paused = true)]
async fn no_byte_is_wrong_and_nothing_leaks_whatever_fails() {
    for seed in 0..20 {
        let rig = Rig { staging: MIB, ..Rig::new() };
        let faults = json!({"error": 0.03, "hang": 0.002, "short_read": 0.02, "damage": 0.02, "late": 0.005});
        let options =
            json!({"seed": seed, "latency": "5ms", "capacity": "1500kB", "faults": faults});
        let policy = ["learned", "lru", "fifo", "lfu", "mru"][seed as usize % 5].into();
        let faulty = with(with(slow(2 * MIB), "options", options), "eviction", policy);
        let tiers = match seed % 5 {
            0 => vec![faulty],
            1 | 2 => vec![cpu(MIB / 2), faulty],
            3 => vec![cpu(MIB / 2), with(faulty, "write", json!("on_evict"))],
            _ => vec![cpu(MIB / 2), with(faulty, "write", json!("on_reuse"))],
        };
        let ttl = if seed < 10 { json!(null) } else { json!("15s") };
        let tiers: Vec<_> = tiers.into_iter().map(|tier| with(tier, "ttl", ttl.clone())).collect();
        let manager = rig.open(&tiers).await;
        let loaded = join_all((0..4).map(|caller| traffic(&manager, seed * 4 + caller))).await;
        assert!(loaded.iter().sum::<usize>() > 0);
        rig.slow.heal();
        assert_at_rest(&rig, &manager).await;
    }
}
