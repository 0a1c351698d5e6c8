//! A cluster whose slots move.

use kvrack_backend::{Cursor, Factory};
use kvrack_test_servers::Valkey;
use kvrack_valkey::ValkeyFactory;
use serde_json::json;

use super::{SPLIT, contains, get, open, put, small_pieces};

#[tokio::test]
async fn nodes_are_found_over_tls_and_each_takes_a_share() {
    let server = Valkey::cluster_with_tls();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let dead = format!("rediss://{}", silent.local_addr().unwrap());
    let backend = &*open(&server, json!({"url": [dead, server.options()["url"]]})).await;
    for number in 0..20 {
        put(backend, number, 70_000).await.unwrap();
        assert_eq!(get(backend, number).await, Ok(Some(70_000)));
    }
    assert!(!server.on_each::<u32>("DBSIZE").contains(&0));
}

#[tokio::test]
async fn a_record_is_served_while_its_slot_moves_and_afterwards() {
    let server = Valkey::cluster();
    let backend = &*open(&server, json!({})).await;
    put(backend, 1, SPLIT).await.unwrap();
    let (names, ids) = (server.names(), server.on_each::<String>("CLUSTER MYID"));
    let slot: u16 = server.on_node(0, &format!("CLUSTER KEYSLOT {}", names[0]));
    let from = server.on_each::<u32>("DBSIZE").iter().position(|keys| *keys > 0).unwrap();
    let to = if from == 0 { 1 } else { 0 };
    let port = server.on_node::<Vec<String>>(to, "CONFIG GET port").remove(1);
    let set_slot = |node, state: &str, id: usize| {
        server.on_node::<()>(node, &format!("CLUSTER SETSLOT {slot} {state} {}", ids[id]));
    };
    set_slot(to, "IMPORTING", from);
    set_slot(from, "MIGRATING", to);
    for name in &names {
        server.on_node::<()>(from, &format!("MIGRATE 127.0.0.1 {port} {name} 0 60000"));
        assert_eq!(get(backend, 1).await, Ok(Some(SPLIT)));
    }
    assert_eq!(contains(backend, 1).await, Ok(Some(SPLIT)));
    set_slot(to, "NODE", to);
    set_slot(from, "NODE", to);
    set_slot(3 - from - to, "NODE", to);
    put(backend, 1, 100_000).await.unwrap();
    assert_eq!(get(backend, 1).await, Ok(Some(100_000)));
    assert_eq!(server.on_node::<u32>(to, "DBSIZE"), 2);
}

#[tokio::test]
async fn a_certificate_without_addresses_needs_announced_names() {
    let server = Valkey::cluster_with_named_tls();
    let by_name = json!({"url": format!("rediss://localhost:{}", server.port())});
    let error = ValkeyFactory.open(&small_pieces(&server, by_name.clone())).await.err().unwrap();
    assert!(error.to_string().contains("cluster-announce-hostname"), "{error}");

    server.announce("localhost");
    let backend = &*open(&server, by_name).await;
    for number in 0..20 {
        put(backend, number, 10).await.unwrap();
    }
    assert!(!server.on_each::<u32>("DBSIZE").contains(&0));
}

#[tokio::test]
async fn a_scan_fails_if_the_primaries_change_places() {
    let server = Valkey::cluster();
    let backend = &*open(&server, json!({})).await;
    let cursor = backend.scan(Cursor::default()).await.unwrap().next.unwrap();
    let last: String = server.on_node(2, "CLUSTER MYID");
    for node in [2, 0, 1] {
        server.on_node::<()>(node, &format!("CLUSTER SETSLOT 0 NODE {last}"));
    }
    // A new scan learns the topology anew.
    backend.scan(Cursor::default()).await.unwrap();
    let error = backend.scan(cursor).await.unwrap_err();
    assert!(error.to_string().contains("the cluster changed"), "{error}");
}
