//! Servers that stop, freeze and come back.

use std::{
    fs,
    time::{Duration, Instant},
};

use kvrack_backend::{Backend, Cursor, ErrorKind, Factory};
use kvrack_test_servers::{Certificates, Valkey};
use kvrack_valkey::ValkeyFactory;
use serde_json::json;

use super::{SPLIT, contains, get, key, open, put, small_pieces};

async fn every_call_fails(backend: &dyn Backend, kind: ErrorKind) {
    let (put, get, contains, mut remove, scan) = tokio::join!(
        put(backend, 1, SPLIT),
        get(backend, 1),
        contains(backend, 1),
        backend.remove(vec![key(1)]),
        backend.scan(Cursor::default()),
    );
    let errors = [put.err(), get.err(), contains.err(), remove.remove(0).err(), scan.err()];
    assert_eq!(
        errors.clone().map(|error| error.map(|error| error.kind())),
        [Some(kind); 5],
        "{errors:?}"
    );
}

async fn heals(backend: &dyn Backend) {
    let start = Instant::now();
    while put(backend, 2, SPLIT).await.is_err() || get(backend, 2).await != Ok(Some(SPLIT)) {
        assert!(start.elapsed() < Duration::from_secs(60), "it did not come back");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn a_stopped_server_opens_fails_and_returns() {
    for mut server in [Valkey::start(), Valkey::cluster()] {
        let early = &*open(&server, json!({})).await;
        heals(early).await;
        server.stop();
        let late = &*open(&server, json!({})).await;
        every_call_fails(early, ErrorKind::Io).await;
        every_call_fails(late, ErrorKind::Io).await;
        server.restart();
        heals(early).await;
        heals(late).await;
    }
}

#[tokio::test]
async fn a_rotated_password_file_is_read_again() {
    for server in [Valkey::start(), Valkey::cluster()] {
        let file = tempfile::NamedTempFile::new().unwrap();
        server.on_each::<()>("CONFIG SET requirepass old");
        fs::write(&file, "old").unwrap();
        let backend = &*open(&server, json!({"password_file": file.path()})).await;
        heals(backend).await;
        server.on_each::<()>("CONFIG SET requirepass new");
        server.on_each::<()>("CLIENT KILL USER default");
        every_call_fails(backend, ErrorKind::Config).await;
        fs::write(&file, "new").unwrap();
        heals(backend).await;
    }
}

#[tokio::test]
async fn rotated_certificates_are_read_again() {
    let (server, folder) = (Valkey::with_tls(), tempfile::tempdir().unwrap());
    let [held, new] = ["held", "new"].map(|name| Certificates::create(&folder.path().join(name)));
    let replace = |to: &Certificates, from: &Certificates| {
        fs::copy(&from.ca, &to.ca).unwrap();
        fs::copy(&from.certificate, &to.certificate).unwrap();
        fs::copy(&from.key, &to.key).unwrap();
    };
    replace(&held, server.certificates());
    server.on_each::<()>("CONFIG SET tls-auth-clients yes");
    let files = json!({"ca_file": held.ca, "cert_file": held.certificate, "key_file": held.key});
    let backend = &*open(&server, files).await;
    heals(backend).await;

    let [ca, certificate, key] = [&new.ca, &new.certificate, &new.key].map(|it| it.display());
    server.on_each::<()>(&format!(
        "CONFIG SET tls-ca-cert-file {ca} tls-cert-file {certificate} tls-key-file {key}"
    ));
    server.on_each::<()>("CLIENT KILL USER default");
    every_call_fails(backend, ErrorKind::Config).await;
    replace(&held, &new);
    heals(backend).await;
}

#[tokio::test]
async fn a_replica_takes_over_from_the_only_primary() {
    let mut server = Valkey::shard();
    let backend = &*open(&server, json!({})).await;
    heals(backend).await;
    server.stop_node(0);
    server.on_node::<()>(1, "CLUSTER FAILOVER TAKEOVER");
    heals(backend).await;
}

#[tokio::test]
async fn a_node_that_has_left_its_cluster_is_not_believed() {
    let server = Valkey::shard();
    let backend = &*open(&server, json!({})).await;
    // From now on it answers CLUSTERDOWN, and lists no slots.
    server.on_node::<()>(0, "FLUSHALL");
    server.on_node::<()>(0, "CLUSTER RESET HARD");
    server.on_node::<()>(1, "CLUSTER FAILOVER TAKEOVER");
    heals(backend).await;
    // Each scan asks it again.
    for _ in 0..20 {
        assert_eq!(backend.scan(Cursor::default()).await.unwrap().listings.len(), 1);
    }
}

#[tokio::test]
async fn a_restart_between_calls_fails_none() {
    let mut server = Valkey::start();
    let backend = &*open(&server, json!({})).await;
    put(backend, 1, SPLIT).await.unwrap();
    server.restart();
    assert_eq!(contains(backend, 1).await, Ok(None));
    put(backend, 1, SPLIT).await.unwrap();
    backend.close().await.unwrap();
    every_call_fails(backend, ErrorKind::Closed).await;
}

#[tokio::test]
async fn calls_to_a_frozen_server_end_by_themselves() {
    let server = Valkey::start();
    let mut settings = small_pieces(&server, json!({}));
    settings.timeout = Duration::from_millis(500);
    let early = &*ValkeyFactory.open(&settings).await.unwrap();
    heals(early).await;
    server.pause();
    every_call_fails(early, ErrorKind::Timeout).await;
    let late = &*ValkeyFactory.open(&settings).await.unwrap();
    every_call_fails(late, ErrorKind::Timeout).await;
    server.resume();
    heals(early).await;
    heals(late).await;
}

#[tokio::test]
async fn a_lookup_passes_writes_that_are_held_up() {
    let server = Valkey::start();
    let mut settings = small_pieces(&server, json!({"connections": 1}));
    settings.timeout = Duration::from_secs(60);
    let backend = &*ValkeyFactory.open(&settings).await.unwrap();
    put(backend, 1, SPLIT).await.unwrap();
    server.on_each::<()>("CLIENT PAUSE 600000 WRITE");
    let look_up = async {
        while !server.on_node::<String>(0, "INFO clients").contains("blocked_clients:1") {
            tokio::task::yield_now().await;
        }
        assert_eq!(contains(backend, 1).await, Ok(Some(SPLIT)));
    };
    // The write is not waited for: after an unpause, Valkey 9.1 can leave a pipeline half read.
    tokio::select! {
        result = put(backend, 2, SPLIT) => panic!("the write was not held up: {result:?}"),
        () = look_up => {}
    }
}
