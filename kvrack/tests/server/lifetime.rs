//! How a server comes to start, and how it ends.

use std::{fs, path::Path, time::Duration};

use kvrack::{
    ErrorKind, Result,
    mock::{Fault, Mock, Op},
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::{sync::oneshot, task::JoinHandle};

use crate::rig::{CHUNK, KVRACK, Rig, eventually, get, prompt, put};

#[tokio::test]
async fn sigterm_flushes_so_that_the_next_server_hits() {
    let disk = json!({"type": "disk", "capacity": "64MiB", "options": {"path": "chunks"}});
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "8MiB"}, disk]}));
    let (server, chain) = (rig.serve(), prompt("m", 64));
    let client = rig.connect().await;
    rig.until(|report| report.status.tiers[1].state == kvrack::TierState::Ready).await;
    put(&client, &chain, CHUNK).await;
    assert!(server.terminate().success());
    let _server = rig.serve();
    eventually(async || (get(&client, &chain).await == 64).then_some(())).await;
}

/// A server over a persistent mock, which stops when the sender drops.
async fn over(mock: &Mock, flush: Duration) -> (Rig, oneshot::Sender<()>, JoinHandle<Result<()>>) {
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "8MiB"}, {"type": "far"}]}));
    let (server, (stop, stopped)) = (rig.server(mock).await, oneshot::channel());
    let run = server.flush_within(flush).run(async { stopped.await.unwrap_or_default() });
    (rig, stop, tokio::spawn(run))
}

#[tokio::test]
async fn chunks_that_were_lost_earlier_do_not_fail_the_exit() {
    let (mock, chain) = (Mock::new("far").persistent(), prompt("m", 4));
    let (rig, stop, server) = over(&mock, Duration::MAX).await;
    mock.fail_key(Op::Put, chain.keys()[3], Fault::Error);
    put(&rig.connect().await, &chain, CHUNK).await;
    rig.until(|report| report.status.tiers[1].failed_writes == 1).await;
    drop(stop);
    assert_eq!(server.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn a_last_flush_that_fails_or_hangs_fails_the_exit() {
    for (fault, limit, kind) in [
        (Fault::Error, Duration::MAX, ErrorKind::Io),
        (Fault::Hang, Duration::from_millis(1), ErrorKind::Timeout),
    ] {
        let mock = Mock::new("far").persistent();
        let (rig, stop, server) = over(&mock, limit).await;
        put(&rig.connect().await, &prompt("m", 4), CHUNK).await;
        mock.fail(Op::Flush, fault);
        drop(stop);
        assert_eq!(server.await.unwrap().unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn an_idle_server_exits_after_its_last_client_and_if_none_comes() {
    let rig = Rig::new();
    rig.run("kvrack serve --config kv.yaml --exit-when-idle 1ms", 0);

    let (server, limit) = (rig.server(&Mock::new("none")).await, Duration::from_secs(3600));
    let server = tokio::spawn(server.exit_when_idle(Some(limit)).run(std::future::pending()));
    let client = rig.connect().await;
    tokio::time::pause();
    tokio::time::advance(2 * limit).await;
    tokio::time::resume();
    client.status().await.unwrap();
    drop(client);
    tokio::time::pause();
    assert_eq!(server.await.unwrap(), Ok(()));
}

async fn ensure(config: &Path) -> Result<std::path::PathBuf> {
    kvrack::ensure_server(&[KVRACK.into()], Some(config)).await.map(|server| server.socket)
}

#[tokio::test]
async fn ranks_that_race_share_one_server_and_another_config_does_not_join_it() {
    let rig = Rig::new();
    let config = rig.path("kv.yaml");
    let inheritable = rustix::io::dup(fs::File::open(&config).unwrap()).unwrap();
    let sockets = tokio::join!(ensure(&config), ensure(&config), ensure(&config));
    assert_eq!(<[_; 3]>::from(sockets), [(); 3].map(|()| Ok(rig.socket())));
    let _client = rig.connect().await;
    assert_eq!(fs::read_to_string(rig.path("run/kv.sock.log")).unwrap(), "");

    assert_eq!(ensure(&rig.write_config("copy.yaml", json!({}))).await, Ok(rig.socket()));
    let other = rig.write_config("other.yaml", json!({"pool": {"staging": "4MiB"}}));
    let error = ensure(&other).await.unwrap_err().to_string();
    assert!(error.contains("runs another config") && error.contains("kv.yaml"), "{error}");

    let pid = rig.until(|_| true).await.server.pid;
    let files = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    assert!(files.filter_map(|file| fs::read_link(file.path()).ok()).all(|file| file != config));
    drop(inheritable);
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
}

#[tokio::test]
async fn an_engines_server_flushes_and_gives_way_to_an_operators_which_gives_way_to_none() {
    let disk = json!({"type": "disk", "capacity": "64MiB", "options": {"path": "chunks"}});
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "8MiB"}, disk]}));
    let (command, config) = ([KVRACK.into()], rig.path("kv.yaml"));
    assert!(kvrack::ensure_server(&command, Some(&config)).await.unwrap().is_new);
    let (client, chain) = (rig.connect().await, prompt("m", 64));
    let first = rig.until(|it| it.status.tiers[1].state == kvrack::TierState::Ready).await.server;
    assert!(first.started_by_engine);
    put(&client, &chain, CHUNK).await;

    let server = rig.serve();
    let second = rig.until(|_| true).await.server;
    assert_eq!((second.pid, second.started_by_engine), (server.0.id(), false));
    eventually(async || (get(&client, &chain).await == 64).then_some(())).await;
    assert!(!kvrack::ensure_server(&command, Some(&config)).await.unwrap().is_new);
    assert!(rig.run("kvrack serve --config kv.yaml", 2).contains("already running"));
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why_to_whoever_started_it() {
    let rig = Rig::with(json!({"tiers": [{"type": "cpu", "capacity": "8MiB", "eviction": "lur"}]}));
    let error = ensure(&rig.path("kv.yaml")).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Config && error.to_string().contains("lur"), "{error}");
}
