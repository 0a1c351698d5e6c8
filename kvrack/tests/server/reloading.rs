//! What a reload and a take-over both keep, and what a reload changes and refuses.

use std::{
    fs,
    io::{self, Write},
    net::Shutdown,
    os::fd::AsFd,
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kvrack::{Manager, MissCause, Namespace, Scope, TierState, Wait};
use kvrack_server::Follower;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    raw::{Raw, frame, hello},
    rig::{CHUNK, Process, Rig, eventually, get, payload, prompt, put},
};

const RELOAD: &str = "kvrack reload --socket run/kv.sock";
pub(crate) const TAKE_OVER: &str = "kvrack serve --config kv.yaml --take-over";

pub(crate) fn ram(capacity: &str) -> Value {
    json!({"type": "cpu", "capacity": capacity})
}

pub(crate) fn disk(name: &str) -> Value {
    json!({"name": name, "type": "disk", "capacity": "64MiB", "options": {"path": name}})
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Reload,
    TakeOver,
}

impl Way {
    const BOTH: [Self; 2] = [Self::Reload, Self::TakeOver];

    /// Has the server go on with these keys.
    fn apply(self, rig: &Rig, server: &mut Process, keys: Value) {
        rig.write_config("kv.yaml", keys);
        tokio::task::block_in_place(|| match self {
            Self::Reload => drop(rig.run(RELOAD, 0)),
            Self::TakeOver => {
                let mut old = std::mem::replace(server, rig.start(TAKE_OVER));
                assert!(old.0.wait().unwrap().success());
            }
        });
    }
}

/// Waits until every tier has been scanned, and gives the chunks of each.
pub(crate) async fn chunks(rig: &Rig) -> Vec<u64> {
    let report =
        rig.until(|it| it.status.tiers.iter().all(|it| it.state == TierState::Ready)).await;
    report.status.tiers.iter().map(|tier| tier.chunks).collect()
}

/// Writes twice the pool's size, so that any memory which is wrongly free is overwritten.
async fn flood(client: &Manager) {
    for number in 0..32 {
        put(client, &prompt(&format!("flood {number}"), 16), CHUNK).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn leases_grants_and_transfers_go_on_where_they_were() {
    for way in Way::BOTH {
        let tiers = json!({"tiers": [{"type": "cpu", "capacity": "8MiB", "eviction": "lru"}]});
        let rig = Rig::with(tiers.clone());
        let mut server = rig.serve();
        let (client, other) = (rig.connect().await, rig.connect().await);
        let [long, granted, new] =
            [("long", 80), ("granted", 1), ("new", 60)].map(|it| prompt(it.0, it.1));
        put(&client, &long, CHUNK).await;
        put(&client, &granted, CHUNK).await;
        // Only the grant keeps this chunk's memory.
        let grant = client.lookup(&granted).await.load(0..1).next().await.unwrap();
        other.clear(Scope::Model("granted".into())).await.unwrap();
        let lease = client.lookup(&long).await;
        let mut load = lease.load(0..80);
        load.next().await.unwrap();
        let mut store = other.store(&new, 0..60, CHUNK, Wait::ForRoom).unwrap();
        let mut slot = store.next().await.unwrap();
        slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&new, 0, CHUNK));
        let before = other.status().await.unwrap();

        way.apply(&rig, &mut server, tiers);
        let after = other.status().await.unwrap();
        assert_eq!((after.hit_chunks, after.stored_chunks), (before.hit_chunks, 81), "{way:?}");
        assert_eq!((after.tiers[0].chunks, after.tiers[0].written_chunks), (80, 81));
        flood(&rig.connect().await).await;
        assert!(grant.bytes().unwrap() == payload(&granted, 0, CHUNK), "{way:?}");
        for index in 1..80 {
            assert!(load.next().await.unwrap().bytes().unwrap() == payload(&long, index, CHUNK));
        }
        assert!(lease.load(79..80).next().await.is_some());
        drop((lease, load, grant));
        client.status().await.unwrap();

        store.commit(slot);
        while let Some(mut slot) = store.next().await {
            slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&new, slot.index, CHUNK));
            store.commit(slot);
        }
        assert_eq!((store.finish().await.unwrap(), get(&client, &new).await), (60, 60), "{way:?}");
        client.flush().await.unwrap();
        let is_settled = |it: &kvrack_server::Report| {
            it.status.pool.used_bytes == it.status.tiers[0].used_bytes
                && it.clients.iter().all(|client| client.grants == 0)
        };
        rig.until(is_settled).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn steady_traffic_sees_no_miss_and_the_disk_gets_all_that_was_stored() {
    const LEN: usize = 4096;
    let tiers = |extra: &[Value]| json!({"tiers": ([&[ram("64MiB"), disk("a")], extra].concat())});
    let (rig, is_done) = (Rig::with(tiers(&[])), Arc::new(AtomicBool::new(false)));
    let mut server = rig.serve();
    let work = async |name: usize, client: Manager, is_done: Arc<AtomicBool>| {
        let chain = |number: usize| prompt(&format!("{name} {}", number % 250), 8);
        let mut number = 0;
        while !is_done.load(Relaxed) {
            assert_eq!(put(&client, &chain(number), LEN).await, 8);
            assert_eq!(get(&client, &chain(number / 2)).await, 8);
            if number % 20 == name {
                client.flush().await.unwrap();
            }
            number += 1;
        }
        client.flush().await.unwrap();
        8 * number.min(250) as u64
    };
    let mut workers = Vec::new();
    for name in 0..3 {
        workers.push(tokio::spawn(work(name, rig.connect().await, is_done.clone())));
    }
    for way in Way::BOTH.repeat(2) {
        way.apply(&rig, &mut server, tiers(&[disk("b")]));
        way.apply(&rig, &mut server, tiers(&[]));
    }
    is_done.store(true, Relaxed);
    let mut stored = 0;
    for worker in workers {
        stored += worker.await.unwrap();
    }
    assert!(stored > 0);
    assert_eq!(chunks(&rig).await, [stored; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clear_holds_for_a_store_in_flight_and_for_a_tier_that_is_removed_and_comes_back() {
    for way in Way::BOTH {
        let [with, without] = [json!([ram("8MiB"), disk("a")]), json!([ram("8MiB")])];
        let rig = Rig::with(json!({"tiers": with}));
        let (mut server, client) = (rig.serve(), rig.connect().await);
        let [late, removed, kept] = ["late", "removed", "kept"].map(|model| prompt(model, 1));
        put(&client, &removed, CHUNK).await;
        let mut store = client.store(&late, 0..1, CHUNK, Wait::ForRoom).unwrap();
        let slot = store.next().await.unwrap();
        client.clear(Scope::Model("late".into())).await.unwrap();

        way.apply(&rig, &mut server, json!({"tiers": without}));
        store.commit(slot);
        assert_eq!(store.finish().await.unwrap(), 0, "{way:?}");
        client.clear(Scope::Model("removed".into())).await.unwrap();
        client.clear(Scope::Model("kept".into())).await.unwrap();
        put(&client, &kept, CHUNK).await;
        way.apply(&rig, &mut server, json!({"tiers": with}));
        assert_eq!(chunks(&rig).await, [1, 0], "{way:?}");
        assert_eq!([get(&client, &removed).await, get(&client, &kept).await], [0, 1]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_clear_that_races_with_a_change_holds() {
    let tiers = json!({"tiers": [ram("8MiB"), disk("a")]});
    let (rig, is_done) = (Rig::with(tiers.clone()), Arc::new(AtomicBool::new(false)));
    let (mut server, client, is_over) = (rig.serve(), rig.connect().await, is_done.clone());
    let clears = tokio::spawn(async move {
        let chain = prompt("m", 4);
        while !is_over.load(Relaxed) {
            assert_eq!((put(&client, &chain, CHUNK).await, get(&client, &chain).await), (4, 4));
            client.clear(Scope::Model("m".into())).await.unwrap();
            assert_eq!(get(&client, &chain).await, 0);
        }
    });
    Way::BOTH.repeat(3).into_iter().for_each(|way| way.apply(&rig, &mut server, tiers.clone()));
    is_done.store(true, Relaxed);
    clears.await.unwrap();
    assert_eq!(chunks(&rig).await, [0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_tier_gets_what_is_hit_but_no_transient_chunk_and_a_follower_is_told_to_start_again()
{
    for way in Way::BOTH {
        let rig = Rig::new();
        let (mut server, client) = (rig.serve(), rig.connect().await);
        let namespace = Namespace::builder("m").chunk_tokens(1).build().unwrap();
        let (transient, plain) =
            (namespace.transient(b"1").chain(&[1; 3]).unwrap(), prompt("m", 2));
        assert_eq!(put(&client, &transient, CHUNK).await + put(&client, &plain, CHUNK).await, 5);
        let mut follower = Follower::connect(&rig.socket(), true).await.unwrap();
        follower.next().await.unwrap();
        let follow = tokio::spawn(async move {
            loop {
                if let Err(error) = follower.next().await {
                    return error.to_string();
                }
            }
        });

        way.apply(&rig, &mut server, json!({"tiers": [ram("8MiB"), disk("a")]}));
        assert_eq!([get(&client, &transient).await, get(&client, &plain).await], [3, 2]);
        client.flush().await.unwrap();
        assert_eq!(chunks(&rig).await, [5, 2], "{way:?}");
        assert!(follow.await.unwrap().contains("follow its events again"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ram_shrinks_to_the_latest_prompts_and_grows_again() {
    for way in Way::BOTH {
        let tiers = |capacity| json!({"tiers": [{"type": "cpu", "capacity": capacity, "eviction": "lru"}, disk("a")]});
        let rig = Rig::with(tiers("16MiB"));
        let (mut server, client) = (rig.serve(), rig.connect().await);
        let prompts: Vec<_> = (0..8).map(|number| prompt(&number.to_string(), 32)).collect();
        for chain in &prompts {
            put(&client, chain, CHUNK).await;
        }
        for (capacity, held, pool) in [("2MiB", 32, 10 << 20), ("32MiB", 32, 40 << 20)] {
            way.apply(&rig, &mut server, tiers(capacity));
            let is_resized = |it: &kvrack_server::Report| {
                let (usage, ram) = (&it.status.pool, &it.status.tiers[0]);
                (ram.chunks, usage.capacity_bytes) == (held, pool) && usage.mapped_bytes <= pool
            };
            let hits = rig.until(is_resized).await.status.tiers[0].hit_chunks;
            assert_eq!(get(&client, &prompts[7]).await, 32);
            assert_eq!(client.status().await.unwrap().tiers[0].hit_chunks, hits + 32, "{way:?}");
        }
        flood(&client).await;
        assert_eq!(chunks(&rig).await[0], 512);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_config_changes_nothing_and_says_why_and_keys_can_be_rotated() {
    let keys = |files: &[&str]| json!({"tiers": [ram("1MiB"), disk("a")], "encryption": {"key_files": files}});
    let rig = Rig::with(keys(&["key"]));
    fs::write(rig.path("key"), "1".repeat(64)).unwrap();
    let (_server, client, chain) = (rig.serve(), rig.connect().await, prompt("m", 64));
    put(&client, &chain, CHUNK).await;
    client.flush().await.unwrap();
    let with = |key: &str, value: Value| {
        let mut config = keys(&["key"]);
        config[key] = value;
        config
    };
    let mistakes = [
        (with("tires", json!([])), "tires"),
        (with("tiers", json!([ram("1MiB"), disk("a"), disk("key/b")])), "cannot use"),
        (with("state_dir", json!("elsewhere")), "state_dir: it differs"),
        (with("server", json!({"socket": "run/kv.sock", "record": "key/trace"})), "server.record"),
        // These two show only once the running server has closed its disk.
        (json!({"tiers": [ram("1MiB"), disk("a")]}), "encrypted with a key"),
        (keys(&["key"]), "encrypted with a key"),
    ];
    // The server must not need the old key's file to go on.
    fs::rename(rig.path("key"), rig.path("old")).unwrap();
    fs::write(rig.path("key"), "2".repeat(64)).unwrap();
    for (config, why) in mistakes {
        rig.write_config("kv.yaml", config);
        for command in [RELOAD, TAKE_OVER] {
            let said = rig.run(&format!("timeout 30 {command}"), 2);
            assert!(said.contains(why), "{said}");
            assert_eq!(chunks(&rig).await, [16, 64], "{why}");
        }
    }
    assert_eq!(get(&client, &chain).await, 64);
    rig.write_config("kv.yaml", keys(&["key", "old"]));
    assert!(rig.run(RELOAD, 0).contains("Chunks kept in RAM: 16."));
    assert_eq!((chunks(&rig).await[1], get(&client, &chain).await), (64, 64));
}

#[tokio::test(flavor = "multi_thread")]
async fn sighup_reloads_and_the_command_names_what_has_changed() {
    let rig = Rig::new();
    let server = rig.serve();
    rig.write_config("kv.yaml", json!({"tiers": [ram("8MiB"), disk("a")]}));
    server.signal(Signal::HUP);
    rig.until(|it| it.status.tiers.len() == 2).await;
    rig.write_config("kv.yaml", json!({"tiers": [ram("4MiB"), disk("b")]}));
    let said: Value = serde_json::from_str(&rig.run("kvrack reload -c kv.yaml --json", 0)).unwrap();
    assert_eq!(
        json!([said["added"], said["removed"], said["changed"]]),
        json!([["b"], ["a"], ["cpu"]])
    );
    let changed = || {
        let said = rig.run("kvrack reload -c kv.yaml --json", 0);
        serde_json::from_str::<Value>(&said).unwrap()["changed"].clone()
    };
    assert_eq!(changed(), json!([]));
    rig.run("kvrack resize cpu 2MiB -c kv.yaml", 0);
    assert_eq!(changed(), json!(["cpu"]));
    assert!(server.terminate().success());
    assert!(rig.run(RELOAD, 1).contains("no server is running"));
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_finds_damage_in_the_tiers_of_a_running_server() {
    let rig = Rig::with(json!({"tiers": [disk("a")]}));
    let (_server, client, chain) = (rig.serve(), rig.connect().await, prompt("m", 3));
    put(&client, &chain, CHUNK).await;
    let verify = |place: &str, status| {
        let said = rig.command(&format!("kvrack verify --json {place}")).output().unwrap();
        assert_eq!(said.status.code(), Some(status));
        let report: Value = serde_json::from_slice(&said.stdout).unwrap();
        json!([report["chunks"], report["bad_chunks"]])
    };
    assert_eq!(verify("--config kv.yaml", 0), json!([3, 0]));
    let mut files = fs::read_dir(rig.path("a")).unwrap().map(|file| file.unwrap().path());
    let data = files.find(|file| file.extension().is_some_and(|it| it == "data")).unwrap();
    let data = fs::OpenOptions::new().write(true).open(data).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&data, b"damage", 2 * CHUNK as u64 + 9).unwrap();
    assert_eq!(verify("--socket run/kv.sock", 1), json!([3, 1]));
    eventually(async || (client.status().await.unwrap().tiers[0].chunks == 2).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_fails_while_a_tier_cannot_be_opened_again() {
    let rig = Rig::with(json!({"tiers": [ram("8MiB"), disk("a")]}));
    let _server = rig.serve();
    chunks(&rig).await;
    // A folder takes the place of each of the store's files.
    for file in fs::read_dir(rig.path("a")).unwrap().collect::<Vec<_>>() {
        let path = file.unwrap().path();
        fs::remove_file(&path).unwrap();
        fs::create_dir_all(path.join("in the way")).unwrap();
    }
    assert!(!rig.command(RELOAD).output().unwrap().status.success());
    let said = rig.run("kvrack verify --socket run/kv.sock", 1);
    assert!(said.contains("closed after a failed reload"), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_without_a_config_means_the_server_at_the_default_socket() {
    let rig = Rig::with(json!({"tiers": [disk("a")], "server": {}}));
    let _server = rig.serve();
    let status: Value = serde_json::from_str(&rig.run("kvrack status --json", 0)).unwrap();
    let client = kvrack::connect(status["server"]["socket"].as_str().unwrap()).await.unwrap();
    put(&client, &prompt("m", 3), CHUNK).await;
    let said = rig.command("kvrack verify --json").output().unwrap();
    let report: Value = serde_json::from_slice(&said.stdout).unwrap();
    assert_eq!(json!([report["chunks"], report["tiers"][0]["name"]]), json!([3, "a"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn pins_names_counters_and_the_causes_of_misses_are_kept() {
    for way in Way::BOTH {
        let tiers = |limit| json!({"tiers": [{"type": "cpu", "capacity": "8MiB", "eviction": "lru", "pin_limit": limit}]});
        let rig = Rig::with(tiers("50%"));
        let (mut server, client) = (rig.serve(), rig.connect().await);
        let [pinned, named, cleared] = ["pinned", "named", "cleared"].map(|it| prompt(it, 32));
        for chain in [&pinned, &named, &cleared] {
            assert_eq!((put(&client, chain, CHUNK).await, get(&client, chain).await), (32, 32));
        }
        client.pin(&pinned, None).await.unwrap();
        client.clear(Scope::Model("cleared".into())).await.unwrap();
        let before = client.status().await.unwrap();
        client.close().await.unwrap();

        way.apply(&rig, &mut server, tiers("50%"));
        let client = rig.connect().await;
        let after = client.status().await.unwrap();
        assert_eq!((after.by_model.len(), &after.by_model), (3, &before.by_model), "{way:?}");
        assert_eq!((&after.by_tenant, &after.pins), (&before.by_tenant, &before.pins));
        assert!(after.uptime_seconds > before.uptime_seconds);
        let miss = client.explain(&cleared).await.unwrap().miss.unwrap();
        assert_eq!((miss.cause, miss.tier.as_deref()), (MissCause::Cleared, Some("cpu")));
        flood(&client).await;
        assert_eq!(get(&client, &pinned).await, 32, "{way:?}");

        // A lower limit keeps the head of the prompt.
        way.apply(&rig, &mut server, tiers("12.5%"));
        flood(&client).await;
        assert_eq!(get(&client, &pinned).await, 16, "{way:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_tier_gets_the_pinned_chunks_from_ram_and_from_disk_whatever_its_write_mode() {
    let on_reuse = |name| {
        let mut tier = disk(name);
        tier["write"] = json!("on_reuse");
        tier
    };
    for (way, first) in Way::BOTH.into_iter().flat_map(|it| [(it, ram("8MiB")), (it, disk("a"))]) {
        let rig = Rig::with(json!({"tiers": [first]}));
        let (mut server, client) = (rig.serve(), rig.connect().await);
        let [pinned, other] = ["pinned", "other"].map(|model| prompt(model, 8));
        assert_eq!(put(&client, &pinned, CHUNK).await + put(&client, &other, CHUNK).await, 16);
        client.pin(&pinned, None).await.unwrap();

        way.apply(&rig, &mut server, json!({"tiers": [first, on_reuse("b")]}));
        rig.until(|it| it.status.tiers[1].chunks == 8).await;
        assert!(server.terminate().success());
        rig.write_config("kv.yaml", json!({"tiers": [disk("b"), on_reuse("c")]}));
        let _server = rig.serve();
        rig.until(|it| it.status.tiers[1].chunks == 8).await;
        assert_eq!(get(&rig.connect().await, &pinned).await, 8, "{way:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_that_are_cut_off_behind_with_their_reading_or_in_mid_message_are_carried_too() {
    const REPORTS: u64 = 400;
    for way in Way::BOTH {
        let rig = Rig::new();
        let (mut server, (lifeline, alive)) = (rig.serve(), io::pipe().unwrap());
        let cut_off = Raw::greet(&rig.socket(), Some(lifeline.as_fd())).hold();
        cut_off.0.shutdown(Shutdown::Both).unwrap();
        let (mut behind, mut greeting) =
            (Raw::greet(&rig.socket(), None), Raw::connect(&rig.socket()));
        let (hello, ping) =
            (frame(0, &hello(1, 1), &[]), frame(REPORTS, &json!({"ping": {}}), &[]));
        // Their answers are more than the socket holds.
        let requests = (0..REPORTS).flat_map(|id| frame(id, &json!({"status": {}}), &[]));
        behind.0.write_all(&[&requests.collect::<Vec<_>>(), &ping[..11]].concat()).unwrap();
        greeting.0.write_all(&hello[..11]).unwrap();
        rig.until(|it| it.clients.iter().any(|client| !client.connected)).await;

        way.apply(&rig, &mut server, json!({}));
        greeting.0.write_all(&hello[11..]).unwrap();
        assert!(greeting.receive().unwrap()["welcome"].is_object(), "{way:?}");
        behind.0.write_all(&ping[11..]).unwrap();
        let mut ids: Vec<_> =
            (0..=REPORTS).map(|_| behind.envelope().unwrap()["id"].as_u64().unwrap()).collect();
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..=REPORTS), "{way:?}");
        drop((behind, greeting));
        let report = rig.until(|it| it.clients.len() == 1).await;
        assert_eq!((report.clients[0].grants, report.status.pool.used_bytes), (1, CHUNK as u64));
        drop(alive);
        rig.until(|it| it.clients.is_empty() && it.status.pool.used_bytes == 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lease_on_chunks_that_only_the_disk_has_still_loads_while_a_reload_waits_for_it() {
    let rig = Rig::with(json!({"tiers": [disk("a")]}));
    let (server, client, chain) = (rig.serve(), rig.connect().await, prompt("m", 4));
    put(&client, &chain, CHUNK).await;
    client.flush().await.unwrap();
    let lease = client.lookup(&chain).await;
    server.signal(Signal::HUP);
    eventually(async || (client.lookup(&chain).await.chunks() == 0).then_some(())).await;
    assert_eq!(lease.read_into(&mut vec![vec![0; CHUNK]; 4]).await.unwrap(), 4);
    drop(lease);
    eventually(async || (get(&client, &chain).await == 4).then_some(())).await;
}
