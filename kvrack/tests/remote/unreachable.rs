//! What needs no server.

use rustix::{
    fd::OwnedFd,
    net::{AddressFamily, Ipv4Addr, SocketAddrV4, SocketType, bind, getsockname, socket},
};
use serde_json::{Value, json};

use crate::{
    host::{CHUNKS, DISTINCT, REPLAY, Replayed, host, keeps_secrets, with},
    sandbox::Sandbox,
};

const SECRET: &str = "hunter2";

/// A loopback address that refuses connections, for as long as the socket keeps others from it.
fn closed_address() -> (OwnedFd, SocketAddrV4) {
    let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

fn s3(endpoint: String) -> Value {
    let keys = json!({"access_key_id": "id", "secret_access_key": SECRET});
    let store = json!({"bucket": "kv", "endpoint": endpoint, "region": "us-east-1"});
    json!({"type": "s3", "options": with(store, keys)})
}

fn valkey(url: String) -> Value {
    json!({"type": "valkey", "options": {"url": url}})
}

#[test]
fn a_store_that_is_down_starts_bypassed_with_a_warning_and_fails_only_the_benchmark() {
    let (_socket, address) = closed_address();
    for tier in [s3(format!("http://{address}")), valkey(format!("redis://:{SECRET}@{address}"))] {
        let host = host(tier);
        assert!(host.run("check kv.yaml --probe").ok().stdout.contains("would start bypassed"));
        let run = host.run(REPLAY).ends(0, &["WARN", "\"shared\" is bypassed"]);
        Replayed::of(run).has(CHUNKS - DISTINCT, json!({"state": "bypassed"}));
        host.run("bench remote -c kv.yaml --data 32MiB").ends(1, &["error: tier \"shared\""]);
        keeps_secrets(&host, &[SECRET], 0);
    }
}

#[test]
fn a_url_that_is_refused_does_not_show_its_secret() {
    let (_socket, address) = closed_address();
    let urls = [
        format!("://me:{SECRET}@{address}:port"),
        format!("://me:{SECRET}/{SECRET}@{address}"),
        format!("://me:{SECRET}#{SECRET}@{address}"),
        format!("://{address}/?password={SECRET}"),
        format!(":/me:{SECRET}@{address}"),
    ];
    for url in urls {
        keeps_secrets(&host(s3(format!("http{url}"))), &[SECRET], 2);
        keeps_secrets(&host(valkey(format!("redis{url}"))), &[SECRET], 2);
    }
}

#[test]
fn the_benchmark_says_what_config_it_needs() {
    let sandbox = Sandbox::new();
    sandbox.run("bench remote").ends(2, &["give --config"]);
    sandbox.run("bench remote -c kv.yaml").ends(2, &["kv.yaml has no tier", "s3 or valkey"]);
    sandbox.run("bench disk -c kv.yaml").ends(2, &["only for `bench remote`"]);
    // The next refusal spares this test the other cases.
    sandbox.run("bench --data 1PiB").ends(2, &["passing over a case: `bench remote`"]);

    let (_socket, address) = closed_address();
    let read_only = with(valkey(format!("redis://{address}")), json!({"read_only": true}));
    host(read_only).run("bench remote -c kv.yaml").ends(2, &["not read-only"]);
}
