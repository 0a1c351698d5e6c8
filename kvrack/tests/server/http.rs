//! The HTTP port: when it answers what, and what it refuses.

use std::net::{SocketAddr, TcpListener};

use kvrack::{
    Config,
    mock::{Fault, Mock, Op},
};
use kvrack_server::{Server, Socket};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::oneshot,
};

use crate::rig::{CHUNK, Rig, eventually, get, prompt, put};

#[derive(Debug)]
pub(crate) struct Answer {
    status: u16,
    head: String,
    pub(crate) body: String,
}

async fn send(address: SocketAddr, request: impl AsRef<[u8]>) -> Answer {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(request.as_ref()).await.unwrap();
    stream.shutdown().await.unwrap();
    read(stream).await
}

async fn read(mut stream: TcpStream) -> Answer {
    let mut text = String::new();
    stream.read_to_string(&mut text).await.unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    Answer { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
}

pub(crate) async fn fetch(address: SocketAddr, path: &str) -> Answer {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    read(stream).await
}

fn rig(http: &str, tiers: Value) -> Rig {
    Rig::with(json!({"server": {"socket": "run/kv.sock", "http": http}, "tiers": tiers}))
}

/// A server in this process, on a port of its own.
pub(crate) async fn serve(tiers: Value, mock: &Mock) -> (Rig, SocketAddr) {
    let rig = rig("127.0.0.1:0", tiers);
    rig.embed(mock).await;
    let address = rig.until(|_| true).await.server.http.unwrap();
    eventually(async || (fetch(address, "/readyz").await.status == 200).then_some(())).await;
    (rig, address)
}

fn cpu() -> Value {
    json!([{"type": "cpu", "capacity": "8MiB"}])
}

#[tokio::test]
async fn it_is_alive_throughout_and_ready_only_between_recovery_and_the_stop() {
    let address: SocketAddr = ([127, 0, 0, 1], kvrack_test_servers::free_port()).into();
    let (rig, mock) = (rig(&address.to_string(), json!([{"type": "far"}])), Mock::new("far"));
    let mock = mock.persistent();
    let until = async |status: u16, reason: &str| {
        let ask = async || Some(fetch(address, "/readyz").await).filter(|it| it.body == reason);
        assert_eq!(eventually(ask).await.status, status);
        assert_eq!(fetch(address, "/healthz").await.status, 200);
    };
    let config = Config::load_with(Some(&rig.path("kv.yaml")), [("", ""); 0]).unwrap();
    let socket = Socket::claim(&config.server).await.unwrap();
    until(503, "the server is starting\n").await;
    assert_eq!(fetch(address, "/metrics").await.status, 503);

    let (scan, (stop, stopped)) = (mock.gate(Op::Scan), oneshot::channel::<()>());
    let manager = kvrack::builder(config.clone()).backend(mock.clone()).open_early().await;
    let server = Server::new(socket, manager.unwrap(), &config).unwrap();
    let server = tokio::spawn(server.run(async { stopped.await.unwrap_or_default() }));
    until(503, "tier \"far\" is recovering\n").await;
    scan.open();
    until(200, "ready\n").await;

    let flush = mock.gate(Op::Flush);
    drop(stop);
    until(503, "the server is stopping\n").await;
    assert_eq!(fetch(address, "/metrics").await.status, 200);
    flush.open();
    server.await.unwrap().unwrap();
    // The next server can have the port.
    eventually(async || Socket::claim(&config.server).await.ok()).await;
}

#[tokio::test]
async fn a_tier_that_is_down_leaves_the_server_ready_and_shows_in_the_status() {
    let mock = Mock::new("far");
    mock.fail(Op::Scan, Fault::Error);
    let (_rig, address) = serve(json!([{"type": "far"}]), &mock).await;
    let status: Value = serde_json::from_str(&fetch(address, "/status").await.body).unwrap();
    let (tier, error) = (&status["tiers"][0], &status["recent_errors"][0]);
    assert_eq!((&tier["state"], &error["tier"]), (&json!("bypassed"), &json!("far")));
    assert_eq!(error["message"].as_str().unwrap(), tier["last_error"]);
}

#[tokio::test]
async fn the_status_is_that_of_the_command_and_has_no_salt() {
    let rig = Rig::new();
    let _server = rig.start("kvrack serve --config kv.yaml --http 0");
    let address = rig.until(|_| true).await.server.http.unwrap();
    assert!(address.ip().is_loopback());
    let namespace = kvrack::Namespace::builder("llama").chunk_tokens(1).salt("hunter2");
    let client = rig.connect().await;
    put(&client, &namespace.build().unwrap().chain(&[1, 2]).unwrap(), CHUNK).await;
    client.flush().await.unwrap();

    // The command's own connection takes a moment to go.
    let steady = |text: &str| {
        let mut report: Value = serde_json::from_str(text).unwrap();
        report["uptime_seconds"].take().as_f64().unwrap();
        assert!(report["lock_holds"].take()["count"].as_u64() > Some(0));
        report
    };
    let agreed = async || {
        let answer = fetch(address, "/status").await;
        let of_command = rig.run("kvrack status --config kv.yaml --json", 0);
        (steady(&answer.body) == steady(&of_command)).then_some(answer)
    };
    let Answer { head, body, .. } = eventually(agreed).await;
    assert!(head.contains("content-type: application/json"), "{head}");
    assert!(body.contains("llama") && !body.contains("hunter2"), "{body}");
}

#[tokio::test]
async fn it_is_off_unless_asked_for_and_a_bad_address_stops_the_start() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let rig = rig(&taken.local_addr().unwrap().to_string(), cpu());
    rig.write_config("plain.yaml", json!({}));
    for line in ["--config plain.yaml", "--config kv.yaml --http off"] {
        let _server = rig.start(&format!("kvrack serve {line}"));
        assert_eq!(rig.until(|_| true).await.server.http, None);
    }
    rig.write_config("bad.yaml", json!({"server": {"http": ":9470"}}));
    for (line, status, words) in [
        ("serve --config kv.yaml", 1, ["in use", "choose another server.http"]),
        ("serve --config kv.yaml --http 99999", 2, ["--http", "write 127.0.0.1:9470"]),
        ("check bad.yaml", 2, ["server.http", "write 127.0.0.1:9470"]),
    ] {
        let said = rig.run(&format!("kvrack {line}"), status);
        assert!(words.iter().all(|word| said.contains(word)), "{said}");
    }
}

#[tokio::test]
async fn a_bad_request_gets_a_4xx_with_the_reason() {
    let (_rig, address) = serve(cpu(), &Mock::new("far")).await;
    let with = |headers: &str| format!("GET /status HTTP/1.1\r\n{headers}\r\n");
    let large = "x".repeat(8 << 20);
    for (request, status, reason) in [
        ("GET /nothing HTTP/1.1\r\n\r\n".into(), 404, "try /, /status"),
        ("POST /status HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}".into(), 405, "read-only"),
        ("DELETE /nothing HTTP/1.1\r\n\r\n".into(), 405, "read-only"),
        ("\x16\x03\x01\x02\x00\x01".into(), 400, "plain HTTP/1"),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(), 400, "HTTP2"),
        ("GET /status HTTP/1.1\r\nHo".into(), 400, "before message completed"),
        (with("no colon\r\n"), 400, "header"),
        (with("Content-Length: -1\r\n"), 400, "content-length"),
        (with(&format!("Content-Length: {}\r\n", large.len())) + &large, 413, "1 MiB"),
        (with(&format!("Cookie: {}\r\n", &large[..64 << 10])), 431, "64 KiB"),
        (with(&"Accept: */*\r\n".repeat(101)), 431, "100 headers"),
        (format!("GET /{large} HTTP/1.1\r\n\r\n"), 431, "64 KiB"),
    ] {
        let answer = send(address, request).await;
        assert!(answer.status == status && answer.body.contains(reason), "{reason}: {answer:?}");
    }
    let head = send(address, "HEAD /metrics?x=1 HTTP/1.0\r\n\r\n").await;
    assert_eq!((head.status, &*head.body), (200, ""));
}

#[tokio::test]
async fn on_loopback_a_host_name_that_could_be_rebound_is_refused() {
    let (_rig, address) = serve(cpu(), &Mock::new("far")).await;
    let status = async |host: &str| {
        send(address, format!("GET /status HTTP/1.1\r\nHost: {host}\r\n\r\n")).await.status
    };
    for host in ["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:9470"] {
        assert_eq!(status(host).await, 200, "{host}");
    }
    for host in ["site.example:9470", "localhost.example", "127.0.0.1.example", "é", ""] {
        assert_eq!(status(host).await, 403, "{host}");
    }
}

#[tokio::test]
async fn idle_connections_are_bounded_and_hold_up_neither_probes_nor_the_cache() {
    let (rig, address) = serve(cpu(), &Mock::new("far")).await;
    let mut idle = Vec::new();
    for _ in 0..200 {
        idle.push(TcpStream::connect(address).await.unwrap());
    }
    assert_eq!(fetch(address, "/readyz").await.status, 200);
    let (client, chain) = (rig.connect().await, prompt("m", 4));
    assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (4, 4));
    // It gave way. At its deadline it would have got a 408.
    assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0);
}
