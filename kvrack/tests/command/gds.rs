//! The command with the `gds` plugin, on NVIDIA's cuFile.

use std::{fs, os::unix::fs::symlink, process::Command};

use kvrack_tests::{nvidia, plugin};
use serde_json::json;
use tempfile::TempDir;

use crate::sandbox::{Run, Sandbox, request};

/// A replay whose config does not say where cuFile is: a Python environment has it.
fn replay(sandbox: &Sandbox, chunks: &TempDir) -> Command {
    let (library, options) = (plugin("kvrack-plugin-gds"), json!({"path": chunks.path()}));
    let tier = json!({"library": library, "capacity": "64MiB", "options": options});
    sandbox.write("kv.yaml", json!({"pool": {"staging": "8MiB"}, "tiers": [tier]}).to_string());
    sandbox.write("trace", [request(0..300), request([0, 1, 777])].concat());
    let mut command = sandbox.command("replay trace -c kv.yaml --chunk-bytes 70000 --json");
    nvidia::with_module_list(&mut command).env("VIRTUAL_ENV", sandbox.path("env"));
    command
}

fn set_up() -> (Sandbox, TempDir) {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("env/lib/python3.11")).unwrap();
    symlink(nvidia::site(), sandbox.path("env/lib/python3.11/site-packages")).unwrap();
    (sandbox, tempfile::tempdir_in("/dev/shm").unwrap())
}

#[test]
fn a_trace_replays_with_no_wrong_byte_and_hits_everything_after_a_restart() {
    let (sandbox, chunks) = set_up();
    assert_eq!(Run::of(&mut replay(&sandbox, &chunks)).ok().counts(), [2, 303, 2, 0]);
    let again = Run::of(&mut replay(&sandbox, &chunks)).ok();
    assert_eq!(again.counts(), [2, 303, 303, 0]);
    assert_eq!(again.json()["tiers"][0]["name"], "gds");
    assert!(again.stderr.contains("compatibility mode"), "{again:?}");
}

#[test]
fn cufile_writes_a_log_only_where_it_is_asked_to() {
    let (sandbox, chunks) = set_up();
    Run::of(&mut replay(&sandbox, &chunks)).ok();
    Run::of(replay(&sandbox, &chunks).env("CUFILE_LOGFILE_PATH", "asked.log")).ok();
    let mut logs = sandbox.list(".");
    logs.retain(|path| path.extension().is_some_and(|it| it == "log"));
    assert_eq!(logs, [sandbox.path("asked.log")]);
}

#[test]
fn without_a_list_of_modules_it_refuses_where_cufile_would_spin() {
    let (sandbox, chunks) = set_up();
    let run = Run::of(nvidia::without_module_list(&mut replay(&sandbox, &chunks)));
    assert_eq!(run.status, Some(2), "{run:?}");
    assert!(run.stderr.contains("/proc/modules") && run.stderr.contains("`disk` tier"), "{run:?}");
}
