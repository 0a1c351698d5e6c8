//! `examples/plugin-c`, as its README runs it.

use crate::sandbox::{Sandbox, request};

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
