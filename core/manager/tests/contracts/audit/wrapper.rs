//! An audited backend is the same backend.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use kvrack_backend::*;
use kvrack_cpu::CpuFactory;
use kvrack_manager::{Config, service};
use kvrack_mock::{Fault, Mock, Op};
use serde_json::{Value, json};

use super::{audited, lines, outcomes};
use crate::rig::*;

const KEY: Key = Key::new([7; 32]);

pub(super) fn wrap(backend: Arc<dyn Backend>, tier: Value) -> Arc<dyn Backend> {
    let config = Config::from_value(json!({"state_dir": "/unused", "tiers": [tier]})).unwrap();
    service::audited(backend, &config.tiers[0]).unwrap()
}

pub(super) fn settings() -> Settings {
    Settings::new("tier", Some(16 << 20), json!({}))
}

struct Wrapping(&'static dyn Factory, Value);

#[async_trait]
impl Factory for Wrapping {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn capabilities(&self) -> &[Capability] {
        self.0.capabilities()
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.0.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(wrap(self.0.open(settings).await?, self.1.clone()))
    }
}

#[tokio::test]
async fn it_passes_the_conformance_suite() {
    for factory in [&CpuFactory as &dyn Factory, &kvrack_mock::MockFactory] {
        let rig = Rig::new();
        let wrapping = Wrapping(factory, audited(&rig, cpu(MIB), json!({})));
        kvrack_conformance::run(&wrapping, &settings()).await.assert_passed();
        assert!(!lines(&rig, "get").is_empty());
    }
}

/// Gives an answer of its own to every optional call, and misbehaves in the others.
struct Odd;

fn odd_text() -> String {
    "\"\\\n\0é".repeat(1000)
}

#[async_trait]
impl Backend for Odd {
    fn info(&self) -> Info {
        let mut info = Info::new(Storage::Shared);
        (info.takes_device_buffers, info.registers_segments, info.drops_records) =
            (true, true, true);
        info
    }

    async fn put(&self, _: Vec<Record>) -> Vec<Result<()>> {
        Vec::new()
    }

    async fn get(&self, _: Vec<Read>) -> Vec<Result<Option<Found>>> {
        Vec::new()
    }

    async fn contains(&self, _: Vec<Key>) -> Vec<Result<Option<usize>>> {
        panic!("on purpose")
    }

    async fn remove(&self, _: Vec<Key>) -> Vec<Result<()>> {
        Vec::new()
    }

    async fn scan(&self, _: Cursor) -> Result<Page> {
        Err(Error::input(odd_text()))
    }

    async fn touch(&self, _: Vec<Key>) -> Vec<Result<()>> {
        vec![Err(Error::input("touch"))]
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        keys.into_iter()
            .map(|key| Ok(Some(Listing { key, header: Header::default(), len: 6 })))
            .collect()
    }

    async fn wipe(&self) -> Result<()> {
        Err(Error::input("wipe"))
    }

    async fn purge(&self, filter: KeyFilter, _: Cursor) -> Result<Purged> {
        Ok(Purged { count: filter.bits, next: None })
    }

    async fn register(&self, _: Segment) -> Result<()> {
        Err(Error::input("register"))
    }

    async fn unregister(&self, segment: u64) -> Result<()> {
        Err(Error::input(segment.to_string()))
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        Err(Error::input(capacity.to_string()))
    }

    fn dropped(&self, at_most: usize) -> Vec<Key> {
        vec![KEY; at_most]
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        vec![("odd".into(), 1.0)]
    }
}

#[tokio::test]
async fn every_capability_is_passed_through_and_logged() {
    let rig = Rig::new();
    let backend = wrap(Arc::new(Odd), audited(&rig, cpu(MIB), json!({})));
    let options =
        kvrack_memory::PoolOptions { capacity: 4 << 20, preallocate: true, ..Default::default() };
    let pool = kvrack_memory::Pool::new(&options, tokio::runtime::Handle::current()).unwrap();
    let segment = pool.reserve(PAGE).ok().unwrap().segment().unwrap();
    assert_eq!((backend.info(), backend.metrics()), (Odd.info(), Odd.metrics()));
    assert_eq!(backend.touch(vec![KEY]).await, [Err(Error::input("touch"))]);
    assert_eq!(backend.register(segment).await, Err(Error::input("register")));
    assert_eq!(backend.unregister(3).await, Err(Error::input("3")));
    assert_eq!(backend.resize(4).await, Err(Error::input("4")));
    assert_eq!(backend.wipe().await, Err(Error::input("wipe")));
    assert_eq!(backend.headers(vec![KEY]).await, Odd.headers(vec![KEY]).await);
    assert_eq!(backend.dropped(2), [KEY; 2]);
    let filter = KeyFilter { mask: 0, bits: 5 };
    assert_eq!(backend.purge(filter, Cursor::default()).await.unwrap().count, 5);
    backend.close().await.unwrap();
    for operation in ["touch", "register", "unregister", "resize", "wipe"] {
        assert_eq!(outcomes(&rig, operation), ["error"]);
    }
    assert_eq!(outcomes(&rig, "dropped"), ["ok", "ok"]);
    assert_eq!(lines(&rig, "purge")[0]["count"], 5);
    assert_eq!(lines(&rig, "contains")[0]["size"], 6);
}

#[tokio::test]
async fn a_panic_a_missing_result_and_any_error_text_make_valid_lines() {
    let rig = Rig::new();
    let backend = wrap(Arc::new(Odd), audited(&rig, cpu(MIB), json!({})));
    assert!(AssertUnwindSafe(backend.contains(vec![KEY])).catch_unwind().await.is_err());
    assert!(backend.remove(vec![KEY]).await.is_empty());
    assert!(backend.scan(Cursor::default()).await.is_err());
    backend.close().await.unwrap();
    assert_eq!([outcomes(&rig, "contains"), outcomes(&rig, "remove")], [["unanswered"]; 2]);
    assert_eq!(lines(&rig, "scan")[0]["error"], String::from_iter(odd_text().chars().take(400)));
}

#[tokio::test(start_paused = true)]
async fn reading_back_keeps_within_its_memory_and_gives_a_checksum_without_a_header() {
    let (rig, mock) = (Rig::new(), Mock::new("mock"));
    let inner = mock.open(&Settings::new("tier", None, json!({}))).await.unwrap();
    let backend = wrap(inner, audited(&rig, cpu(MIB), json!({"read_back": true})));
    let payload = Buffer::from(vec![1; 24 * MIB]);
    let record =
        |n| Record { key: Key::new([n; 32]), header: Header::default(), payload: payload.clone() };
    let gate = mock.gate(Op::Get);
    let (results, ()) = tokio::join!(backend.put((0..3).map(record).collect()), async {
        gate.arrived(2).await;
        pass(1).await;
        assert_eq!(mock.count(Op::Get), 2);
        gate.open();
    });
    assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
    backend.close().await.unwrap();
    let sum = format!("{:016x}", kvrack_kernels::checksum(&[payload.bytes().unwrap()]));
    assert_eq!(lines(&rig, "read_back").iter().filter(|it| it["checksum"] == sum).count(), 3);
}

async fn only_record(backend: &dyn Backend) -> Record {
    let Listing { key, header, len } =
        backend.scan(Cursor::default()).await.unwrap().listings.remove(0);
    Record { key, header, payload: payload(&key, len).into() }
}

/// A record as a manager stores it. Each has a stamp of its own.
async fn stored_record() -> Record {
    let rig = Rig::new();
    rig.cold(&[slow(MIB)], &chain(1, 1), PAGE).await.close().await.unwrap();
    only_record(&*rig.slow.open(&settings()).await.unwrap()).await
}

/// `record` with one byte of its header changed, and the header's checksum made to fit or not.
fn altered(record: &Record, at: usize, is_sealed: bool) -> Record {
    let mut bytes = record.header.as_bytes().to_vec();
    bytes[at] ^= 1;
    let (body, sum) = bytes.split_last_chunk_mut().unwrap();
    if is_sealed {
        *sum = kvrack_kernels::checksum(&[record.key.as_bytes(), body]).to_le_bytes();
    }
    Record { header: Header::new(&bytes).unwrap(), ..record.clone() }
}

#[tokio::test(start_paused = true)]
async fn reading_back_from_a_shared_tier_takes_only_another_copy_of_the_same_chunk() {
    let (ours, stamp, tenant) = (stored_record().await, 8, 32);
    for (at, is_sealed, is_right) in
        [(stamp, true, true), (stamp, false, false), (tenant, true, false)]
    {
        let (rig, mock) = (Rig::new(), Mock::new("mock").shared());
        let inner = mock.open(&settings()).await.unwrap();
        let backend = wrap(inner.clone(), audited(&rig, cpu(MIB), json!({"read_back": true})));
        let gate = mock.gate(Op::Get);
        let (results, ()) = tokio::join!(backend.put(vec![ours.clone()]), async {
            gate.arrived(1).await;
            inner.put(vec![altered(&ours, at, is_sealed)]).await.remove(0).unwrap();
            gate.open();
        });
        assert_eq!([results[0].is_ok(), mock.keys() == [ours.key]], [is_right; 2], "{at}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_back_that_fails_removes_the_record_unless_the_tier_is_shared() {
    for (mock, left) in [(Mock::new("mock"), 0), (Mock::new("mock").shared(), 1)] {
        let (rig, inner) = (Rig::new(), mock.open(&settings()).await.unwrap());
        let backend = wrap(inner, audited(&rig, cpu(MIB), json!({"read_back": true})));
        mock.fail(Op::Get, Fault::Error);
        assert!(backend.put(vec![stored_record().await]).await[0].is_err());
        assert_eq!(mock.keys().len(), left);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scan_reports_a_damaged_header_even_where_it_is_left_out() {
    let (rig, inner) = (Rig::new(), Mock::new("mock").open(&settings()).await.unwrap());
    let backend = wrap(inner, audited(&rig, cpu(MIB), json!({"exclude": "scan"})));
    let sound = stored_record().await;
    for record in [altered(&sound, 8, false), sound] {
        backend.put(vec![record]).await.remove(0).unwrap();
        only_record(&*backend).await;
    }
    backend.close().await.unwrap();
    assert_eq!(outcomes(&rig, "scan"), ["wrong_bytes"]);
}
