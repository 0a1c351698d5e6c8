//! The tests that start a MinIO, and what they share.

mod credentials;
mod faults;
mod objects;
mod opening;
mod proxies;
mod rotation;

use std::{env, ffi::OsStr, process::Command, sync::Arc, thread, time::Duration};

use kvrack_backend::{
    Backend, BufferMut, Cursor, Factory, Header, Key, Listing, Read, Record, Result, Settings,
};
use kvrack_s3::S3Factory;
use kvrack_test_servers::{Minio, Proxy};
use serde_json::{Value, json};

const PART: usize = 5 << 20;
/// Three parts, the last of one byte.
const LARGE: usize = 2 * PART + 1;
const KEYS: [&str; 3] = ["access_key_id", "secret_access_key", "session_token"];
const PATIENT: Duration = Duration::from_secs(120);

fn with(mut options: Value, key: &str, value: impl Into<Value>) -> Value {
    options[key] = value.into();
    options
}

fn settings(options: Value) -> Settings {
    let mut settings = Settings::new("s3", None, with(options, "part_size", json!("5MiB")));
    settings.timeout = PATIENT;
    settings
}

async fn open(options: Value) -> Arc<dyn Backend> {
    S3Factory.open(&settings(options)).await.unwrap()
}

/// A backend behind a proxy that has counted nothing yet.
async fn proxied() -> (Minio, Proxy, Arc<dyn Backend>) {
    let minio = Minio::start();
    let proxy = Proxy::to(minio.port());
    let s3 = open(minio.options_at(proxy.port())).await;
    proxy.reset_counts();
    (minio, proxy, s3)
}

fn key(number: u8) -> Key {
    Key::new([number; 32])
}

fn name(number: u8) -> String {
    format!("v1/{number:02x}/{}", key(number))
}

/// Its pattern has a prime period, so that a misplaced part shows.
fn record(number: u8, len: usize) -> Record {
    let pattern: Vec<u8> = (0..251).map(|byte| byte ^ number).collect();
    let mut payload = pattern.repeat(len.div_ceil(pattern.len()));
    payload.truncate(len);
    Record { key: key(number), header: Header::new(&[number]).unwrap(), payload: payload.into() }
}

async fn put(s3: &dyn Backend, record: &Record) -> Result<()> {
    s3.put(vec![record.clone()]).await.remove(0)
}

async fn put_small(s3: &dyn Backend, count: u8) -> Vec<Key> {
    let results = s3.put((0..count).map(|number| record(number, 10)).collect()).await;
    assert_eq!(results, vec![Ok(()); count.into()]);
    (0..count).map(key).collect()
}

/// Whether the record is there, in which case it must be right.
async fn finds_in(s3: &dyn Backend, record: &Record, room: usize) -> Result<bool> {
    let read = Read { key: record.key, into: BufferMut::zeroed(room) };
    let Some(found) = s3.get(vec![read]).await.remove(0)? else { return Ok(false) };
    assert_eq!(found.header, record.header);
    assert!(found.buffer.bytes()?[..found.len] == *record.payload.bytes()?, "wrong bytes");
    Ok(true)
}

async fn finds(s3: &dyn Backend, record: &Record) -> Result<bool> {
    finds_in(s3, record, record.payload.len()).await
}

/// The keys, and the number of pages.
async fn scan(s3: &dyn Backend) -> (Vec<Key>, usize) {
    let (mut keys, mut pages, mut next) = (Vec::new(), 0, Some(Cursor::default()));
    while let Some(cursor) = next {
        let page = s3.scan(cursor).await.unwrap();
        keys.extend(page.listings.iter().map(|listing| listing.key));
        (pages, next) = (pages + 1, page.next);
    }
    (keys, pages)
}

async fn until(done: impl Fn() -> bool) {
    let polling = async {
        while !done() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(PATIENT / 2, polling).await.unwrap();
}

type Answer = Result<Option<Listing>>;

/// Repeats a lookup of an absent key until its answer is as wanted, and gives that.
async fn look_up_until(s3: &dyn Backend, wanted: fn(&Answer) -> bool) -> Answer {
    let polling = async {
        loop {
            let answer = s3.headers(vec![key(200)]).await.remove(0);
            if wanted(&answer) {
                return answer;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(PATIENT / 2, polling).await.unwrap()
}

const CHILD_INPUT: &str = "KVRACK_TEST_S3_CHILD";

/// What [`in_child`] has passed to this process, if it started it.
fn child_input() -> Option<Value> {
    Some(serde_json::from_str(&env::var(CHILD_INPUT).ok()?).unwrap())
}

/// Runs the current test in a process that has only these variables. A failure gives its output.
fn in_child(input: &Value, variables: &[(&str, impl AsRef<OsStr>)]) -> Result<(), String> {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env_clear()
        .envs([("AWS_EC2_METADATA_DISABLED", "true"), (CHILD_INPUT, &input.to_string())])
        .env("HOME", home.path())
        .envs(variables.iter().map(|(name, value)| (name, value)))
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stdout).into_owned();
    if log.contains(" 1 passed") { Ok(()) } else { Err(log) }
}

/// `options` with no keys, which leaves the credentials to the standard chain.
fn without_keys(mut options: Value) -> Value {
    for key in KEYS {
        options[key] = Value::Null;
    }
    options
}
