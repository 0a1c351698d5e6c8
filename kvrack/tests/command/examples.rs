//! Every config under `examples/configs` runs as it is written.

use std::{fs, os::unix::fs::symlink};

use crate::sandbox::Sandbox;

#[test]
fn every_example_config_serves_hits() {
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.path("target/release")).unwrap();
    let plugin = kvrack_tests::plugin("kvrack-plugin-disk");
    symlink(plugin, sandbox.path("target/release/libkvrack_disk.so")).unwrap();

    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/configs")).unwrap()
    {
        let entry = entry.unwrap();
        let copy = format!("examples/configs/{}", entry.file_name().display());
        sandbox.write(&copy, fs::read(entry.path()).unwrap());
        let run = sandbox.run(&format!("replay -c {copy} --requests 40 --chunk-bytes 4KiB --json"));
        let [_, _, hits, wrong] = run.ok().counts();
        assert!(hits > 0 && wrong == 0, "{copy}");
    }
    assert!(!sandbox.list("target/example-chunks").is_empty());
}
