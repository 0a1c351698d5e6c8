//! The conformance suite, on each kind of server.

use kvrack_backend::Factory;
use kvrack_test_servers::Valkey;
use kvrack_valkey::{Baseline, ValkeyFactory};
use serde_json::{Value, json};

async fn conforms(server: Valkey, more: Value) {
    let settings = crate::settings(server.options(), more);
    kvrack_conformance::run(&ValkeyFactory, &settings).await.assert_passed();
    assert_eq!(server.names(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn standalone() {
    conforms(Valkey::start(), json!({})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_with_expiry() {
    conforms(Valkey::with_tls(), json!({"expiry": "1h"})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cluster_with_a_brace_in_the_prefix() {
    conforms(Valkey::cluster(), json!({"piece_size": "64KiB", "prefix": "a{b"})).await;
}

#[tokio::test]
async fn a_unix_socket_serves_too() {
    let server = Valkey::start();
    let url = format!("unix://{}", server.socket().display());
    let backend =
        ValkeyFactory.open(&crate::settings(json!({"url": url}), json!({}))).await.unwrap();
    super::put(&*backend, 1, 10).await.unwrap();
    assert_eq!(super::get(&*backend, 1).await, Ok(Some(10)));
}

#[tokio::test]
async fn the_baseline_moves_plain_values_on_a_cluster() {
    let server = Valkey::cluster();
    let baseline = Baseline::open(&crate::settings(server.options(), json!({}))).await.unwrap();
    for name in ["a", "b", "c", "d"] {
        let mut into = [0];
        baseline.put(name, Vec::from(name).into()).await.unwrap();
        assert_eq!(server.names(), [format!("kvrack:{name}")]);
        baseline.get(name, &mut into).await.unwrap();
        assert_eq!(into, name.as_bytes());
        baseline.remove(name).await.unwrap();
    }
}
