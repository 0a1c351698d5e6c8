//! The mock does what it is told, when it is told.
#![cfg(test)]

use std::{sync::Arc, time::Duration};

use kvrack_backend::{
    Backend, BufferMut, Cursor, ErrorKind, Factory, Header, Key, Read, Record, Result, Settings,
    Storage,
};
use kvrack_mock::{Fault, Mock, MockFactory, Op};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

const HOUR: Duration = Duration::from_secs(3600);

fn key(n: u8) -> Key {
    Key::new([n; 32])
}

async fn open(factory: &dyn Factory, options: Value) -> Arc<dyn Backend> {
    factory.open(&Settings::new("tier", None, options)).await.unwrap()
}

fn record(n: u8, len: usize) -> Record {
    Record { key: key(n), header: Header::default(), payload: vec![n; len].into() }
}

async fn put(backend: &Arc<dyn Backend>, n: u8, len: usize) -> Result<()> {
    backend.put(vec![record(n, len)]).await.remove(0)
}

async fn get(backend: &Arc<dyn Backend>, n: u8) -> Result<Option<Vec<u8>>> {
    let read = Read { key: key(n), into: BufferMut::zeroed(1000) };
    let found = backend.get(vec![read]).await.remove(0)?;
    Ok(found.map(|found| found.buffer.bytes().unwrap()[..found.len].to_vec()))
}

async fn wrong_bytes(backend: &Arc<dyn Backend>, n: u8) -> usize {
    get(backend, n).await.unwrap().unwrap().iter().filter(|&&byte| byte != n).count()
}

#[tokio::test]
async fn the_factory_opens_empty_stores_and_a_handle_reopens_its_own() {
    let mock = Mock::new("m").persistent();
    for (factory, kept) in [(&MockFactory as &dyn Factory, false), (&mock, true)] {
        let first = open(factory, Value::Null).await;
        put(&first, 1, 10).await.unwrap();
        first.close().await.unwrap();
        let second = open(factory, Value::Null).await;
        assert_eq!(get(&second, 1).await.unwrap().is_some(), kept);
        assert_eq!(second.info().storage == Storage::Persistent, kept);
        assert_eq!(second.info(), first.info());
    }
}

#[test]
fn a_wrong_option_is_named_with_its_fix() {
    for (options, expected) in [
        (json!({"latancy": "1s"}), "options.latancy: unknown key; did you mean \"latency\"?"),
        (
            json!({"faults": {"eror": 1}}),
            "options.faults.eror: unknown key; did you mean \"error\"",
        ),
        (json!({"faults": {"hang": 2}}), "options.faults.hang: \"2\" is not a number from 0 to 1"),
        (json!({"faults": 0.5}), "options.faults: expected keys with values"),
        (json!({"read_throughput": "0B"}), "options.read_throughput: is zero"),
    ] {
        let error = MockFactory.describe(&Settings::new("tier", None, options)).unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_calls_overlap_their_latency_and_share_the_throughput() {
    let options = json!({"latency": "1s", "write_throughput": "100B", "read_throughput": "500B"});
    let backend = open(&MockFactory, options).await;
    let start = Instant::now();
    tokio::try_join!(put(&backend, 1, 500), put(&backend, 2, 500)).unwrap();
    assert_eq!(start.elapsed().as_secs(), 1 + 10);
    tokio::try_join!(get(&backend, 1), get(&backend, 2), get(&backend, 3)).unwrap();
    assert_eq!(start.elapsed().as_secs(), 11 + 1 + 2);
}

#[tokio::test]
async fn its_own_capacity_or_else_the_tiers_is_never_passed() {
    for (tier, options) in [(100, Value::Null), (1000, json!({"capacity": "100B"}))] {
        let mock = Mock::new("m");
        let backend = mock.open(&Settings::new("tier", Some(tier), options)).await.unwrap();
        put(&backend, 1, 60).await.unwrap();
        assert_eq!(put(&backend, 2, 41).await.unwrap_err().kind(), ErrorKind::Full);
        put(&backend, 1, 100).await.unwrap();
        assert_eq!((mock.keys(), mock.used_bytes()), (vec![key(1)], 100));
    }
}

#[tokio::test]
async fn a_fault_strikes_only_its_op_and_key() {
    let mock = Mock::new("m");
    let backend = open(&mock, Value::Null).await;
    mock.fail_key(Op::Put, key(1), Fault::Error);
    mock.fail_key(Op::Put, key(2), Fault::Damage);
    let results = backend.put((1..=3).map(|n| record(n, 10)).collect()).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [false, true, true]);
    assert_eq!((mock.keys(), mock.count(Op::Put)), (vec![key(2), key(3)], 3));

    mock.fail(Op::Get, Fault::ShortRead);
    assert_eq!(get(&backend, 3).await.unwrap(), Some(vec![3; 5]));
    mock.fail(Op::Get, Fault::Damage);
    assert_eq!(wrong_bytes(&backend, 3).await, 1);
    mock.fail(Op::Scan, Fault::Error);
    assert!(backend.scan(Cursor::default()).await.is_err());

    mock.heal();
    assert_eq!((wrong_bytes(&backend, 2).await, wrong_bytes(&backend, 3).await), (1, 0));
}

#[tokio::test]
async fn seeded_faults_repeat_with_their_seed_and_end_with_healing() {
    async fn failures(backend: &Arc<dyn Backend>) -> Vec<bool> {
        backend.contains((0..200).map(key).collect()).await.iter().map(Result::is_err).collect()
    }
    let mock = Mock::new("m");
    let seeded = |seed| open(&mock, json!({"seed": seed, "faults": {"error": 0.25}}));
    let backend = seeded(1).await;
    let first = failures(&backend).await;
    assert!((30..70).contains(&first.iter().filter(|failed| **failed).count()));
    assert_eq!(failures(&seeded(1).await).await, first);
    assert_ne!(failures(&seeded(2).await).await, first);
    mock.heal();
    assert!(!failures(&backend).await.contains(&true));
}

#[tokio::test(start_paused = true)]
async fn a_hung_call_goes_on_when_healed() {
    let mock = Mock::new("m");
    let backend = open(&mock, json!({"faults": {"hang": 1}})).await;
    let mut call = Box::pin(put(&backend, 1, 10));
    assert!(timeout(HOUR, &mut call).await.is_err());
    assert!(mock.keys().is_empty());
    mock.heal();
    call.await.unwrap();
    assert_eq!(mock.keys(), [key(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_late_call_does_its_work_after_late_by() {
    let mock = Mock::new("m");
    let backend = open(&mock, json!({"late_by": "7s"})).await;
    mock.fail(Op::Put, Fault::Late);
    let start = Instant::now();
    put(&backend, 1, 10).await.unwrap();
    assert_eq!((start.elapsed().as_secs(), mock.used_bytes()), (7, 10));
}

#[tokio::test(start_paused = true)]
async fn a_gated_call_sees_the_records_as_they_are_when_it_is_let_go() {
    let mock = Mock::new("m");
    let backend = open(&mock, Value::Null).await;
    let gate = mock.gate(Op::Get);
    let (first, second, ()) = tokio::join!(get(&backend, 1), get(&backend, 2), async {
        gate.arrived(2).await;
        assert!(timeout(HOUR, gate.arrived(3)).await.is_err());
        put(&backend, 1, 10).await.unwrap();
        drop(gate);
    });
    assert_eq!((first.unwrap(), second.unwrap()), (Some(vec![1; 10]), None));
}

#[tokio::test]
async fn closing_ends_held_calls_before_they_change_anything() {
    let mock = Mock::new("m");
    let backend = open(&mock, Value::Null).await;
    let gate = mock.gate(Op::Put);
    let (held, ()) = tokio::join!(put(&backend, 1, 10), async {
        gate.arrived(1).await;
        backend.close().await.unwrap();
    });
    assert_eq!(held.unwrap_err().kind(), ErrorKind::Closed);
    assert!(mock.keys().is_empty());
}

#[tokio::test]
async fn power_loss_goes_back_to_the_last_flush_but_mends_nothing() {
    let mock = Mock::new("m").persistent();
    let backend = open(&mock, Value::Null).await;
    backend.put((1..=4).map(|n| record(n, 10)).collect()).await;
    backend.flush().await.unwrap();
    backend.put(vec![record(1, 20), record(1, 30), record(5, 10)]).await;
    backend.remove(vec![key(2)]).await;
    assert!(mock.damage(key(3)) && mock.delete(key(4)));
    assert!(!mock.damage(key(9)) && !mock.delete(key(9)));
    mock.power_loss();
    assert_eq!((mock.keys(), mock.used_bytes()), (vec![key(1), key(2), key(3)], 30));
    assert_eq!(wrong_bytes(&backend, 3).await, 1);
}

#[tokio::test]
async fn a_resize_moves_the_limit_unless_the_records_or_the_device_forbid_it() {
    let backend = open(&MockFactory, Value::Null).await;
    put(&backend, 1, 60).await.unwrap();
    assert_eq!(backend.resize(59).await.unwrap_err().kind(), ErrorKind::Full);
    backend.resize(100).await.unwrap();
    assert_eq!(put(&backend, 2, 41).await.unwrap_err().kind(), ErrorKind::Full);
    backend.resize(101).await.unwrap();
    put(&backend, 2, 41).await.unwrap();

    let small = open(&MockFactory, json!({"capacity": "100B"})).await;
    small.resize(50).await.unwrap();
    assert_eq!(small.resize(101).await.unwrap_err().kind(), ErrorKind::Full);
    small.resize(100).await.unwrap();
}
