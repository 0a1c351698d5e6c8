//! The cpu backend keeps the contract.
#![cfg(test)]

use kvrack_backend::Settings;

#[tokio::test(flavor = "multi_thread")]
async fn the_cpu_backend_passes_and_lends() {
    let settings = Settings::new("cpu", Some(64 << 20), serde_json::json!({}));
    let report = kvrack_conformance::run(&kvrack_cpu::CpuFactory, &settings).await;
    report.assert_passed();
    assert!(report.passed.contains(&"peek"));
}
