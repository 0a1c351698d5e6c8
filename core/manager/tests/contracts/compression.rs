//! A tier with `compression: lossless`.

use kvrack_manager::{Chain, Manager, Wait};
use serde_json::{Value, json};

use crate::{
    rig::*,
    shared::{fleet, put_all, store},
};

const LEN: usize = 16 * PAGE;

pub(crate) fn compressed(tier: Value) -> Value {
    with(tier, "compression", json!("lossless"))
}

/// 16-bit values whose high bytes have 8 different values, or with `noise` any.
fn chunks(chain: &Chain, noise: bool) -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(chain.keys()[0].as_bytes()[0].into());
    let mut value = || [random.u8(..), if noise { random.u8(..) } else { random.u8(60..68) }];
    (0..chain.len()).map(|_| (0..LEN / 2).flat_map(|_| value()).collect()).collect()
}

async fn store_slowly(manager: &Manager, chain: &Chain, noise: bool) {
    manager.put(chain, &chunks(chain, noise), Wait::ForRoom).await.unwrap();
    manager.flush().await.unwrap();
}

async fn loaded(manager: &Manager, chain: &Chain, noise: bool) -> usize {
    let mut buffers = vec![vec![0; LEN]; chain.len()];
    let loaded = manager.lookup(chain).await.read_into(&mut buffers).await.unwrap();
    assert!(buffers[..loaded] == chunks(chain, noise)[..loaded]);
    loaded
}

#[tokio::test(start_paused = true)]
async fn capacity_counts_stored_bytes_so_the_tier_holds_more_also_after_a_restart() {
    for (keys, noise, held) in [("", false, 28), ("k", false, 26), ("", true, 20)] {
        let (rig, tiers) = (Rig { keys, ..Rig::new() }, [compressed(slow(20 * LEN + 1000))]);
        let mut manager = rig.open(&tiers).await;
        for prompt in 0..40 {
            store_slowly(&manager, &chain(prompt, 1), noise).await;
        }
        for _life in 0..2 {
            let mut count = 0;
            for prompt in 0..40 {
                count += loaded(&manager, &chain(prompt, 1), noise).await;
            }
            assert!((held..held + 3).contains(&count), "{count} with keys {keys:?}");
            assert_eq!(tier(&manager, "slow").used_bytes, rig.slow.used_bytes());
            assert_at_rest(&rig, &manager).await;
            manager.close().await.unwrap();
            manager = rig.open(&tiers).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn turning_it_on_or_off_loses_nothing() {
    for (rig, plain) in [(Rig::new(), slow(4 * MIB)), (fleet(), store())] {
        for (turn, tier) in (0..).zip([plain.clone(), compressed(plain.clone()), plain]) {
            let manager = rig.open(&[tier]).await;
            store_slowly(&manager, &chain(turn, 6), false).await;
            for earlier in 0..=turn {
                assert_eq!(loaded(&manager, &chain(earlier, 6), false).await, 6, "{turn}");
            }
            manager.close().await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_two_hosts_have_stored_in_two_formats_hits_whole_on_both() {
    let (rig, prompt, tiers) = (fleet(), chain(1, 200), [store(), compressed(store())]);
    put_all(&rig.open(&tiers[..1]).await, &prompt.prefix(50)).await;
    let second = rig.open(&tiers[1..]).await;
    assert_eq!(hits(&second, &prompt).await, 50);
    put_all(&second, &prompt).await;
    assert_eq!(rig.slow.keys().len(), 200);
    assert_eq!(get(&rig.open(&tiers[1..]).await, &prompt, PAGE).await, 200);
    // One that has not seen a compressed record yet makes no further round trip to look for any.
    let plain = rig.open(&tiers[..1]).await;
    assert_eq!((hits(&plain, &prompt).await, get(&plain, &prompt, PAGE).await), (50, 200));
}

#[test]
fn ram_refuses_it() {
    let error = Rig::new().builder(&[compressed(cpu(MIB))]).check().unwrap_err().to_string();
    assert!(error.contains("compression: engines read this tier's chunks in place"), "{error}");
}
