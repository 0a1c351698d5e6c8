//! The contract of every backend, with each kind of blob.

use kvrack_backend::Settings;
use kvrack_mmap::MmapFactory;
use serde_json::{Value, json};

async fn conforms(options: Value, checks: &[&str]) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut settings = Settings::new("pages", Some(64 << 20), options);
    settings.base_dir = folder.path().to_owned();
    let report = kvrack_conformance::run(&MmapFactory, &settings).await;
    report.assert_passed();
    assert!(checks.iter().all(|check| report.passed.contains(check)), "{:?}", report.passed);
}

#[tokio::test(flavor = "multi_thread")]
async fn anonymous_blobs_conform() {
    conforms(json!({}), &["borrow", "resize"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn files_conform() {
    conforms(json!({"path": "store", "blob_size": "1MiB"}), &["borrow", "resize", "reopen"]).await;
}
