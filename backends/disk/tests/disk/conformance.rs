//! The contract of every backend, with each engine and each way of caching.

use kvrack_backend::Settings;
use kvrack_disk::DiskFactory;
use serde_json::{Value, json};

use crate::rig::folder;

async fn conforms(options: Value) {
    let folder = folder();
    let mut settings = Settings::new("nvme", Some(64 << 20), options);
    settings.base_dir = folder.path().to_owned();
    kvrack_conformance::run(&DiskFactory, &settings).await.assert_passed();
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_best_engine() {
    conforms(json!({"path": "store"})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_threads() {
    conforms(json!({"path": "store", "io": "threads"})).await;
}

#[tokio::test]
async fn through_the_page_cache_in_several_folders() {
    conforms(json!({"path": ["a", "b", "c"], "direct": false})).await;
}
