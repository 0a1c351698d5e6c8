//! `examples/plugin-c`.

use std::process::Command;

use kvrack_backend::{ErrorKind, Factory, Settings};
use kvrack_loader::Plugin;
use kvrack_tests::{c, prompts};
use serde_json::json;
use tempfile::tempdir;

use crate::rig::{SECOND_COMPLETIONS, open};

#[tokio::test(flavor = "multi_thread")]
async fn it_passes_the_conformance_suite() {
    let _alone = SECOND_COMPLETIONS.lock().await;
    let folder = tempdir().unwrap();
    let plugin = Plugin::load(&c::example(folder.path()).join("libexample.so")).unwrap();
    let settings = Settings::new("example", Some(1 << 30), json!({"buckets": 2500}));
    let report = kvrack_conformance::run(&plugin, &settings).await;
    report.assert_passed();
    assert!(report.passed.contains(&"scan"));
}

#[tokio::test]
async fn its_registrations_and_its_records_show_in_the_status() {
    let root = tempdir().unwrap();
    let config = json!({"tiers": [{"library": "libexample.so", "capacity": "64MiB"}]});
    let manager = open(&c::example(root.path()), config).await.unwrap();
    let metrics = async || manager.status().await.unwrap().tiers.remove(1).metrics;
    assert_eq!(json!(metrics().await), json!({"records": 0.0, "registered_segments": 0.0}));
    prompts::store(&manager, 1).await.unwrap();
    manager.flush().await.unwrap();
    assert_eq!(json!(metrics().await), json!({"records": 8.0, "registered_segments": 1.0}));
}

#[tokio::test]
async fn it_refuses_an_unknown_option() {
    let root = tempdir().unwrap();
    let tier = json!({"library": "libexample.so", "capacity": "64MiB", "options": {"bukets": 11}});
    let error = open(&c::example(root.path()), json!({"tiers": [tier]})).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("did you mean \"buckets\"?"), "{error}");
}

#[tokio::test]
async fn its_options_take_effect() {
    let folder = tempdir().unwrap();
    let plugin = Plugin::load(&c::example(folder.path()).join("libexample.so")).unwrap();
    let info = async |options| {
        plugin.open(&Settings::new("example", None, options)).await.map(|backend| backend.info())
    };
    let small = info(json!({"buckets": 1, "max_payload": "2MiB"})).await.unwrap();
    let usual = info(json!({})).await.unwrap();
    assert_eq!((small.max_payload, usual.max_payload), (2 << 20, 1 << 30));
    assert_eq!(usual.footprint.fixed - small.footprint.fixed, 65_535 * 8);
    let error = info(json!({"max_payload": "0B"})).await.unwrap_err();
    assert_eq!(error.to_string(), "options.max_payload: must be more than 0");
}

#[test]
fn it_asks_an_older_host_for_an_upgrade() {
    let folder = tempdir().unwrap();
    let host = c::older_host(&c::example(folder.path()).join("libexample.so"));
    let said = String::from_utf8(Command::new(host).output().unwrap().stdout).unwrap();
    assert!(said.starts_with("incompatible: ") && said.ends_with("; upgrade kvrack"), "{said}");
}
