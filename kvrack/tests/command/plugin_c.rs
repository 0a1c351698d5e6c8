//! `examples/plugin-c` as its README runs it, and the backend in C of `docs/plugins.md`.

use std::{env, os::unix::fs::symlink, path::Path, process::Command};

use crate::sandbox::{Run, Sandbox, request};

const CONFIG: &str = "--config examples/plugin-c/kvrack.yaml";

fn with_the_example() -> Sandbox {
    let sandbox = Sandbox::new();
    kvrack_tests::c::example(&sandbox.path(""));
    sandbox
}

#[test]
fn the_c_example_replays_a_trace() {
    let sandbox = with_the_example();
    sandbox.write("trace", request(0..100).repeat(2));
    let run = sandbox.run(&format!("replay trace {CONFIG} --chunk-bytes 4KiB --json")).ok();
    assert_eq!(run.counts(), [2, 200, 100, 0]);
    assert_eq!(run.json()["tiers"][0]["name"], "example");
}

#[test]
fn the_c_example_passes_the_suite() {
    let report = with_the_example().run(&format!("plugin test {CONFIG} --json")).ok().json();
    assert_eq!((&report["tiers"][0]["type"], &report["failed"]), (&"example".into(), &0.into()));
    assert!(report["passed"].as_u64() > Some(10), "{report}");
}

/// All that the guide's section on C has in blocks of this language.
fn in_the_guide(language: &str) -> String {
    let guide = include_str!("../../../docs/plugins.md");
    let section = guide.split("\n## ").find(|it| it.starts_with("Writing one in C")).unwrap();
    let blocks = section.split("```").skip(1).step_by(2);
    blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_guide_builds_and_runs_as_written() {
    let sandbox = Sandbox::new();
    symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/.."), sandbox.path("kvrack")).unwrap();
    sandbox.write("acme/acme.c", in_the_guide("c"));
    let programs = Path::new(env!("CARGO_BIN_EXE_kvrack")).parent().unwrap().display();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-ec", &in_the_guide("sh")]).current_dir(sandbox.path("acme")).env_clear();
    shell.env("HOME", sandbox.path(""));
    shell.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
    let run = Run::of(&mut shell).ok();
    assert!(!run.stderr.contains("warning:") && run.stdout.contains("passed   scan"), "{run:#?}");
    assert!(run.stdout.contains("<hidden>") && !format!("{run:?}").contains("t0p"), "{run:#?}");

    sandbox.write("trace", request(0..100).repeat(2));
    let replay = sandbox.run("replay trace --config acme/kv.yaml --chunk-bytes 4KiB --json").ok();
    assert_eq!(replay.counts(), [2, 200, 100, 0]);
    let misspelt = r#"plugin test acme/libkvrack_acme.so --options {"lnes":8}"#;
    sandbox.run(misspelt).ends(2, &[in_the_guide("text").trim()]);
}
