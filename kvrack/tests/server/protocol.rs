//! Newer peers, and messages that make no sense.

use std::{fs, io::Write, os::unix::net::UnixListener, thread};

use kvrack::{ErrorKind, Wait};
use kvrack_manager::service::{decode, encode};
use serde_json::{Value, json};

use crate::{
    raw::{Raw, frame, hello},
    rig::{CHUNK, Rig, get, prompt, put},
};

#[track_caller]
fn assert_error(reply: &Value, kind: &str, part: &str) {
    let error = &reply["error"];
    assert!(error["kind"] == kind && error["message"].as_str().unwrap().contains(part), "{reply}");
}

/// Answers as a later release might, with fields, news and values that this one has never seen.
fn act_as_a_later_server(mut raw: Raw) {
    while let Some(message) = raw.envelope() {
        let request = message["body"].as_object().unwrap().keys().next().unwrap();
        let reply = match request.as_str() {
            "hello" => json!({"welcome": {
                "version": 1, "epoch": 1, "pool_bytes": 1, "patience_ms": 1, "later": 1,
                "config_digest": "of other keys", "server": {"version": "99.0.0", "later": 1},
            }}),
            "status" => json!({"status": {
                "hit_chunks": 7, "later": [1], "tiers": [{"state": "dreaming", "later": {}}],
            }}),
            "flush" => json!({"error": {"kind": "later", "message": "why", "retryable": true}}),
            "ping" => json!({"done": {"later": 1}}),
            _ => continue,
        };
        let reply = frame(message["id"].as_u64().unwrap(), &reply, &[]);
        let _ = raw.0.write_all(&[reply, frame(0, &json!({"later": {}}), b"bytes")].concat());
    }
}

#[tokio::test]
async fn an_engine_joins_and_understands_a_later_server() {
    let rig = Rig::new();
    fs::create_dir(rig.path("run")).unwrap();
    let listener = UnixListener::bind(rig.socket()).unwrap();
    thread::spawn(move || {
        listener.incoming().take(2).for_each(|stream| act_as_a_later_server(Raw(stream.unwrap())));
    });
    let joined = kvrack::ensure_server(&[], Some(&rig.path("kv.yaml"))).await.unwrap();
    assert_eq!(joined.socket, rig.socket());
    let client = rig.connect().await;
    let status = client.status().await.unwrap();
    assert_eq!((status.hit_chunks, status.tiers[0].state), (7, kvrack::TierState::Bypassed));
    let error = client.flush().await.unwrap_err();
    assert!(error.to_string() == "why" && error.is_retryable(), "{error}");
}

#[tokio::test]
async fn garbage_and_oversize_messages_get_an_error_and_harm_no_other_client() {
    let rig = Rig::new();
    let (_server, chain) = (rig.serve(), prompt("m", 4));
    let client = rig.connect().await;
    put(&client, &chain, CHUNK).await;
    let over = [(128_u32 << 20).to_le_bytes(), 1_u32.to_le_bytes()].concat();
    for (bytes, part) in [
        (&b"GET / HTTP/1.1\r\n\r\n"[..], "not kvrack's protocol"),
        (b"\x03\0\0\0\0\0\0\0abc", "not kvrack's protocol"),
        (&[0; 8], "not kvrack's protocol"),
        (&over, "over the limit of 128 MiB"),
    ] {
        for mut raw in [Raw::connect(&rig.socket()), Raw::greet(&rig.socket(), None)] {
            raw.0.write_all(bytes).unwrap();
            assert_error(&raw.receive().unwrap(), "input", part);
            assert_eq!(raw.receive(), None);
        }
    }
    assert_eq!(get(&client, &chain).await, 4);
}

#[tokio::test]
async fn a_store_whose_keys_fit_no_message_names_the_limit() {
    let rig = Rig::new();
    let _server = rig.serve();
    let client = rig.connect().await;
    let long = decode(&[encode(&prompt("m", 1)), vec![0; 128 << 20]].concat()).unwrap();
    let mut store = client.store(&long, 0..1, CHUNK, Wait::Never).unwrap();
    assert!(store.next().await.is_none());
    let error = store.finish().await.unwrap_err().to_string();
    assert!(error.contains("over the limit of 128 MiB"), "{error}");
    assert_eq!(put(&client, &prompt("m", 1), CHUNK).await, 1);
}

#[tokio::test]
async fn a_header_that_only_claims_a_large_message_costs_no_memory() {
    let rig = Rig::new();
    let server = rig.serve();
    let claim = |_| {
        let mut raw = Raw::greet(&rig.socket(), None);
        let ping = frame(1, &json!({"ping": {}}), &[]);
        raw.0.write_all(&[&ping[..], &(128_u64 << 20).to_le_bytes(), b"{"].concat()).unwrap();
        raw.receive().map(|_| raw)
    };
    let _claims: Vec<_> = (0..8).map(claim).collect();
    rig.until(|report| report.clients.len() == 8).await;
    let status = fs::read_to_string(format!("/proc/{}/status", server.0.id())).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    assert!(kib.unwrap().trim().parse::<u64>().unwrap() < 64 << 10);
}

#[test]
fn a_request_that_is_unknown_or_wrong_gets_an_error_and_the_session_goes_on() {
    let rig = Rig::new();
    let _server = rig.serve();
    let mut raw = Raw::greet(&rig.socket(), None);
    assert_error(&raw.ask(1, json!({"teleport": {}}), None), "unsupported", "teleport");
    assert_error(&raw.ask(2, json!({"lookup": {}}), None), "input", "");
    assert_error(
        &raw.ask(3, json!({"next": {"ahead": true}}), None),
        "input",
        "no load or store 3",
    );
    raw.send(0, json!({"release": {"grant": 7}}), None);
    raw.send(0, json!({"unmapped": {"segment": 7}}), None);
    raw.0.write_all(&frame(4, &json!({"ping": {"later": 1}}), &vec![0; 1 << 20])).unwrap();
    assert_eq!(raw.receive().unwrap(), json!({"done": {}}));
}

#[test]
fn the_server_picks_a_common_version_or_says_which_side_is_older() {
    let rig = Rig::new();
    let _server = rig.serve();
    let greet = |body| Raw::connect(&rig.socket()).ask(0, body, None);
    assert_eq!(greet(hello(1, 99))["welcome"]["version"], 1);
    assert_error(&greet(hello(98, 99)), "incompatible", "upgrade the server");
    assert_error(&greet(hello(0, 0)), "incompatible", "upgrade the client");
    assert_error(&greet(json!({"ping": {}})), "input", "must be a hello");
}

#[tokio::test]
async fn a_client_refuses_a_version_that_it_did_not_offer() {
    let rig = Rig::new();
    let listener = UnixListener::bind(rig.path("new.sock")).unwrap();
    let server = thread::spawn(move || {
        let mut raw = Raw(listener.accept().unwrap().0);
        assert_eq!(raw.receive().unwrap(), hello(1, 1));
        let welcome =
            json!({"version": 99, "epoch": 1, "pool_bytes": 1, "patience_ms": 1, "server": {}});
        raw.send(0, json!({"welcome": welcome}), None);
    });
    let error = kvrack::connect(rig.path("new.sock")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Incompatible);
    assert!(error.to_string().contains("upgrade the client"), "{error}");
    server.join().unwrap();
}
