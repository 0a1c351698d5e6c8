//! A plugin that breaks the rules costs only its own tier.

use kvrack::{TierState, TierStatus};
use kvrack_tests::prompts;
use serde_json::json;

use crate::rig::{Rig, SECOND_COMPLETIONS};

/// The plugin's tier, after its chunks have missed and the `cpu` tier has been seen to go on.
async fn spares_the_cpu_tier(rig: Rig) -> TierStatus {
    assert_eq!(rig.load_from_plugin().await, 0);
    let tier = rig.tier().await;
    prompts::store(&rig.manager, 2).await.unwrap();
    assert_eq!(prompts::load(&rig.manager, 2).await.unwrap(), 8);
    let cpu = rig.manager.status().await.unwrap().tiers.remove(0);
    assert_eq!((cpu.state, cpu.hit_chunks, cpu.last_error), (TierState::Ready, 8, None));
    tier
}

#[tokio::test]
async fn a_get_that_hangs_misses_at_its_deadline() {
    let hang = async |quirk| {
        let rig = Rig::with(quirk, json!({"capacity": "64MiB", "timeout": "3s"})).await;
        let tier = spares_the_cpu_tier(rig).await;
        assert!(tier.failed_reads > 0 && tier.last_error.is_some(), "{quirk}: {tier:?}");
    };
    tokio::join!(hang("BLOCKS"), hang("NEVER_COMPLETES"));
}

#[tokio::test]
async fn a_wrong_length_or_an_unknown_status_misses_and_is_reported() {
    for (quirk, problem) in [
        ("TOO_LONG", "reported 7921 bytes in a buffer of 7920"),
        ("TOO_SHORT", "damaged"),
        ("UNKNOWN_STATUS", "the unknown status 77"),
    ] {
        let tier = spares_the_cpu_tier(Rig::new(quirk).await).await;
        assert!(tier.last_error.as_ref().is_some_and(|it| it.contains(problem)), "{tier:?}");
    }
}

#[tokio::test]
async fn of_two_completions_only_the_first_counts() {
    let _alone = SECOND_COMPLETIONS.lock().await;
    let rig = Rig::new("COMPLETES_TWICE").await;
    assert_eq!(rig.load_from_plugin().await, 8);
    assert_eq!(rig.tier().await.last_error, None);
}
