//! The suite passes sound backends, fails broken ones for the right reason, and spares a store.
//! Broken plugins in C are in the tests of `kvrack plugin`.
#![cfg(test)]

use std::{
    future,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_backend::{
    Backend, Cursor, Description, Factory, Found, Header, Info, Key, Listing, Page, Read, Record,
    Result, Settings, async_trait,
};
use kvrack_conformance::{Report, run};
use kvrack_mock::{Fault, Mock, MockFactory, Op};
use serde_json::{Value, json};

fn settings(options: Value) -> Settings {
    Settings::new("test", Some(16 << 20), options)
}

fn skipped(report: &Report) -> Vec<&str> {
    report.skipped.iter().map(|skip| skip.check).collect()
}

#[track_caller]
fn assert_fails(report: &Report, check: &str, problem: &str) {
    let found = report.failed.iter().any(|f| f.check == check && f.problem.contains(problem));
    assert!(found && !report.is_ok(), "expected {check} to fail with {problem:?}:\n{report}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_mock_passes_all_that_applies_to_memory() {
    let report = run(&MockFactory, &Settings::new("test", None, json!({}))).await;
    report.assert_passed();
    assert_eq!(
        skipped(&report),
        [
            "peek",
            "reopen",
            "segments",
            "device_buffers",
            "touch",
            "headers",
            "purge",
            "drops",
            "borrow",
            "metrics"
        ]
    );
}

#[tokio::test]
async fn a_mock_that_gives_headers_passes_their_check() {
    let report = run(&Mock::new("m").shared().giving_headers(), &settings(json!({}))).await;
    report.assert_passed();
    assert!(["headers", "wipe"].iter().all(|check| report.passed.contains(check)), "{report}");
}

/// Stores a record of `len` bytes that is not the suite's.
async fn occupy(mock: &Mock, settings: &Settings, len: usize) -> Key {
    let key = Key::new([1; 32]);
    let record = Record { key, header: Header::default(), payload: vec![7; len].into() };
    mock.open(settings).await.unwrap().put(vec![record]).await.remove(0).unwrap();
    key
}

#[tokio::test(start_paused = true)]
async fn a_run_keeps_to_the_free_room_of_a_store_and_leaves_it_as_it_found_it() {
    for (len, stores) in [(100, true), (13 << 20, true), (16 << 20, false)] {
        let (mock, settings) = (Mock::new("m").persistent(), settings(json!({"latency": "5ms"})));
        let key = occupy(&mock, &settings, len).await;
        let report = run(&mock, &settings).await;
        report.assert_passed();
        assert_eq!(report.passed.contains(&"reopen"), stores, "{report}");
        assert!(report.to_string().contains("skipped  purge: the store holds other records"));
        assert_eq!((mock.keys(), mock.used_bytes()), (vec![key], len as u64));
    }
}

#[tokio::test]
async fn a_shared_store_in_use_gets_little() {
    let (mock, settings) = (Mock::new("m").shared(), Settings::new("test", None, json!({})));
    occupy(&mock, &settings, 100).await;
    let report = run(&mock, &settings).await;
    report.assert_passed();
    assert!(report.to_string().contains("limits allowed 4194304 of 67108864 bytes"), "{report}");
}

#[tokio::test]
async fn a_read_only_run_writes_nothing_and_says_what_it_skipped() {
    let (mock, mut settings) = (Mock::new("m").shared(), settings(json!({})));
    settings.read_only = true;
    let report = run(&mock, &settings).await;
    report.assert_passed();
    assert_eq!([Op::Put, Op::Remove, Op::Touch, Op::Flush].map(|op| mock.count(op)), [0; 4]);
    assert!(report.passed.contains(&"absent_keys"));
    assert!(report.to_string().contains("skipped  sizes: it writes, and the tier is read-only"));
}

#[tokio::test(start_paused = true)]
async fn touches_outlast_a_short_expiry() {
    let mock = Mock::new("m").shared().expiring(Duration::from_secs(4));
    let start = tokio::time::Instant::now();
    run(&mock, &settings(json!({}))).await.assert_passed();
    assert_eq!((mock.count(Op::Touch), start.elapsed().as_secs()), (12, 6));
}

#[tokio::test]
async fn checks_that_do_not_fit_a_small_tier_say_what_they_need() {
    let report = run(&MockFactory, &Settings::new("test", Some(64 << 10), json!({}))).await;
    report.assert_passed();
    assert!(report.to_string().contains("skipped  overwrite: needs a capacity of 160000 bytes"));
}

#[tokio::test]
async fn a_backend_that_does_not_open_fails_with_its_own_message() {
    let report = run(&MockFactory, &settings(json!({"latncy": "1s"}))).await;
    assert_fails(&report, "open", "latency");
    assert!(report.passed.is_empty());
}

#[tokio::test]
async fn each_fault_of_the_mock_fails_the_check_that_meets_it() {
    for (op, fault, check, problem) in [
        // One damaged byte can look like that of a buffer that was back, which has another message.
        (Op::Put, Fault::Damage, "sizes", "a payload of 1 bytes"),
        (Op::Contains, Fault::Error, "mixed_batch", "contains: the mock failed"),
        (Op::Remove, Fault::Error, "remove", "remove: the mock failed"),
        (Op::Scan, Fault::Error, "scan", "scan: the mock failed"),
        (Op::Wipe, Fault::Error, "wipe", "wipe: the mock failed"),
        (Op::Flush, Fault::Error, "close", "flush: the mock failed"),
    ] {
        let mock = Mock::new("m");
        mock.fail(op, fault);
        assert_fails(&run(&mock, &settings(json!({}))).await, check, problem);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hang_fails_one_check_and_skips_the_rest() {
    let mock = Mock::new("m");
    mock.fail(Op::Get, Fault::Hang);
    let report = run(&mock, &settings(json!({}))).await;
    assert_fails(&report, "absent_keys", "no answer within 60s");
    assert_eq!(report.passed[..2], ["open", "close"]);
    assert!(mock.keys().is_empty());
}

#[tokio::test(start_paused = true)]
async fn each_bug_fails_the_check_that_is_meant_for_it() {
    for (bug, check, problem) in [
        (Bug::ShortKeys, "similar_keys", "get reported"),
        (Bug::ReversesAnswers, "mixed_batch", "contains"),
        (Bug::LosesAResult, "sizes", "remove gave 0 results for 1 items"),
        (Bug::KeepsTheFirstRecord, "overwrite", "get reported 5000 bytes"),
        (Bug::HidesDamage, "short_buffer", "gave Ok(None)"),
        (Bug::ScansOnePage, "scan", "are not listed"),
        (Bug::ScansInCircles, "survey", "a cursor is empty, or was given before"),
        (Bug::HangsOnceClosed, "close_in_flight", "no answer within"),
        (Bug::GivesNoHeaderBytes, "headers", "another header"),
        (Bug::WipesRecords, "wipe", "get found nothing"),
        (Bug::Panics, "survey", "the backend panicked: no scan"),
    ] {
        let factory = BuggyFactory(Mock::new("m").persistent().giving_headers(), bug);
        assert_fails(&run(&factory, &settings(json!({}))).await, check, problem);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_purged_from_a_store_whose_scan_failed() {
    let factory = BuggyFactory(Mock::new("m").persistent(), Bug::ScansOnePage);
    let report = run(&factory, &settings(json!({}))).await.to_string();
    assert!(report.contains("skipped  purge: `scan` did not pass"), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_store_whose_flush_does_nothing_is_told_that_its_durability_went_untested() {
    for (mock, is_told) in [(Mock::new("m").persistent(), true), (Mock::new("m"), false)] {
        let report = run(&BuggyFactory(mock, Bug::NeverFlushes), &settings(json!({}))).await;
        assert_eq!(report.to_string().contains("note     durability went untested"), is_told);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    /// None of these passes a flush on, and this one has no other bug.
    NeverFlushes,
    ShortKeys,
    ReversesAnswers,
    LosesAResult,
    KeepsTheFirstRecord,
    HidesDamage,
    ScansOnePage,
    ScansInCircles,
    HangsOnceClosed,
    GivesNoHeaderBytes,
    WipesRecords,
    Panics,
}

struct BuggyFactory(Mock, Bug);

#[async_trait]
impl Factory for BuggyFactory {
    fn name(&self) -> &str {
        "buggy"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.0.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let sound = self.0.open(settings).await?;
        Ok(Arc::new(Buggy { sound, bug: self.1, is_closed: false.into() }))
    }
}

struct Buggy {
    sound: Arc<dyn Backend>,
    bug: Bug,
    is_closed: AtomicBool,
}

impl Buggy {
    fn key(&self, key: Key) -> Key {
        let mut bytes = *key.as_bytes();
        if self.bug == Bug::ShortKeys {
            bytes[16..].fill(0);
        }
        Key::new(bytes)
    }
}

#[async_trait]
impl Backend for Buggy {
    fn info(&self) -> Info {
        self.sound.info()
    }

    async fn put(&self, mut records: Vec<Record>) -> Vec<Result<()>> {
        records.iter_mut().for_each(|record| record.key = self.key(record.key));
        if self.bug == Bug::KeepsTheFirstRecord
            && self.sound.contains(vec![records[0].key]).await != [Ok(None)]
        {
            return vec![Ok(()); records.len()];
        }
        self.sound.put(records).await
    }

    async fn get(&self, mut reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        if self.bug == Bug::HangsOnceClosed && self.is_closed.load(Relaxed) {
            return future::pending().await;
        }
        reads.iter_mut().for_each(|read| read.key = self.key(read.key));
        let hide = |error| if self.bug == Bug::HidesDamage { Ok(None) } else { Err(error) };
        self.sound.get(reads).await.into_iter().map(|answer| answer.or_else(hide)).collect()
    }

    async fn contains(&self, mut keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        if self.bug == Bug::ReversesAnswers {
            keys.reverse();
        }
        self.sound.contains(keys.into_iter().map(|key| self.key(key)).collect()).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let results = self.sound.remove(keys.into_iter().map(|key| self.key(key)).collect()).await;
        results.into_iter().skip(usize::from(self.bug == Bug::LosesAResult)).collect()
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        assert!(self.bug != Bug::Panics, "no scan");
        if self.bug == Bug::ScansInCircles {
            return Ok(Page { listings: vec![], next: Some(Cursor::at(cursor.position() ^ 1)) });
        }
        let page = self.sound.scan(cursor).await?;
        Ok(Page { next: page.next.filter(|_| self.bug != Bug::ScansOnePage), ..page })
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        let mut listings = self.sound.headers(keys).await;
        if self.bug == Bug::GivesNoHeaderBytes {
            listings.iter_mut().flatten().flatten().for_each(|it| it.header = Header::default());
        }
        listings
    }

    async fn wipe(&self) -> Result<()> {
        if self.bug == Bug::WipesRecords {
            let listings = self.sound.scan(Cursor::default()).await?.listings;
            self.sound.remove(listings.iter().map(|it| it.key).collect()).await;
        }
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        self.is_closed.store(true, Relaxed);
        Ok(())
    }
}
