//! Clients that take too much, or stall.

use std::fs;

use kvrack::{ErrorKind, Scope, Wait, mock::Mock};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;
use tokio::task::JoinSet;

use crate::{
    puppet,
    rig::{CHUNK, Rig, eventually, get, payload, pool_handles, prompt, put},
};

/// A pool of 2 MiB that is only staging, so a client's cap is 8 chunks.
async fn small_pool() -> Rig {
    let rig = Rig::with(json!({"pool": {"staging": "2MiB"}, "tiers": [{"type": "far"}]}));
    rig.embed(&Mock::new("far")).await;
    rig
}

#[tokio::test]
async fn a_client_at_its_cap_is_refused_more_and_starves_no_other() {
    let rig = small_pool().await;
    let (greedy, other) = (rig.connect().await, rig.connect().await);
    let mut store = greedy.store(&prompt("greedy", 99), 0..99, CHUNK, Wait::Never).unwrap();
    let mut slots = Vec::new();
    while let Some(slot) = store.next().await {
        slots.push(slot);
    }
    let report = rig.until(|_| true).await;
    assert_eq!((slots.len(), report.clients[0].capped_transfers), (8, 1));
    assert_eq!(report.clients[0].granted_bytes, report.server.grant_cap_bytes);

    let chain = prompt("larger than the pool", 99);
    assert_eq!((put(&other, &chain, CHUNK).await, get(&other, &chain).await), (99, 99));
}

#[tokio::test]
async fn a_load_that_waits_at_the_cap_holds_no_memory_and_goes_on_after_a_release() {
    let rig = small_pool().await;
    let (client, chain) = (rig.connect().await, prompt("m", 40));
    put(&client, &chain, CHUNK).await;
    client.flush().await.unwrap();
    let (mut load, mut held) = (client.lookup(&chain).await.load(0..40), Vec::new());
    for _ in 0..8 {
        held.push(load.next().await.unwrap());
    }
    let release = async {
        rig.until(|report| report.status.pool.used_bytes == report.server.grant_cap_bytes).await;
        drop(held);
    };
    let (ninth, ()) = tokio::join!(load.next(), release);
    assert!(ninth.unwrap().bytes().unwrap() == payload(&chain, 8, CHUNK));
}

#[tokio::test]
async fn loads_that_stall_block_neither_their_own_client_nor_their_later_selves() {
    let rig = small_pool().await;
    let client = rig.connect().await;
    let chains = ["a", "b", "c", "d"].map(|model| prompt(model, 40));
    for chain in &chains {
        put(&client, chain, CHUNK).await;
    }
    client.flush().await.unwrap();
    let mut stalled = Vec::new();
    for chain in &chains[..3] {
        let mut load = client.lookup(chain).await.load(0..40);
        assert!(load.next().await.is_some());
        stalled.push(load);
    }
    assert_eq!(get(&client, &chains[3]).await, 40);
    rig.until(|report| report.status.pool.used_bytes == report.clients[0].granted_bytes).await;
    for (chain, mut load) in chains.iter().zip(stalled) {
        for index in 1..40 {
            assert_eq!(
                load.next().await.unwrap().bytes().unwrap()[..32],
                *chain.keys()[index].as_bytes()
            );
        }
    }
}

#[tokio::test]
async fn stalled_clients_that_hold_the_whole_pool_starve_no_other() {
    let rig = small_pool().await;
    let (live, chain) = (rig.connect().await, prompt("m", 40));
    put(&live, &chain, CHUNK).await;
    live.flush().await.unwrap();
    let mut stalled = Vec::new();
    for number in 0..4 {
        let client = rig.connect().await;
        let mut store =
            client.store(&prompt(&number.to_string(), 8), 0..8, CHUNK, Wait::ForRoom).unwrap();
        for _ in 0..8 {
            stalled.push((store.next().await.unwrap(), client.clone()));
        }
    }
    assert_eq!(get(&live, &chain).await, 40);
    assert!(rig.until(|_| true).await.status.pool.capacity_bytes > 2 << 20);

    drop(stalled);
    rig.until(|it| {
        it.status.pool.capacity_bytes == 2 << 20 && it.status.pool.mapped_bytes <= 2 << 20
    })
    .await;
    assert_eq!(get(&live, &chain).await, 40);
}

#[tokio::test(flavor = "multi_thread")]
async fn more_transfers_at_once_than_the_cap_has_room_for_all_finish() {
    let rig = small_pool().await;
    let (client, mut transfers) = (rig.connect().await, JoinSet::new());
    for model in 0..24 {
        let (client, chain) = (client.clone(), prompt(&model.to_string(), 12));
        transfers
            .spawn(async move { (put(&client, &chain, CHUNK).await, get(&client, &chain).await) });
    }
    assert_eq!(transfers.join_all().await, [(12, 12); 24]);
}

#[tokio::test]
async fn a_client_unmaps_the_segments_that_the_pool_retires() {
    if !puppet::is_alone() {
        return;
    }
    let rig = Rig::with(json!({"pool": {"staging": "1MiB"}}));
    let _server = rig.serve();
    let client = rig.connect().await;
    put(&client, &prompt("small", 128), CHUNK).await;
    assert!(pool_handles() >= 4);
    client.clear(Scope::All).await.unwrap();
    let chain = prompt("large", 1);
    assert_eq!((put(&client, &chain, 8 << 20).await, get(&client, &chain).await), (1, 1));
    eventually(async || (pool_handles() <= 2).then_some(())).await;
}

#[tokio::test]
async fn a_server_with_no_descriptor_to_watch_a_client_by_refuses_it() {
    let rig = Rig::new();
    let server = rig.serve();
    let is_free = |fd: &u64| fs::read_link(format!("/proc/{}/fd/{fd}", server.0.id())).is_err();
    let (pid, usual) = (Some(Pid::from_child(&server.0)), getrlimit(Resource::Nofile));
    // This leaves one for the connection itself.
    let current = (0..).filter(is_free).nth(1);
    prlimit(pid, Resource::Nofile, Rlimit { current, ..usual }).unwrap();
    let error = kvrack::connect(rig.socket()).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Full && error.to_string().contains("ulimit"), "{error}");
    prlimit(pid, Resource::Nofile, usual).unwrap();
    assert_eq!(put(&rig.connect().await, &prompt("m", 1), CHUNK).await, 1);
}

#[tokio::test]
async fn clients_that_come_and_go_over_a_failing_tier_leave_no_descriptor() {
    let faults = json!({"error": 0.1, "short_read": 0.2, "damage": 0.2});
    let tiers = json!([
        {"type": "mock", "capacity": "2MiB", "options": {"faults": faults}},
        {"type": "disk", "capacity": "4MiB", "options": {"path": "chunks"}},
    ]);
    let rig = Rig::with(json!({"pool": {"staging": "8MiB", "preallocate": true}, "tiers": tiers}));
    let server = rig.serve();
    let open_files = || fs::read_dir(format!("/proc/{}/fd", server.0.id())).unwrap().count();
    let (at_rest, usual) = (open_files(), getrlimit(Resource::Nofile));
    let low = Rlimit { current: Some(at_rest as u64 + 16), ..usual };
    prlimit(Some(Pid::from_child(&server.0)), Resource::Nofile, low).unwrap();

    for round in 0..50 {
        let (client, prompt) = (rig.connect().await, prompt(&format!("m{round}"), 6));
        assert_eq!(put(&client, &prompt, CHUNK).await, 6);
        // It may fail, but after it the chunks have to be read.
        let _ = client.flush().await;
        assert_eq!(get(&client, &prompt).await, 6);
        // The client leaves in the middle of a load.
        assert!(client.lookup(&prompt).await.load(0..6).next().await.is_some());
        drop(client);
        eventually(async || (open_files() <= at_rest).then_some(())).await;
    }
    let mock = &rig.until(|report| report.status.leases == 0).await.status.tiers[0];
    assert!(mock.failed_writes > 0 && mock.damaged_chunks > 0, "{mock:?}");
}
