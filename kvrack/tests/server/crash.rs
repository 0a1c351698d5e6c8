//! A plugin that crashes takes the server, and never a client.

use std::{
    os::unix::process::ExitStatusExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use rustix::process::Signal;
use serde_json::json;
use tokio::task::JoinSet;

use crate::rig::{CHUNK, Rig, eventually, get, prompt, put};

#[tokio::test(flavor = "multi_thread")]
async fn clients_under_load_get_right_bytes_then_misses_then_a_new_server() {
    // Each prompt is twice the `cpu` tier, so every load reads from the plugin.
    let tiers = json!([
        {"type": "cpu", "capacity": "512KiB"},
        {"library": "libbackend.so", "capacity": "64MiB"},
    ]);
    let rig = Rig::with(json!({"tiers": tiers}));
    kvrack_tests::c::backend(&rig.path(""), "CRASHES");
    let (mut server, is_dead) = (rig.serve(), Arc::new(AtomicBool::new(false)));

    let mut clients = Vec::new();
    for model in ["a", "b", "c", "d"] {
        let (client, chain) = (rig.connect().await, prompt(model, 16));
        assert_eq!(put(&client, &chain, CHUNK).await, 16);
        client.flush().await.unwrap();
        assert_eq!(get(&client, &chain).await, 16);
        clients.push((client, chain));
    }
    let mut load = JoinSet::new();
    for (client, chain) in clients.clone() {
        let is_dead = is_dead.clone();
        load.spawn(async move {
            while !is_dead.load(SeqCst) {
                get(&client, &chain).await;
                put(&client, &chain, CHUNK).await;
                tokio::task::yield_now().await;
            }
        });
    }
    let ended = eventually(async || {
        tokio::time::sleep(Duration::from_millis(10)).await;
        server.0.try_wait().unwrap()
    });
    assert_eq!(ended.await.signal(), Some(Signal::SEGV.as_raw()));
    is_dead.store(true, SeqCst);
    load.join_all().await;
    for (client, chain) in &clients {
        assert_eq!((put(client, chain, CHUNK).await, get(client, chain).await), (0, 0));
    }

    let _server = rig.serve();
    for (client, chain) in &clients {
        eventually(async || (put(client, chain, CHUNK).await == 16).then_some(())).await;
        // The first flush may tell of the restart.
        eventually(async || client.flush().await.ok()).await;
        assert_eq!(get(client, chain).await, 16);
    }
}
