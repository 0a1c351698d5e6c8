//! The suite passes sound backends, and fails broken ones for the right reason.
#![cfg(test)]

use std::sync::Arc;

use kvrack_backend::{
    Backend, Cursor, Description, Factory, Found, Header, Info, Key, Page, Read, Record, Result,
    Settings, async_trait,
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
    assert_eq!(skipped(&report), ["lend", "reopen"]);
}

#[tokio::test(start_paused = true)]
async fn a_run_leaves_a_slow_persistent_store_as_it_found_it() {
    let (mock, settings) = (Mock::new("m").persistent(), settings(json!({"latency": "5ms"})));
    let key = Key::new([1; 32]);
    let record = Record { key, header: Header::default(), payload: vec![7; 100].into() };
    mock.open(&settings).await.unwrap().put(vec![record]).await.remove(0).unwrap();
    let report = run(&mock, &settings).await;
    report.assert_passed();
    assert_eq!(skipped(&report), ["lend"]);
    assert_eq!((mock.keys(), mock.used_bytes()), (vec![key], 100));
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
        (Op::Put, Fault::Damage, "sizes", "came back different"),
        (Op::Get, Fault::ShortRead, "large_record", "get reported 2097152 bytes"),
        (Op::Contains, Fault::Error, "mixed_batch", "contains: the mock failed"),
        (Op::Remove, Fault::Error, "remove", "remove: the mock failed"),
        (Op::Scan, Fault::Error, "scan", "scan: the mock failed"),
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
    assert_fails(&report, "sizes", "no answer within 60s");
    assert_eq!(report.passed, ["open", "close"]);
    assert!(mock.keys().is_empty());
}

#[tokio::test]
async fn each_bug_fails_the_check_that_is_meant_for_it() {
    for (bug, check, problem) in [
        (Bug::ShortKeys, "similar_keys", "get reported"),
        (Bug::ReversesAnswers, "mixed_batch", "contains"),
        (Bug::LosesAResult, "sizes", "remove gave 0 results for 1 items"),
        (Bug::KeepsTheFirstRecord, "overwrite", "get reported 5000 bytes"),
        (Bug::HidesDamage, "short_buffer", "gave Ok(None)"),
        (Bug::ScansOnePage, "scan", "are not listed"),
        (Bug::NeverFlushes, "reopen", "get found nothing"),
        (Bug::Panics, "scan", "the backend panicked: no scan"),
    ] {
        let factory = BuggyFactory(Mock::new("m").persistent(), bug);
        assert_fails(&run(&factory, &settings(json!({}))).await, check, problem);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    ShortKeys,
    ReversesAnswers,
    LosesAResult,
    KeepsTheFirstRecord,
    HidesDamage,
    ScansOnePage,
    NeverFlushes,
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
        self.0.power_loss();
        Ok(Arc::new(Buggy { sound: self.0.open(settings).await?, bug: self.1 }))
    }
}

struct Buggy {
    sound: Arc<dyn Backend>,
    bug: Bug,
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
        let page = self.sound.scan(cursor).await?;
        Ok(Page { next: page.next.filter(|_| self.bug != Bug::ScansOnePage), ..page })
    }

    async fn flush(&self) -> Result<()> {
        if self.bug == Bug::NeverFlushes { Ok(()) } else { self.sound.flush().await }
    }
}
