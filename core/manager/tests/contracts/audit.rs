//! What an audit logs and reports. Its file and its passing on of calls are in the modules below.

mod file;
mod wrapper;

use std::{fs, path::Path};

use kvrack_kernels::checksum;
use kvrack_manager::{AuditStatus, Config, Manager, Namespace};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use crate::rig::*;

fn parse(text: &str) -> Vec<Value> {
    assert!(text.is_empty() || text.ends_with('\n'), "the last line is torn");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn lines_in(path: &Path) -> Vec<Value> {
    parse(&fs::read_to_string(path).unwrap())
}

/// The lines of one operation in the rig's log.
fn lines(rig: &Rig, operation: &str) -> Vec<Value> {
    let mut lines = lines_in(&rig.state.path().join("log"));
    lines.retain(|line| line["operation"] == operation);
    lines
}

fn outcomes(rig: &Rig, operation: &str) -> Vec<String> {
    lines(rig, operation).iter().map(|line| line["outcome"].as_str().unwrap().into()).collect()
}

fn audited(rig: &Rig, tier: Value, keys: Value) -> Value {
    with(tier, "audit", with(keys, "path", json!(rig.state.path().join("log"))))
}

fn counts(manager: &Manager, name: &str) -> AuditStatus {
    tier(manager, name).audit.unwrap()
}

#[tokio::test(start_paused = true)]
async fn each_key_of_each_operation_gets_a_line_with_no_payload_token_or_salt() {
    let rig = Rig::new();
    let namespace = Namespace::builder("model").chunk_tokens(1).salt("pepper").build().unwrap();
    let chain = chain_in(&namespace, 1_234_567_891, 3);
    let slow = with(slow(MIB), "options", json!({"latency": "7ms"}));
    let tiers = [audited(&rig, slow, json!({}))];
    let manager = rig.open(&tiers).await;
    put(&manager, &chain, PAGE).await;
    manager.close().await.unwrap();
    let manager = rig.open(&tiers).await;
    assert_eq!(get(&manager, &chain, PAGE).await, 3);
    manager.close().await.unwrap();

    for operation in ["put", "scan", "get"] {
        let lines = lines(&rig, operation);
        for key in chain.keys() {
            let of_key: Vec<_> = lines.iter().filter(|it| it["key"] == key.to_string()).collect();
            let [line] = of_key[..] else { panic!("{operation}: {of_key:?}") };
            assert!(humantime::parse_rfc3339(line["time"].as_str().unwrap()).is_ok());
            let expected = json!({
                "time": line["time"], "tier": "slow", "operation": operation,
                "key": key.to_string(), "size": PAGE, "outcome": "ok", "latency_ns": 7_000_000,
                "checksum": format!("{:016x}", checksum(&[&payload(key, PAGE)])),
            });
            assert_eq!(*line, expected);
        }
    }
    assert_eq!(outcomes(&rig, "close"), ["ok", "ok"]);
    let text = fs::read_to_string(rig.state.path().join("log")).unwrap();
    assert!(!text.contains("pepper") && !text.contains("1234567891"));
}

#[tokio::test(start_paused = true)]
async fn hits_in_ram_are_logged_unless_they_are_left_out() {
    for (exclude, peeks) in [(json!([]), 2), (json!(["Peek"]), 0)] {
        let (rig, chain) = (Rig::new(), chain(1, 2));
        let manager = rig.open(&[audited(&rig, cpu(MIB), json!({"exclude": exclude}))]).await;
        put(&manager, &chain, PAGE).await;
        manager.flush().await.unwrap();
        assert_eq!(get(&manager, &chain, PAGE).await, 2);
        manager.close().await.unwrap();
        assert_eq!(outcomes(&rig, "peek"), vec!["ok"; peeks]);
        let sums: Vec<_> = lines(&rig, "put").iter().map(|it| it["checksum"].clone()).collect();
        assert_eq!(sums, [Value::Null, Value::Null]);
        let written = lines_in(&rig.state.path().join("log")).len();
        assert_eq!(counts(&manager, "cpu").lines, written as u64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_past_its_deadline_is_logged_with_the_time_that_it_took() {
    let (rig, chain) = (Rig::new(), chain(1, 1));
    let manager = rig.cold(&[audited(&rig, slow(MIB), json!({}))], &chain, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Late);
    assert_eq!(get(&manager, &chain, PAGE).await, 0);
    rig.slow.heal();
    pass(60).await;
    manager.close().await.unwrap();
    let gets = lines(&rig, "get");
    let late = gets.iter().find(|line| line["key"] == chain.keys()[0].to_string()).unwrap();
    assert_eq!(late["latency_ns"], 30_000_000_000_u64);
}

#[tokio::test(start_paused = true)]
async fn wrong_bytes_are_reported_even_where_gets_are_left_out() {
    for (fault, is_shared) in
        [(Fault::Damage, false), (Fault::ShortRead, false), (Fault::Damage, true)]
    {
        let (mut rig, chain, mut tier) = (Rig::new(), chain(1, 1), slow(MIB));
        if is_shared {
            (rig.slow, tier) = (Mock::new("slow").shared(), json!({"type": "slow"}));
        }
        let manager = rig.open(&[audited(&rig, tier, json!({"exclude": "get"}))]).await;
        put(&manager, &chain, PAGE).await;
        manager.flush().await.unwrap();
        assert_eq!(get(&manager, &chain, PAGE).await, 1);
        rig.slow.fail(Op::Get, fault);
        assert_eq!(get(&manager, &chain, PAGE).await, 0);
        manager.close().await.unwrap();
        assert_eq!(outcomes(&rig, "get"), ["wrong_bytes"]);
        assert_eq!(counts(&manager, "slow").wrong_chunks, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_and_a_miss_are_not_wrong_bytes() {
    let (rig, chain) = (Rig::new(), chain(1, 1));
    let manager = rig.cold(&[audited(&rig, slow(MIB), json!({}))], &chain, PAGE).await;
    rig.slow.fail(Op::Get, Fault::Error);
    assert_eq!(get(&manager, &chain, PAGE).await, 0);
    rig.slow.heal();
    rig.slow.delete(chain.keys()[0]);
    assert_eq!(get(&manager, &chain, PAGE).await, 0);
    manager.close().await.unwrap();
    assert_eq!(outcomes(&rig, "get"), ["error", "miss"]);
    assert_eq!(counts(&manager, "slow").wrong_chunks, 0);
}

#[tokio::test(start_paused = true)]
async fn reading_back_fails_the_put_of_a_record_that_differs() {
    let (rig, chain) = (Rig::new(), chain(1, 2));
    let manager = rig.open(&[audited(&rig, slow(MIB), json!({"read_back": true}))]).await;
    rig.slow.fail_key(Op::Put, chain.keys()[1], Fault::Damage);
    put(&manager, &chain, PAGE).await;
    assert!(manager.flush().await.unwrap_err().to_string().contains("is not what was written"));
    assert_eq!(rig.slow.keys(), chain.keys()[..1]);
    manager.close().await.unwrap();
    assert_eq!(outcomes(&rig, "read_back"), ["ok", "wrong_bytes"]);
    assert_eq!(counts(&manager, "slow").wrong_chunks, 1);
}

#[tokio::test]
async fn a_path_that_cannot_be_opened_stops_the_start_and_a_check_creates_nothing() {
    let rig = Rig::new();
    let builder =
        |path: &str| rig.builder(&[with(cpu(MIB), "audit", json!(rig.state.path().join(path)))]);
    assert!(builder("log").check().unwrap().tiers[0].audit.is_some());
    assert!(builder("no/log").check().unwrap().warnings[0].contains("create it"));
    assert_eq!(fs::read_dir(rig.state.path()).unwrap().count(), 0);

    file::make_fifo(&rig.state.path().join("fifo"));
    for (path, fix) in [("no/log", "create it"), (".", "can write to"), ("fifo", "reader")] {
        let error = builder(path).open().await.err().unwrap().to_string();
        assert!(error.starts_with("tier \"cpu\": audit.path: ") && error.contains(fix), "{error}");
    }
}

#[test]
fn the_key_is_a_section_or_a_path_and_variables_change_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("kvrack.yaml");
    let read = |audit: &str, variables: &[(&str, &str)]| {
        fs::write(&file, format!("{{state_dir: s, tiers: [{{type: cpu, audit: {audit}}}]}}"))
            .unwrap();
        let config = Config::load_with(Some(&file), variables.iter().copied());
        config.map(|config| json!(config.tiers[0].audit)).map_err(|error| error.to_string())
    };
    let plain = json!({"path": folder.path().join("log"), "exclude": [], "read_back": false});
    assert_eq!(read("log", &[]).unwrap(), plain);
    assert_eq!(read("{path: log}", &[]).unwrap(), plain);
    assert_eq!(read("false", &[("KVRACK_TIERS_0_AUDIT_PATH", "log")]).unwrap(), plain);
    assert_eq!(read("log", &[("KVRACK_TIERS_CPU_AUDIT", "off")]).unwrap(), Value::Null);
    let variables =
        [("KVRACK_TIERS_CPU_AUDIT_READ_BACK", "yes"), ("KVRACK_TIERS_0_AUDIT_EXCLUDE", "get, put")];
    let changed = with(with(plain, "read_back", json!(true)), "exclude", json!(["get", "put"]));
    assert_eq!(read("log", &variables).unwrap(), changed);
    for (audit, message) in [
        ("true", "tiers[0].audit: name a file"),
        ("{read_back: true}", "tiers[0].audit.path: is missing"),
        ("{path: log, exclude: [contain]}", "did you mean \"contains\"?"),
        ("{path: log, readback: true}", "did you mean \"read_back\"?"),
    ] {
        let error = read(audit, &[]).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}
