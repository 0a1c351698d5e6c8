//! `kvrack plugin`, on linked backends and on a plugin in C that has a bug of choice.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Command,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox, request};

/// A sandbox that has the plugin as `libkvrack_broken.so`.
fn with_plugin() -> Sandbox {
    let (sandbox, root) = (Sandbox::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let mut cc = Command::new("cc");
    cc.current_dir(root).args("-std=gnu2x -O1 -shared -fPIC -Icore/abi/include".split(' '));
    cc.arg("tests/broken/broken.c").arg("-o").arg(sandbox.path("libkvrack_broken.so"));
    assert!(cc.status().unwrap().success());
    sandbox
}

fn test_with(sandbox: &Sandbox, bug: &str, more: &str) -> Command {
    let tier =
        json!({"library": "libkvrack_broken.so", "capacity": "4MiB", "options": {"bug": bug}});
    sandbox.write("bug.yaml", json!({"pool": {"staging": "16MiB"}, "tiers": [tier]}).to_string());
    sandbox.command(&format!("plugin test --config bug.yaml {more}"))
}

fn checks(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["check"].as_str().unwrap()).collect()
}

/// Asserts which check fails first and why, and gives how many fail.
#[track_caller]
fn assert_fails(command: &mut Command, check: &str, problem: &str) -> usize {
    let report = Run::of(command).ends(1, &["of the checks failed"]).json();
    let failed = &report["tiers"][0]["failed"];
    assert_eq!(failed[0]["check"], check, "{failed:#}");
    assert!(failed[0]["problem"].as_str().unwrap().contains(problem), "{failed:#}");
    assert!(failed[0]["meaning"].as_str().unwrap().ends_with('.'));
    assert_eq!(report["failed"], checks(failed).len());
    checks(failed).len()
}

#[test]
fn a_sound_library_passes_every_check_with_no_config() {
    let report = with_plugin().run("plugin test libkvrack_broken.so --json").ok().json();
    let tier = &report["tiers"][0];
    assert_eq!(
        (&report["failed"], checks(&tier["skipped"])),
        (&json!(0), vec!["peek", "device_buffers"])
    );
    assert!(!tier["notes"].to_string().contains("large_record"), "{tier:#}");
}

#[test]
fn a_bug_in_one_rule_fails_that_check_alone() {
    let sandbox = with_plugin();
    for (bug, check, problem) in [
        ("completes_twice", "complete_once", "a call that was not in flight was completed"),
        ("writes_after_completing", "returned_buffers", "was written after its call"),
        (
            "writes_past_the_buffer",
            "buffer_bounds",
            "\"sizes\", memory outside a buffer of 1 bytes",
        ),
        ("writes_the_payload", "put_payloads", "a put wrote to its payload"),
        ("loses_segments", "segments", "put: no such segment"),
        ("cannot_touch_the_absent", "touch", "touch: the plugin failed with Io"),
        ("purges_too_much", "purge", "get found nothing where a record"),
        ("tells_of_a_false_drop", "drops", "still stored was told as dropped"),
        ("forgets_on_resize", "resize", "get found nothing where a record"),
        ("purges_a_loan", "borrow", "different from byte 0 on, after a hint"),
        ("lends_null", "borrow", "gave a null pointer for a payload"),
        ("misnames_a_metric", "metrics", "\"Records\" is not in snake case"),
    ] {
        assert_eq!(
            assert_fails(&mut test_with(&sandbox, bug, "--json"), check, problem),
            1,
            "{bug}"
        );
    }
    let mut hiding = test_with(&sandbox, "none", "--json");
    hiding.env("KVRACK_TEST_HIDE_DROPS", "1");
    assert_eq!(assert_fails(&mut hiding, "declared_capabilities", "has [Drops]"), 1);
}

#[test]
fn a_bug_in_storing_fails_the_first_check_that_meets_it() {
    let sandbox = with_plugin();
    for (bug, check, problem) in [
        ("gives_a_wrong_length", "sizes", "get reported 0 bytes of a record of 1"),
        ("reads_after_completing", "sizes", "read from its buffer after the put had ended"),
        ("forgets_on_reopen", "reopen", "get found nothing where a record of 1 bytes was stored"),
    ] {
        assert_fails(&mut test_with(&sandbox, bug, "--json"), check, problem);
    }
}

#[test]
fn a_plugin_that_hangs_does_not_keep_the_command_from_ending() {
    let sandbox = with_plugin();
    let hanging = |bug| test_with(&sandbox, bug, "--json --timeout 3s");
    assert_fails(&mut hanging("never_completes"), "absent_keys", "no answer within 3s");
    assert_fails(&mut hanging("blocks"), "absent_keys", "blocked its caller's thread");
    Run::of(&mut hanging("blocks_in_describe")).ends(1, &["describe itself within 3s"]);
}

#[test]
fn the_last_line_before_a_crash_names_the_check() {
    let run = Run::of(&mut test_with(&with_plugin(), "crashes", ""));
    assert_eq!(run.status, None);
    assert!(run.stderr.ends_with(": checking sizes\n"), "{run:#?}");
}

#[test]
fn text_from_a_plugin_stays_plain() {
    let run = Run::of(&mut test_with(&with_plugin(), "shouts", "")).ends(1, &[]);
    assert!(run.stdout.contains(r"FAILED   absent_keys: get: \u{1b}[2J\npassed"), "{run:#?}");
    assert!(!(run.stdout + &run.stderr).contains('\x1b'));
}

#[test]
fn every_tier_is_tested_and_keeps_its_chunks() {
    let (sandbox, trace) = (Sandbox::new(), request(0..100));
    sandbox.replay(&trace).ok();
    let report = sandbox.run("plugin test --config kv.yaml --json").ok().json();
    let [cpu, disk] = [0, 1].map(|tier| &report["tiers"][tier]);
    assert_eq!([&cpu["type"], &disk["type"]], ["cpu", "disk"]);
    assert_eq!(report["skipped"], checks(&cpu["skipped"]).len() + checks(&disk["skipped"]).len());
    assert!(disk["notes"].to_string().contains("holds other records"), "{disk:#}");
    assert_eq!(sandbox.run("verify --config kv.yaml --json").ok().json()["chunks"], 100);
}

/// Signals a run on the `disk` tier once it is in the midst of its checks.
fn signalled(sandbox: &Sandbox, signal: Signal) -> Run {
    let mut child = sandbox.command("plugin test --config kv.yaml --tier disk").spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("checking large_record")));
    kill_process(Pid::from_child(&child), signal).unwrap();
    child.wait_with_output().unwrap().into()
}

#[test]
fn an_interrupted_or_killed_run_harms_no_chunk() {
    let (sandbox, trace) = (Sandbox::new(), request(0..100));
    sandbox.replay(&trace).ok();
    assert!(signalled(&sandbox, Signal::INT).stdout.contains("passed   close"));
    assert_eq!(sandbox.run("verify --config kv.yaml --json").ok().json()["chunks"], 100);
    signalled(&sandbox, Signal::KILL);
    assert_eq!(sandbox.replay(&trace).ok().counts(), [1, 100, 100, 0]);
}

#[test]
fn a_mistake_is_no_failed_check() {
    let sandbox = Sandbox::new();
    sandbox.write("typo.yaml", "tiers: [{type: mock, options: {latncy: 1s}}]");
    for (args, says) in [
        ("--config typo.yaml", "did you mean \"latency\""),
        ("--config kv.yaml --tier dsk", "\"dsk\" is no tier"),
        ("kv.yaml", "name a config with --config"),
        ("missing.so", "no such file"),
        ("missing.so --options []", "--options: no JSON object"),
    ] {
        assert_eq!(sandbox.run(&format!("plugin test {args}")).ends(2, &[says]).stdout, "");
    }
}

#[test]
fn the_list_has_what_loads_and_why_the_rest_does_not() {
    let sandbox = with_plugin();
    sandbox.write("libkvrack_text.so", "no library");
    fs::copy(sandbox.path("libkvrack_broken.so"), sandbox.path("other.so")).unwrap();
    let tiers = ["other.so", "libkvrack_broken.so", "gone.so"]
        .map(|library| json!({"name": library.replace('.', "_"), "library": library}));
    sandbox.write("kv.yaml", json!({"plugin_dirs": ["."], "tiers": tiers}).to_string());
    let report = sandbox.run("plugin list --config kv.yaml --json").ok().json();
    let plugins = report["plugins"].as_array().unwrap();
    let from = |file: &str| {
        let is_it = |it: &&Value| it["path"].as_str().is_some_and(|path| path.ends_with(file));
        let found: Vec<_> = plugins.iter().filter(is_it).collect();
        assert_eq!(found.len(), 1, "{file} in {report:#}");
        found[0]
    };
    assert!(plugins.iter().any(|it| it["name"] == "disk" && it["path"].is_null()));
    for plugin in [from("libkvrack_broken.so"), from("other.so")] {
        assert_eq!([&plugin["name"], &plugin["interface"]], ["broken", "1.2"]);
        assert_eq!([&plugin["backend"], &plugin["listener"]], [true, false]);
        let capabilities = json!([
            "segments", "expiry", "purge", "metrics", "drops", "resize", "lending", "headers",
            "wipe"
        ]);
        assert_eq!(plugin["capabilities"], capabilities);
    }
    assert!(from("libkvrack_text.so")["error"].as_str().unwrap().starts_with("not a shared"));
    assert!(from("gone.so")["error"].as_str().unwrap().starts_with("no such file"));

    let text = sandbox.run("plugin list --config kv.yaml").ok().stdout;
    assert!(text.contains(r"2.0\u{1b}[31m") && text.contains("gone.so: no such file"), "{text}");
}
