//! A manager over `cpu` and mocks, and the one oracle: a payload is a function of its key.

use std::path::PathBuf;

use futures_util::FutureExt;
use kvrack_backend::Key;
use kvrack_cpu::CpuFactory;
use kvrack_manager::{Builder, Chain, Config, Lease, Manager, Namespace, Status, TierStatus, Wait};
use kvrack_mock::Mock;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) const PAGE: usize = 4096;
pub(crate) const MIB: usize = 1 << 20;

/// What outlives a manager: a persistent mock of type `slow`, and the state folder.
pub(crate) struct Rig {
    pub(crate) slow: Mock,
    pub(crate) state: TempDir,
    pub(crate) staging: usize,
    /// Each letter stands for one of `encryption.key_files`.
    pub(crate) keys: &'static str,
}

impl Rig {
    pub(crate) fn new() -> Self {
        let state = tempfile::tempdir().unwrap();
        Self { slow: Mock::new("slow").persistent(), state, staging: 4 * MIB, keys: "" }
    }

    pub(crate) fn builder(&self, tiers: &[Value]) -> Builder {
        let pool = json!({"staging": bytes(self.staging)});
        let mut config = json!({"state_dir": self.state.path(), "pool": pool, "tiers": tiers});
        if !self.keys.is_empty() {
            let files: Vec<_> = self.keys.chars().map(|letter| self.key_file(letter)).collect();
            config["encryption"] = json!({"key_files": files});
        }
        let builder = Manager::builder(Config::from_value(config).unwrap());
        builder.backend(CpuFactory).backend(self.slow.clone())
    }

    fn key_file(&self, letter: char) -> PathBuf {
        let file = self.state.path().join(format!("{letter}.key"));
        std::fs::write(&file, letter.to_string().repeat(64)).unwrap();
        file
    }

    /// Another host with the same mock, or this one in a new container.
    pub(crate) fn with_new_state(&self) -> Self {
        Self { slow: self.slow.clone(), keys: self.keys, ..Self::new() }
    }

    pub(crate) async fn open(&self, tiers: &[Value]) -> Manager {
        self.builder(tiers).open().await.unwrap()
    }

    /// A manager with `chain` in the mock alone.
    pub(crate) async fn cold(&self, tiers: &[Value], chain: &Chain, len: usize) -> Manager {
        let for_marks = if self.keys.is_empty() { 0 } else { 1000 };
        let manager = self.open(&[slow(chain.len() * len + for_marks)]).await;
        assert_eq!(put(&manager, chain, len).await, chain.len());
        manager.close().await.unwrap();
        self.open(tiers).await
    }
}

/// The keys of a mock's records, without that of its clear marks.
pub(crate) fn records(mock: &Mock) -> Vec<Key> {
    mock.keys().into_iter().filter(|key| !key.as_bytes().ends_with(&[0xff; 16])).collect()
}

pub(crate) fn bytes(count: usize) -> String {
    format!("{count} B")
}

pub(crate) fn cpu(capacity: usize) -> Value {
    json!({"type": "cpu", "capacity": bytes(capacity)})
}

pub(crate) fn slow(capacity: usize) -> Value {
    json!({"type": "slow", "capacity": bytes(capacity)})
}

pub(crate) fn with(mut tier: Value, key: &str, value: Value) -> Value {
    tier[key] = value;
    tier
}

pub(crate) fn chain_in(namespace: &Namespace, prompt: u32, chunks: usize) -> Chain {
    namespace.chain(&vec![prompt; chunks * namespace.chunk_tokens()]).unwrap()
}

/// The first `chunks` chunks of a prompt that shares nothing with any other.
pub(crate) fn chain(prompt: u32, chunks: usize) -> Chain {
    chain_in(&Namespace::builder("model").chunk_tokens(1).build().unwrap(), prompt, chunks)
}

pub(crate) fn payload(key: &Key, len: usize) -> Vec<u8> {
    // A period that divides no page, so that a page in the wrong place shows.
    let mut bytes = key.as_bytes()[..31].repeat(len.div_ceil(31));
    bytes.truncate(len);
    bytes
}

pub(crate) async fn put_as(manager: &Manager, chain: &Chain, len: usize, wait: Wait) -> usize {
    let mut store = manager.store(chain, 0..chain.len(), len, wait).unwrap();
    while let Some(mut slot) = store.next().await {
        slot.buffer.bytes_mut().unwrap().copy_from_slice(&payload(&chain.keys()[slot.index], len));
        store.commit(slot);
    }
    store.finish().await.unwrap()
}

pub(crate) async fn put(manager: &Manager, chain: &Chain, len: usize) -> usize {
    put_as(manager, chain, len, Wait::ForRoom).await
}

/// How many chunks a lease loads. Each must have exactly the right bytes.
pub(crate) async fn load(lease: &Lease, chain: &Chain, len: usize) -> usize {
    let (mut load, mut loaded) = (lease.load(0..chain.len()), 0);
    while let Some(chunk) = load.next().await {
        assert!(chunk.bytes().unwrap() == payload(&chain.keys()[loaded], len), "chunk {loaded}");
        loaded += 1;
    }
    loaded
}

pub(crate) async fn get(manager: &Manager, chain: &Chain, len: usize) -> usize {
    load(&manager.lookup(chain).await, chain, len).await
}

pub(crate) async fn hits(manager: &Manager, chain: &Chain) -> usize {
    manager.lookup(chain).await.chunks()
}

pub(crate) fn status(manager: &Manager) -> Status {
    manager.status().now_or_never().unwrap().unwrap()
}

pub(crate) fn tier(manager: &Manager, name: &str) -> TierStatus {
    status(manager).tiers.into_iter().find(|tier| tier.name == name).unwrap()
}

/// Lets every task run until it waits, and moves the paused clock on.
pub(crate) async fn pass(seconds: u64) {
    tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
}

/// No lease, no queued byte, no buffer but those that RAM caches, and no record but the index's.
pub(crate) async fn assert_at_rest(rig: &Rig, manager: &Manager) {
    pass(100).await;
    let _ = manager.flush().await;
    let status = status(manager);
    let of_type = |name: &'static str| status.tiers.iter().filter(move |tier| tier.backend == name);
    assert_eq!(status.leases, 0);
    assert!(status.tiers.iter().all(|tier| tier.queued_bytes == 0), "{status:?}");
    assert!(
        status.tiers.iter().all(|tier| tier.shared || Some(tier.used_bytes) <= tier.capacity_bytes),
        "{status:?}"
    );
    assert_eq!(status.pool.used_bytes, of_type("cpu").map(|tier| tier.used_bytes).sum::<u64>());
    assert_eq!(records(&rig.slow).len() as u64, of_type("slow").map(|it| it.chunks).sum::<u64>());
}
