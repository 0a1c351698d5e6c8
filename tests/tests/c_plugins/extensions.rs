//! Each further table, as C fills it in.

use std::fs;

use kvrack::{Chain, Manager, Namespace, Scope, Wait};
use kvrack_backend::{ErrorKind, Factory, Key, Settings};
use kvrack_loader::Plugin;
use kvrack_tests::{c, prompts};
use serde_json::json;
use tempfile::tempdir;

use crate::rig::{Rig, open, until};

async fn store_one_chunk(manager: &Manager, model: &str) -> Chain {
    let chain = Namespace::builder(model).chunk_tokens(1).build().unwrap().chain(&[1]).unwrap();
    manager.put(&chain, &[b"chunk"], Wait::ForRoom).await.unwrap();
    manager.flush().await.unwrap();
    chain
}

#[tokio::test]
async fn a_plugin_with_no_extension_or_with_unknown_or_empty_ones_serves_hits() {
    for quirk in ["NO_EXTENSION", "LATER_VERSION", "EMPTY_TABLES"] {
        let rig = Rig::new(quirk).await;
        assert_eq!(rig.load_from_plugin().await, 8, "{quirk}");
        let tier = rig.tier().await;
        assert_eq!((tier.hit_chunks, tier.metrics.len(), tier.last_error), (8, 0, None), "{quirk}");
        rig.manager.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_plugin_of_the_first_interface_gives_no_headers_and_has_nothing_to_wipe() {
    for quirk in ["NO_EXTENSION", "EMPTY_TABLES"] {
        let folder = tempdir().unwrap();
        let plugin = Plugin::load(&c::backend(folder.path(), quirk)).unwrap();
        let backend = plugin.open(&Settings::new("tier", Some(1 << 20), json!({}))).await.unwrap();
        assert_eq!((backend.info().gives_headers, backend.wipe().await), (false, Ok(())));
        let error = backend.headers(vec![Key::new([1; 32])]).await.remove(0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
}

#[tokio::test]
async fn a_hit_in_the_cpu_tier_touches_the_records_that_would_expire() {
    let rig = Rig::new("EXPIRES").await;
    rig.store(1).await;
    assert_eq!(prompts::load(&rig.manager, 1).await.unwrap(), 8);
    until(async || rig.tier().await.metrics["touches_total"] == 8.0).await;
    assert_eq!(rig.tier().await.hit_chunks, 0);
}

#[tokio::test]
async fn a_shared_clear_purges_one_model_step_by_step() {
    let rig = Rig::with("PURGES", json!({"lookup_timeout": "1500ms"})).await;
    store_one_chunk(&rig.manager, "other").await;
    rig.store(1).await;
    // A host removes its latest uploads one by one, until it has read the store's marks again.
    rig.manager.clear(Scope::Tenant("nobody".into())).await.unwrap();
    rig.manager.clear_shared(Scope::Model("model".into())).await.unwrap();
    let metrics = rig.tier().await.metrics;
    assert_eq!([metrics["purged_total"], metrics["purge_steps_total"]], [8.0, 4.0]);
    assert_eq!(prompts::load(&rig.manager, 1).await.unwrap(), 0);
    rig.manager.clear_shared(Scope::All).await.unwrap();
    assert_eq!(rig.tier().await.metrics["purged_total"], 10.0, "with the marks");
}

#[tokio::test]
async fn records_that_the_plugin_drops_leave_the_index_unread() {
    let rig = Rig::new("DROPS").await;
    for prompt in [1, 11, 12] {
        rig.store(prompt).await;
    }
    until(async || rig.tier().await.chunks == 8).await;
    assert_eq!(prompts::load(&rig.manager, 1).await.unwrap(), 0);
    let tier = rig.tier().await;
    assert_eq!((tier.written_chunks, tier.evicted_chunks, tier.last_error), (24, 0, None));
}

#[tokio::test]
async fn only_sound_metrics_reach_the_status() {
    let metrics = Rig::new("BAD_METRICS").await.tier().await.metrics;
    assert_eq!(json!(metrics), json!({"sound": 2.5}));
}

#[tokio::test]
async fn a_listener_in_the_config_hears_each_change_and_is_released() {
    let folder = tempdir().unwrap();
    let config = json!({"tiers": [], "listeners": [{"library": c::listener(folder.path())}]});
    let manager = open(folder.path(), config).await.unwrap();
    let chain = store_one_chunk(&manager, "model").await;
    manager.lookup(&chain).await.read_into(&mut [[0; 5]]).await.unwrap();
    manager.clear(Scope::All).await.unwrap();
    manager.close().await.unwrap();

    let heard = || fs::read_to_string(folder.path().join("events")).unwrap();
    until(async || heard().ends_with("released\n")).await;
    let key: String = chain.keys()[0].as_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    let events = ["stored", "hit", "cleared"].map(|change| format!("{change} cpu 5 {key}\n"));
    assert_eq!(heard(), events.concat() + "released\n");
}

#[tokio::test]
async fn a_listener_or_a_backend_in_the_others_place_is_told_its_own() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let tier = json!({"library": c::listener(folder), "capacity": "1MiB"});
    let listener = json!({"library": c::backend(folder, "NO_EXTENSION")});
    for (config, fix) in [
        (json!({"tiers": [tier]}), "name it under `listeners`"),
        (json!({"tiers": [], "listeners": [listener]}), "name it under `tiers`"),
    ] {
        let error = open(folder, config).await.unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}
