//! `kvrack verify`.

use std::{fs::File, os::unix::fs::FileExt};

use crate::sandbox::{Sandbox, request};

#[test]
fn a_damaged_chunk_fails_once_and_can_then_be_stored_again() {
    let sandbox = Sandbox::new();
    let trace: String = (0..10).map(|id| request([id])).collect();
    sandbox.replay(&trace).ok();
    let verify = || sandbox.run("verify --config kv.yaml --json");
    assert_eq!(verify().ok().json()["chunks"], 10);

    let data = sandbox.list("chunks").into_iter().find(|it| it.extension().unwrap() == "data");
    File::options().write(true).open(data.unwrap()).unwrap().write_all_at(b"rot", 5000).unwrap();
    let report = verify().ends(1, &["bad chunks: 1"]).json();
    assert_eq!(report["tiers"][0]["damaged"], 1);

    assert!(sandbox.run("verify --config kv.yaml").ok().stdout.contains("\ndisk "));
    assert_eq!(sandbox.replay(&trace).ok().counts(), [10, 10, 9, 0]);
    assert_eq!(verify().ok().json()["chunks"], 10);
}
