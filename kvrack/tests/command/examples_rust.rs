//! The example plugins in Rust, built outside the workspace and run with their own configs.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox, request};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");
const FILES: &str = "target/debug/libkvrack_files.so";
const EVENTS: &str = "target/debug/libkvrack_events.so";

/// The target folder, which `scripts/test` uses too.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("examples");
    // Fewer packages have other features, and would build again what that script has built.
    let selection: &[_] = match env::var_os("KVRACK_TEST_WORKSPACE") {
        Some(_) => &["--workspace", "--all-targets"],
        None => &["--package", "kvrack-files", "--package", "kvrack-events"],
    };
    let mut cargo = kvrack_tests::cargo();
    cargo.current_dir(EXAMPLES).arg("build").args(selection).arg("--target-dir").arg(&target);
    Run::of(&mut cargo).ok();
    target
});

/// A copy of `examples` as it is after `cargo build`, with a trace of 7 chunks, 5 of them distinct.
fn examples() -> Sandbox {
    let sandbox = Sandbox::new();
    for config in ["plugin-rust/kvrack.yaml", "plugin-listener/kvrack.yaml"] {
        sandbox.write(config, fs::read(Path::new(EXAMPLES).join(config)).unwrap());
    }
    fs::create_dir(sandbox.path("target")).unwrap();
    symlink(BUILT.join("debug"), sandbox.path("target/debug")).unwrap();
    sandbox.write("trace.jsonl", request([1, 2, 3]) + &request([1, 2, 4, 5]));
    sandbox
}

fn replay(sandbox: &Sandbox, example: &str) -> [u64; 4] {
    sandbox.run(&format!("replay trace.jsonl -c {example}/kvrack.yaml --json")).ok().counts()
}

fn chunk_files(sandbox: &Sandbox) -> usize {
    let folders = sandbox.list("target/shared-chunks");
    folders.iter().map(|folder| folder.read_dir().unwrap().count()).sum()
}

#[test]
fn the_backend_conforms_and_leaves_no_file() {
    let sandbox = examples();
    sandbox.run("plugin test --config plugin-rust/kvrack.yaml --json").ok().json();
    assert!(!sandbox.list("target/shared-chunks").is_empty());
    assert_eq!(chunk_files(&sandbox), 0);
}

#[test]
fn the_backend_shares_chunks_between_processes_until_they_are_cleared() {
    let sandbox = examples();
    // A busy machine must not turn hits into misses.
    let config = fs::read_to_string(sandbox.path("plugin-rust/kvrack.yaml")).unwrap();
    sandbox
        .write("plugin-rust/kvrack.yaml", config + "    timeout: 1m\n    lookup_timeout: 1500ms\n");
    assert_eq!(replay(&sandbox, "plugin-rust"), [2, 7, 2, 0]);
    assert_eq!(replay(&sandbox, "plugin-rust"), [2, 7, 7, 0]);
    assert_eq!(chunk_files(&sandbox), 5);

    let place = "--config plugin-rust/kvrack.yaml --socket run/kv.sock";
    let mut server = sandbox.command(&format!("serve {place}")).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.as_mut().unwrap()).lines();
    lines.any(|line| line.is_ok_and(|line| line.contains("ready")));
    let cleared = sandbox.run(&format!("clear --all --shared {place}"));
    server.kill().unwrap();
    server.wait().unwrap();
    cleared.ok();
    assert_eq!(chunk_files(&sandbox), 1, "only the list of clears is left");
    assert_eq!(replay(&sandbox, "plugin-rust"), [2, 7, 2, 0]);
}

#[test]
fn the_listener_hears_a_replay() {
    let sandbox = examples();
    assert_eq!(replay(&sandbox, "plugin-listener"), [2, 7, 2, 0]);
    let lines = fs::read_to_string(sandbox.path("target/events.jsonl")).unwrap();
    let events: Vec<Value> = lines.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let changes: Vec<_> = events.iter().map(|event| &event["change"]).collect();
    assert_eq!(changes, ["stored", "stored", "stored", "hit", "hit", "stored", "stored"]);
    assert!(events.iter().all(|event| event["tier"] == "cpu" && event["len"] == 64 << 10));
    assert_eq!(events[3]["key"], events[0]["key"]);
}

#[test]
fn check_shows_the_listener_and_creates_nothing() {
    let sandbox = examples();
    let check = "check --config plugin-listener/kvrack.yaml";
    assert!(sandbox.run(check).ok().stdout.contains("events (from "));
    let listener = &sandbox.run(&format!("{check} --json")).ok().json()["listeners"][0];
    assert_eq!((&listener["type"], &listener["options"]["hits"]), (&json!("events"), &json!(true)));
    assert!(!sandbox.path("target/events.jsonl").exists());
}

#[test]
fn a_mistake_in_the_config_gets_its_key_and_the_fix() {
    let sandbox = examples();
    let listening = |it| json!({"tiers": [{"type": "cpu", "capacity": "1MiB"}], "listeners": [it]});
    let events = |options| listening(json!({"library": EVENTS, "options": options}));
    let cases = [
        (events(json!({"path": "e", "hits": "few"})), ["listeners[0]", "options.hits"]),
        (events(json!({"paht": "e"})), ["options.paht", "\"path\""]),
        (events(json!({"path": "no/such"})), ["listener \"events\"", "options.path"]),
        (listening(json!({"library": FILES})), ["is a backend", "under `tiers`"]),
        (json!({"tiers": [{"library": EVENTS}]}), ["is a listener", "under `listeners`"]),
        (json!({"tiers": [{"library": FILES}]}), ["options.path", "is missing"]),
    ];
    for (config, parts) in cases {
        sandbox.write("bad.yaml", config.to_string());
        sandbox.run("check --probe --config bad.yaml").ends(2, &parts);
    }
}
