//! Clients and servers that die, stop or lose their socket.

use std::{
    io,
    net::Shutdown,
    os::fd::{AsFd, OwnedFd},
    process::{Command, Stdio},
};

use kvrack::ErrorKind;
use kvrack_server::{ClientStatus, Report};
use rustix::process::Signal;

use crate::{
    puppet,
    raw::Raw,
    rig::{CHUNK, Process, Rig, eventually, get, payload, pool_handles, privileged, prompt, put},
};

/// Starts a puppet that holds a lease and two grants, kills it, and tells how it was listed.
async fn kill_a_holder(rig: &Rig) -> ClientStatus {
    let holder = puppet::start(rig);
    let holds = |client: &ClientStatus| (client.leases, client.grants) == (1, 2);
    let mut before = rig.until(|report| report.clients.iter().any(holds)).await;
    drop(holder);
    let after = rig.until(|report| report.clients.is_empty() && report.status.leases == 0).await;
    assert_eq!(after.status.pool.used_bytes, CHUNK as u64);
    assert_eq!(get(&rig.connect().await, &prompt("half", 1)).await, 0);
    before.clients.remove(0)
}

fn is_orphaned(report: &Report) -> bool {
    matches!(report.clients[..], [ClientStatus { connected: false, leases: 0, grants: 1, .. }])
        && report.status.pool.used_bytes == CHUNK as u64
}

fn is_empty(report: &Report) -> bool {
    report.clients.is_empty() && report.status.pool.used_bytes == 0
}

#[tokio::test]
async fn a_killed_client_leaves_no_lease_no_grant_and_no_half_chunk() {
    if let Some(socket) = puppet::socket() {
        return puppet::hold(socket).await;
    }
    let rig = Rig::new();
    let _server = rig.serve();
    assert!(kill_a_holder(&rig).await.pid.is_some());
}

#[tokio::test]
async fn a_client_in_another_pid_namespace_is_served_and_seen_to_die() {
    if let Some(socket) = puppet::socket() {
        return puppet::hold(socket).await;
    }
    let (rig, unshare) = (Rig::new(), "unshare --pid --fork --kill-child");
    let can = rig.command(&format!("{unshare} true")).output().is_ok_and(|it| it.status.success());
    if privileged(can, "the right to make a PID namespace") {
        let _server = rig.start(&format!("{unshare} kvrack serve --config kv.yaml"));
        assert_eq!(kill_a_holder(&rig).await.pid, None);
    }
}

#[tokio::test]
async fn a_live_process_that_has_closed_its_socket_keeps_its_grants_until_it_exits() {
    if let Some(socket) = puppet::socket() {
        drop(Raw::greet(&socket, None).hold());
        return puppet::stay();
    }
    let rig = Rig::new();
    let _server = rig.serve();
    let holder = puppet::start(&rig);
    rig.until(is_orphaned).await;
    // It stays so. A single look could still list the connection of the last one as a client.
    rig.until(is_orphaned).await;
    drop(holder);
    rig.until(is_empty).await;
}

#[tokio::test]
async fn a_pipe_does_where_there_is_no_pidfd() {
    let rig = Rig::new();
    let _server = rig.serve();
    let (reader, writer) = io::pipe().unwrap();
    let raw = Raw::greet(&rig.socket(), Some(reader.as_fd())).hold();
    raw.0.shutdown(Shutdown::Both).unwrap();
    rig.until(is_orphaned).await;
    drop(writer);
    rig.until(is_empty).await;
}

#[tokio::test]
async fn a_child_that_inherited_the_socket_does_not_keep_a_dead_client_alive() {
    if let Some(socket) = puppet::socket() {
        let socket = OwnedFd::from(Raw::greet(&socket, None).hold().0);
        // It ends with the standard input that it shares with this process.
        let _child =
            Process(Command::new("cat").stdout(socket).stderr(Stdio::null()).spawn().unwrap());
        return puppet::stay();
    }
    let rig = Rig::new();
    let _server = rig.serve();
    let holder = puppet::start(&rig);
    rig.until(|report| report.clients.len() == 1).await;
    holder.signal(Signal::KILL);
    rig.until(is_empty).await;
}

#[tokio::test]
async fn a_server_killed_during_a_load_means_whole_chunks_then_misses_then_a_new_pool() {
    if !puppet::is_alone() {
        return;
    }
    let rig = Rig::new();
    let (server, chain) = (rig.serve(), prompt("m", 128));
    let client = rig.connect().await;
    put(&client, &chain, CHUNK).await;
    let lease = client.lookup(&chain).await;
    let mut load = lease.load(0..128);
    let mut chunks = vec![load.next().await.unwrap()];
    drop(server);
    while let Some(chunk) = load.next().await {
        chunks.push(chunk);
    }
    assert!(chunks.len() < 128 && pool_handles() > 0);
    for (index, chunk) in chunks.into_iter().enumerate() {
        assert!(chunk.bytes().unwrap() == payload(&chain, index, CHUNK));
    }
    eventually(async || (pool_handles() == 0).then_some(())).await;
    assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (0, 0));
    assert!(client.flush().await.unwrap_err().to_string().contains("no server is running"));

    let _server = rig.serve();
    assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (128, 128));
    assert!(lease.load(0..1).next().await.is_none());
}

#[tokio::test]
async fn every_wait_on_a_stopped_server_ends_and_nothing_leaks_when_it_goes_on() {
    let rig = Rig::new();
    let (server, chain) = (rig.serve(), prompt("m", 4));
    let client = rig.connect().await;
    put(&client, &chain, CHUNK).await;
    let (mut load, other) = (client.lookup(&chain).await.load(0..4), prompt("other", 4));
    server.signal(Signal::STOP);
    let (chunk, hits, stored, flushed, joined) = tokio::join!(
        load.next(),
        get(&client, &chain),
        put(&client, &other, CHUNK),
        client.flush(),
        kvrack::connect(rig.socket()),
    );
    assert!(chunk.is_none() && (hits, stored) == (0, 0));
    assert_eq!([flushed.unwrap_err().kind(), joined.unwrap_err().kind()], [ErrorKind::Timeout; 2]);

    server.signal(Signal::CONT);
    eventually(async || (get(&client, &chain).await == 4).then_some(())).await;
    rig.until(|it| it.status.leases == 0 && it.clients.iter().all(|it| it.grants == 0)).await;
}
