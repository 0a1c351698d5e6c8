//! `kvrack replay`.

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use kvrack::{Config, Namespace};
use kvrack_connector::{
    Connector, Layout,
    engine::{BlockingWorker, Geometry, Group, Kind, Prompt, Ranks, Scheduler},
};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::runtime::Handle;

use crate::sandbox::{Run, Sandbox, request};

#[test]
fn only_a_shared_prefix_hits_and_the_next_process_hits_everything() {
    let sandbox = Sandbox::new();
    let trace = [request([1, 2, 3]), request([1, 2, 4]), request([9, 2, 3]), request([])].concat();
    let first = sandbox.replay(&trace).ok();
    assert_eq!(first.counts(), [4, 9, 2, 0]);
    assert_eq!(first.json()["tiers"][0]["hit_chunks"], 2);

    let second = sandbox.replay(&trace).ok();
    assert_eq!(second.counts(), [4, 9, 9, 0]);
    assert_eq!(second.json()["tiers"][1]["name"], "disk");
    assert_eq!(second.json()["tiers"][1]["hit_chunks"], 7);
}

#[test]
fn a_prompt_larger_than_the_engines_memory_and_the_cpu_tier_streams_through() {
    let trace = request(0..2500).repeat(2);
    assert_eq!(Sandbox::new().replay(trace).ok().counts(), [2, 5000, 2500, 0]);
}

#[test]
fn ranks_and_steps_change_no_hit_and_the_engines_own_hits_are_counted_apart() {
    let trace = [request([1, 2, 3]), request([1, 2, 3, 4]), request([9]), request([1, 2, 3, 4])];
    for (options, hits, engine_hits) in [
        ("--ranks 4", 7, 0),
        ("--step-tokens 700", 7, 0),
        ("--engine-cache 2", 4, 3),
        ("--engine-cache 5 --ranks 2 --step-tokens 1", 0, 7),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("trace", trace.concat());
        let run = sandbox.run(&format!("replay trace -c kv.yaml --json {options}")).ok();
        assert_eq!(run.counts(), [4, 12, hits, 0], "{options}");
        assert_eq!(run.json()["engine_hit_chunks"], engine_hits, "{options}");
    }
}

#[test]
fn the_next_turn_hits_the_chunks_of_a_reply_that_were_generated_by_then() {
    // The reply's chunks are full after 12 and 524 tokens, so at 360 and 15,720 ms.
    for (at, hits) in [(359, 1), (360, 2), (15_719, 2), (15_720, 3)] {
        let first = json!({
            "timestamp": 0, "input_length": 1012, "output_length": 600, "hash_ids": [1, 2]
        });
        let next = json!({"timestamp": at, "input_length": 2048, "hash_ids": [1, 5, 6, 7]});
        let sandbox = Sandbox::new();
        sandbox.write("trace", format!("{first}\n{next}"));
        let run = sandbox.run("replay trace -c kv.yaml --json --generate --ranks 2").ok();
        assert_eq!(run.counts(), [2, 5, hits, 0], "{at}");
        assert_eq!(run.json()["generated_chunks"], 2);
    }
}

#[test]
fn a_replay_behind_an_engine_has_the_same_hits_every_time() {
    let sandbox = Sandbox::new();
    sandbox.write("kv.yaml", "tiers: [{type: cpu, capacity: 8MiB}]");
    let args = "replay -c kv.yaml --json --requests 300 --ranks 4 --engine-cache 40 --generate";
    let [first, second] = [(); 2].map(|()| sandbox.run(args).ok().counts());
    assert!(first == second && first[2] > 0, "{first:?} {second:?}");
}

#[test]
fn ranks_that_cannot_share_a_chunk_are_status_2() {
    for ranks in [0, 3, 2048] {
        Sandbox::new().run(&format!("replay -c kv.yaml --ranks {ranks}")).ends(2, &["ranks"]);
    }
}

#[test]
fn chunks_of_any_size_round_trip_and_share_no_key_with_another_size() {
    let sandbox = Sandbox::new();
    sandbox.write("trace", request([1, 2]).repeat(2));
    for size in ["1", "4097", "6KiB", "1MB", "2MiB"] {
        let run = sandbox.run(&format!("replay trace -c kv.yaml --chunk-bytes {size} --json"));
        assert_eq!(run.ok().counts(), [2, 4, 2, 0], "{size}");
    }
}

#[test]
fn with_no_trace_and_no_config_it_replays_chats_into_the_users_cache_folder() {
    let sandbox = Sandbox::new();
    let args = "replay --requests 60 --chunk-bytes 4KiB";
    let table = sandbox.run(args).ok().stdout;
    assert!(table.contains("\ncpu ") && table.contains("\ndisk "), "{table}");
    assert!(!sandbox.list(".cache/kvrack").is_empty());

    let [requests, chunks, hits, _] = sandbox.run(&format!("{args} --json")).ok().counts();
    assert_eq!((requests, hits), (60, chunks));
    let [_, chunks, hits, _] = sandbox.run(&format!("{args} --json --seed 1")).ok().counts();
    assert!(0 < hits && hits < chunks);
}

#[test]
fn small_tiers_evict_and_a_faulty_one_only_costs_hits() {
    let sandbox = Sandbox::new();
    let tiers = "[{type: cpu, capacity: 256KiB}, \
                 {type: mock, capacity: 1MiB, options: {faults: {damage: 0.05}}}]";
    sandbox.write("kv.yaml", format!("tiers: {tiers}"));
    let report =
        sandbox.run("replay -c kv.yaml --requests 200 --chunk-bytes 4KiB --json").ok().json();
    assert_eq!(report["wrong_chunks"], 0);
    let mock = &report["tiers"][1];
    assert!(mock["evicted_chunks"] != 0 && mock["damaged_chunks"] != 0, "{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn wrong_bytes_under_a_right_key_fail_the_run() {
    let sandbox = Sandbox::new();
    let state = [("KVRACK_STATE_DIR", sandbox.path(".local/state/kvrack"))];
    let config = Config::load_with(Some(&sandbox.path("kv.yaml")), state).unwrap();
    let manager = kvrack::builder(config).open().await.unwrap();
    let layout = Layout::packed("LBC", &[2, 2, 2048], 1).unwrap();
    let namespace = Namespace::builder("kvrack-replay").revision("2").layout(layout.name());
    let geometry = Geometry::new(&[Group::new(Kind::Full, 512)], Ranks::new(1, 1), Some(512));
    let mut scheduler =
        Scheduler::new(manager.clone(), Handle::current(), namespace, geometry.unwrap()).unwrap();
    let tokens = (0..512).map(|at| if at == 1 { 7 } else { 0 }).collect();
    scheduler.arrive("r", Some(Prompt::new(tokens))).unwrap();
    scheduler.save("r", 512, &[vec![1]]).unwrap();
    let connector = Connector::new(manager.clone(), 1).unwrap();
    let mut zeroed = BlockingWorker::new(connector, Handle::current(), 0, layout).unwrap();
    assert!(zeroed.run(scheduler.take_plan())[0].report.complete);
    manager.close().await.unwrap();

    let run = sandbox.replay(request([7, 8])).ends(1, &["wrong bytes: 1"]);
    assert_eq!(run.counts(), [1, 2, 1, 1]);
}

#[test]
fn a_dash_reads_standard_input_and_no_further_than_asked() {
    let sandbox = Sandbox::new();
    sandbox.write("trace", request([1]).repeat(2) + "broken");
    let mut command = sandbox.command("replay - -c kv.yaml --requests 2 --json");
    let run = Run::of(command.stdin(File::open(sandbox.path("trace")).unwrap()));
    assert_eq!(run.ok().counts(), [2, 2, 1, 0]);
}

#[test]
fn a_signal_flushes_and_reports_even_while_the_input_is_silent() {
    for signal in [Signal::INT, Signal::TERM] {
        let sandbox = Sandbox::new();
        let mut command = sandbox.command("replay - -c kv.yaml --chunk-bytes 4096 --json");
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        // This is more than all buffers hold, so the write returns only once the replay has begun.
        let trace = (request([1, 2]) + &" ".repeat(4096)).repeat(1000);
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(trace.as_bytes()).unwrap();
        kill_process(Pid::from_child(&child), signal).unwrap();

        let run = Run::from(child.wait_with_output().unwrap()).ends(1, &["interrupted"]);
        assert_eq!(run.json()["complete"], false);
        assert_eq!(sandbox.replay(request([1, 2])).ok().counts(), [1, 2, 2, 0]);
    }
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let sandbox = Sandbox::new();
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    for args in ["replay -c kv.yaml --requests 1", "check kv.yaml", "--help"] {
        Run::of(sandbox.command(args).stdout(closed()).stderr(closed())).ok();
    }
    Run::of(sandbox.command("check none.yaml").stderr(closed())).ends(2, &[]);
    let full = File::create("/dev/full").unwrap();
    Run::of(sandbox.command("check kv.yaml").stdout(full)).ends(1, &["standard output"]);
}

#[test]
fn a_mistake_in_the_arguments_is_status_2_and_creates_nothing() {
    let sandbox = Sandbox::new();
    for (args, message) in [
        ("", "Usage"),
        ("repaly", "replay"),
        ("replay --chunk-bytes 0", "from 1 byte"),
        ("replay --chunk-bytes 2GiB", "limit of 1 GiB"),
        ("replay --chunk-bytes big", "not a size"),
        ("replay --requests many", "--requests"),
        ("replay none.jsonl", "none.jsonl: cannot be read"),
        ("replay .", "is a directory"),
        ("replay -c none.yaml", "none.yaml: cannot be read"),
    ] {
        assert_eq!(sandbox.run(args).ends(2, &[message]).stdout, "");
    }
    assert_eq!(sandbox.list("."), [sandbox.path("./kv.yaml")]);
}

#[test]
fn a_chunk_that_cannot_fit_the_pool_is_status_2() {
    let run = Sandbox::new().run_capped("replay -c kv.yaml --chunk-bytes 1GiB --requests 1");
    assert_eq!(run.ends(2, &["pool"]).stdout, "");
}

#[test]
fn a_chunk_that_cannot_fit_the_server_is_refused_before_the_first_request() {
    let sandbox = Sandbox::new();
    sandbox.write("kv.yaml", "{pool: {staging: 16MiB}, tiers: [{type: cpu, capacity: 1MiB}]}");
    let mut server = sandbox.command("serve -c kv.yaml --socket kv.sock").spawn().unwrap();
    BufReader::new(server.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let runs =
        [("1GiB", "does not fit the pool"), ("8MiB", "fits no tier")].map(|(size, cause)| {
            (sandbox.run_capped(&format!("replay - --socket kv.sock --chunk-bytes {size}")), cause)
        });
    server.kill().and(server.wait()).unwrap();
    for (run, cause) in runs {
        assert_eq!(run.ends(2, &[cause]).stdout, "");
    }
}
