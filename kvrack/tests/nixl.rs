//! The command with a `nixl` tier, on the real NIXL.
#![cfg(test)]

#[allow(dead_code)]
#[path = "command/sandbox.rs"]
mod sandbox;

use std::{env, fs, process::Command};

use kvrack_tests::nvidia;
use serde_json::{Value, json};

use crate::sandbox::{Run, Sandbox, request};

/// The command, in a Python environment that has NVIDIA's wheels.
fn with_wheels(sandbox: &Sandbox, args: &str) -> Command {
    let mut command = sandbox.command(args);
    command.env("PYTHONPATH", nvidia::site()).env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

fn sandbox_with(mut tier: Value, options: Value) -> Sandbox {
    (tier["capacity"], tier["options"]) = ("64MiB".into(), options);
    let sandbox = Sandbox::new();
    sandbox.write("kv.yaml", json!({"pool": {"staging": "16MiB"}, "tiers": [tier]}).to_string());
    sandbox.write("trace", [request(0..200), request((0..50).chain(500..550))].concat());
    sandbox
}

const REPLAY: &str = "replay trace --config kv.yaml --chunk-bytes 100000 --json";

#[test]
fn a_trace_replays_through_the_plugin_with_no_wrong_byte_and_hits_after_a_restart() {
    let tier = json!({"library": kvrack_tests::plugin("kvrack-plugin-nixl")});
    for plugin in ["POSIX", "GDS", "GDS_MT"] {
        let chunks = tempfile::tempdir_in("/dev/shm").unwrap();
        let sandbox = sandbox_with(tier.clone(), json!({"plugin": plugin, "path": chunks.path()}));
        for hits in [50, 300] {
            let run = Run::of(nvidia::with_module_list(&mut with_wheels(&sandbox, REPLAY)));
            assert_eq!(run.ok().counts(), [2, 300, hits, 0], "{plugin}");
        }
        assert!(!sandbox.path("cufile.log").exists());
    }
}

/// NIXL knows a plugin by its file's name, so this one is POSIX under a name that kvrack does not know.
#[test]
fn an_unknown_plugin_runs_and_gets_its_parameters() {
    let libraries = nvidia::nixl().with_file_name("");
    let path = env::join_paths([&libraries, &nvidia::site().join("nixl_cu13.libs")]).unwrap();
    let replay = |params: Value| {
        let options = json!({"plugin": "ACME", "params": params, "path": "a"});
        let sandbox = sandbox_with(json!({"type": "nixl"}), options);
        let posix = libraries.join("plugins/libplugin_POSIX.so");
        fs::copy(posix, sandbox.path("libplugin_ACME.so")).unwrap();
        let mut command = with_wheels(&sandbox, REPLAY);
        Run::of(command.env("NIXL_PLUGIN_DIR", sandbox.path("")).env("LD_LIBRARY_PATH", &path))
    };
    assert_eq!(replay(json!({"use_aio": true})).ok().counts(), [2, 300, 50, 0]);
    // The second part is the plugin's own complaint.
    let both = json!({"use_aio": true, "use_uring": true});
    replay(both).ends(2, &["ACME plugin did not start", "mutually exclusive"]);
}

#[test]
fn without_a_module_list_cufile_is_refused_before_it_can_spin() {
    for plugin in ["GDS", "GDS_MT"] {
        let sandbox = sandbox_with(json!({"type": "nixl"}), json!({"plugin": plugin, "path": "a"}));
        let run = Run::of(nvidia::without_module_list(&mut with_wheels(&sandbox, REPLAY)));
        run.ends(2, &["/proc/modules", "`disk` tier"]);
    }
}

#[test]
fn without_nixl_a_tier_and_the_benchmark_say_how_to_get_it() {
    let sandbox = sandbox_with(json!({"type": "nixl"}), json!({"path": "a"}));
    for args in [REPLAY, "bench nixl --data 32MiB"] {
        sandbox.run(args).ends(2, &["libnixl_capi.so", "pip install nixl-cu13"]);
    }
}

#[test]
fn the_benchmark_has_both_sizes_both_ways_with_and_without_the_manager() {
    let sandbox = Sandbox::new();
    let run = Run::of(&mut with_wheels(&sandbox, "bench nixl --rounds 1 --data 32MiB --json"));
    let rows = run.ok().json();
    assert_eq!(rows.as_array().unwrap().len(), 8);
    for row in rows.as_array().unwrap() {
        assert!(row["case"] == "nixl" && row["ratio"].as_f64().unwrap() > 0.0, "{row}");
    }
    assert_eq!(sandbox.list(""), [sandbox.path("kv.yaml")]);
}
