//! Mistakes stop the start, with the key and the fix.

use kvrack_backend::ErrorKind;
use serde_json::json;

use crate::rig::*;

#[tokio::test]
async fn a_mistake_is_an_error_for_check_and_for_open() {
    let mistakes = [
        (
            json!({"type": "cpus", "capacity": "1MiB"}),
            "type: \"cpus\" is no backend; did you mean \"cpu\"?",
        ),
        (
            with(cpu(MIB), "eviction", json!("fifi")),
            "eviction: \"fifi\" is no policy; did you mean \"fifo\"?",
        ),
        (json!({"type": "cpu"}), "capacity: it is missing"),
        (with(slow(MIB), "options", json!({"latence": "1s"})), "did you mean \"latency\"?"),
    ];
    for (tier, advice) in mistakes {
        let builder = Rig::new().builder(&[with(tier, "name", json!("t"))]);
        let error = builder.check().unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("tier \"t\": ") && message.contains(advice), "{message}");
        assert_eq!((error.kind(), builder.open().await.unwrap_err()), (ErrorKind::Config, error));
    }
}

#[tokio::test]
async fn what_this_machine_lacks_is_a_warning_for_check_and_an_error_for_open() {
    let lacks = [
        (cpu(1 << 50), "pool.staging 4 MiB + tier \"cpu\" 1 PiB = 1 PiB of RAM, and the host"),
        (json!({"type": "acme", "capacity": "1MiB"}), "add its folder to plugin_dirs"),
        (json!({"library": "/nowhere/libacme.so", "capacity": "1MiB"}), "/nowhere/libacme.so"),
    ];
    for (tier, advice) in lacks {
        let builder = Rig::new().builder(&[tier]);
        let warnings = builder.check().unwrap().warnings;
        assert!(warnings[0].contains(advice), "{warnings:?}");
        assert_eq!([builder.open().await.unwrap_err().to_string()], *warnings);
    }
}

#[tokio::test]
async fn a_probe_evicts_nothing() {
    let rig = Rig::new();
    rig.cold(&[slow(MIB)], &chain(1, 5), PAGE).await.close().await.unwrap();
    assert_eq!(rig.builder(&[slow(PAGE)]).probe().await, Ok(vec![]));
    assert_eq!(rig.slow.keys().len(), 5);
}
