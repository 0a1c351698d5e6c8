//! `kvrack resize` gives memory and disk back, as the system measures them.

use std::{cell::Cell, fs, os::unix::fs::MetadataExt, time::Duration};

use kvrack_manager::config::memory_limit;
use serde_json::{Value, json};

use crate::{puppet, rig::*};

const MIB: u64 = 1 << 20;

fn rig(capacity: &str, preallocate: bool) -> Rig {
    Rig::with(json!({
        "pool": {"staging": "8MiB", "hugepages": false, "preallocate": preallocate},
        "tiers": [{"type": "cpu", "capacity": capacity, "eviction": "lru"}],
    }))
}

/// It leaves this thread free, since a shrink waits for its clients.
async fn resize(rig: &Rig, arguments: &str, status: i32) -> (Value, String) {
    let mut command = rig.command(&format!("kvrack resize {arguments} -c kv.yaml --json"));
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{said}");
    (serde_json::from_slice(&output.stdout).unwrap_or_default(), said)
}

/// A size in the process's status file.
fn resident(process: &Process, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// The pool's files. While they are open here, only the server can free their pages.
fn segments(server: &Process) -> Vec<fs::File> {
    let files = fs::read_dir(format!("/proc/{}/fd", server.0.id())).unwrap().flatten();
    let is_pool = |file: &fs::DirEntry| {
        fs::read_link(file.path()).is_ok_and(|to| to.to_string_lossy().contains("kvrack-pool"))
    };
    files.filter(is_pool).filter_map(|file| fs::File::open(file.path()).ok()).collect()
}

fn allocated(files: &[fs::File]) -> u64 {
    files.iter().map(|file| file.metadata().unwrap().blocks() * 512).sum()
}

#[tokio::test]
async fn a_shrink_frees_memory_in_every_process_while_a_client_reads() {
    let (cold, hot) = (prompt("cold", 112), prompt("hot", 8));
    if let Some(socket) = puppet::socket() {
        let idle = kvrack::connect(socket).await.unwrap();
        assert_eq!(get(&idle, &cold).await, 112);
        return tokio::task::spawn_blocking(puppet::stay).await.unwrap();
    }
    let rig = rig("128MiB", false);
    let (server, client) = (rig.serve(), rig.connect().await);
    assert_eq!(put(&client, &cold, MIB as usize).await, 112);
    let idle = puppet::start(&rig);
    assert_eq!(put(&client, &hot, MIB as usize).await, 8);
    let (files, before) = (segments(&server), resident(&server, "VmRSS"));
    assert!(allocated(&files) >= 120 * MIB && resident(&idle, "RssShmem") >= 112 * MIB);

    let is_over = Cell::new(false);
    let reading = async {
        while !is_over.get() {
            assert_eq!(get(&client, &hot).await, 8);
        }
    };
    let shrinking = async {
        let said = resize(&rig, "cpu 16MiB", 0).await;
        is_over.set(true);
        said
    };
    let ((), (report, said)) = tokio::join!(reading, shrinking);
    assert!(said.contains("the config still decides"), "{said}");
    assert_eq!((&report["evicted_chunks"], &report["complete"]), (&json!(104), &json!(true)));
    assert!(allocated(&files) <= 24 * MIB && allocated(&segments(&server)) <= 24 * MIB);
    assert!(resident(&server, "VmRSS") <= before - 90 * MIB);
    let maps = fs::read_to_string(format!("/proc/{}/maps", idle.0.id())).unwrap();
    assert!(maps.matches("kvrack-pool").count() <= segments(&server).len());
    assert_eq!(get(&client, &cold).await, 8);
    rig.until(|report| report.server.grant_cap_bytes == 6 * MIB).await;

    resize(&rig, "cpu 128MiB", 0).await;
    put(&client, &cold, MIB as usize).await;
    assert_eq!((get(&client, &cold).await, get(&client, &hot).await), (112, 8));
}

#[tokio::test]
async fn a_granted_chunk_stays_where_it_is_and_its_segment_goes_after_it() {
    let (rig, chain) = (rig("64MiB", true), prompt("m", 1));
    let (server, client) = (rig.serve(), rig.connect().await);
    put(&client, &chain, CHUNK).await;
    let chunk = client.lookup(&chain).await.load(0..1).next().await.unwrap();
    let (files, bytes) = (segments(&server), chunk.bytes().unwrap());

    resize(&rig, "cpu 8MiB --timeout 0s", 1).await;
    rig.until(|report| report.status.pool.retiring_bytes > 0).await;
    // It is refused, with no report, if the first is in the middle of a slow round.
    let (report, said) = eventually(async || {
        let (report, said) = resize(&rig, "cpu 8MiB --timeout 0s", 1).await;
        (!report.is_null()).then_some((report, said))
    })
    .await;
    assert_eq!(report["retiring_bytes"], 72 * MIB);
    assert!(said.contains("72 MiB of the pool is in segments that a client"), "{said}");
    assert!(rig.run("kvrack status -c kv.yaml", 0).contains("retiring"));
    let has_moved = async || {
        let now = client.lookup(&chain).await.load(0..1).next().await.unwrap();
        (now.placement() != chunk.placement()).then_some(())
    };
    eventually(has_moved).await;
    assert!(bytes == payload(&chain, 0, CHUNK) && get(&client, &chain).await == 1);

    drop(chunk);
    let pool = |report: &kvrack_server::Report| {
        (report.status.pool.retiring_bytes, report.status.pool.mapped_bytes)
    };
    rig.until(|report| pool(report) == (0, 16 * MIB)).await;
    assert_eq!((allocated(&files), get(&client, &chain).await), (0, 1));
}

#[tokio::test]
async fn a_client_can_store_a_chunk_that_only_the_grown_pool_fits() {
    let (rig, chain) = (Rig::new(), prompt("m", 1));
    let (_server, client) = (rig.serve(), rig.connect().await);
    assert!(client.resize("cpu", 32 * MIB, Duration::MAX).await.unwrap().complete);
    assert_eq!((put(&client, &chain, 20 << 20).await, get(&client, &chain).await), (1, 1));
}

#[tokio::test]
async fn a_disk_tier_gives_its_space_back_and_takes_it_again() {
    let disk = json!({
        "type": "disk", "capacity": "64MiB", "eviction": "lru", "options": {"path": "chunks"},
    });
    let (rig, cold, hot) = (Rig::with(json!({"tiers": [disk]})), prompt("a", 40), prompt("b", 8));
    let (_server, client) = (rig.serve(), rig.connect().await);
    let fill = async || {
        for chain in [&cold, &hot] {
            put(&client, chain, MIB as usize).await;
        }
        client.flush().await.unwrap();
    };
    let du = || -> u64 {
        rig.run("du -sB1 chunks", 0).split_whitespace().next().unwrap().parse().unwrap()
    };
    fill().await;
    assert!(du() >= 48 * MIB);
    resize(&rig, "disk 16MiB", 0).await;
    assert!(du() <= 16 * MIB);
    assert_eq!(get(&client, &hot).await, 8);

    let said = rig.run("kvrack resize disk 64MiB -c kv.yaml", 0);
    assert!(said.starts_with("Resized tier \"disk\" from 16 MiB to 64 MiB.\n"), "{said}");
    fill().await;
    assert_eq!((get(&client, &cold).await, get(&client, &hot).await), (40, 8));
}

#[tokio::test]
async fn an_idle_server_with_a_large_tier_holds_one_segment_and_64_mib_at_most() {
    let capacity = (memory_limit().unwrap() - 8 * MIB).min(16 << 30);
    let rig = rig(&format!("{capacity}B"), false);
    let (server, client) = (rig.serve(), rig.connect().await);
    assert!(segments(&server).is_empty() && resident(&server, "VmRSS") <= 64 * MIB);
    assert_eq!(put(&client, &prompt("m", 4), CHUNK).await, 4);
    let files = segments(&server);
    assert!(files.len() == 1 && allocated(&files) <= (capacity + 8 * MIB) / 64);
    assert!(resident(&server, "VmRSS") <= allocated(&files) + 64 * MIB);
}

#[test]
fn a_mistake_is_named_and_no_server_is_a_failure() {
    let rig = Rig::new();
    let run = |words: &str, status| rig.run(&format!("kvrack resize {words} -c kv.yaml"), status);
    run("cpu 4MiB", 1);
    let _server = rig.serve();
    for (words, why) in [
        ("cpu 4", "4 has no unit"),
        ("cpu lots", "is not a size"),
        ("cpu 0B", "give at least 4 KiB"),
        ("cpu 1PiB", "the host or its cgroup allows"),
        ("ram 4MiB", "there is no tier \"ram\""),
    ] {
        let said = run(words, 2);
        assert!(said.contains(why), "{said}");
    }
    assert!(run("cpu 4MiB", 0).contains("from 8 MiB to 4 MiB"));
}
