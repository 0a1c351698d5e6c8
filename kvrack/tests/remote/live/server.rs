//! A running `kvrack serve` with RAM, a disk, an `mmap` store and a shared tier, and a search of
//! all that it holds.

use std::{
    fs,
    io::{ErrorKind, Read},
    path::PathBuf,
    time::{Duration, Instant},
};

use kvrack::{Chain, Manager, Namespace};
use rustix::fs::SeekFrom;
use serde_json::{Value, json};

use super::{PATIENCE, store::Store};
use crate::{
    host::with,
    rig::{CHUNK, Process, put},
    sandbox::{Run, Sandbox},
};

pub(super) struct Server {
    pub(super) client: Manager,
    process: Process,
    pub(super) sandbox: Sandbox,
}

/// With these `keys` added, and `tier_keys` added to each tier but RAM.
pub(super) fn config(store: &Store, keys: Value, tier_keys: &Value) -> Value {
    let stores = [
        json!({"type": "disk", "capacity": "16MiB", "options": {"path": "disk"}}),
        json!({"type": "mmap", "capacity": "16MiB", "options": {"path": "mmap", "blob_size": "1MiB"}}),
        with(store.tier(), json!({"name": "shared", "lookup_timeout": "1500ms", "timeout": "1m"})),
    ];
    let stores = stores.map(|tier| with(tier, tier_keys.clone()));
    let tiers = [&[json!({"type": "cpu", "capacity": "8MiB"})][..], &stores].concat();
    let (server, pool) = (json!({"socket": "kv.sock"}), json!({"staging": "8MiB"}));
    with(json!({"state_dir": "state", "server": server, "pool": pool, "tiers": tiers}), keys)
}

impl Server {
    pub(super) async fn plain(store: &Store) -> Self {
        Self::start(Sandbox::new(), &config(store, json!({}), &json!({}))).await
    }

    /// Returns once every tier is ready.
    pub(super) async fn start(sandbox: Sandbox, config: &Value) -> Self {
        sandbox.write("kv.yaml", config.to_string());
        let process = Process::start(&mut sandbox.command("serve -c kv.yaml"), "ready");
        let client = kvrack::connect(sandbox.path("kv.sock")).await.unwrap();
        let is_ready = |tier: &kvrack::TierStatus| tier.state == kvrack::TierState::Ready;
        until(async || client.status().await.unwrap().tiers.iter().all(is_ready)).await;
        Self { client, process, sandbox }
    }

    pub(super) async fn stop(self) -> Sandbox {
        self.client.close().await.unwrap();
        assert!(self.process.terminate().success());
        self.sandbox
    }

    pub(super) async fn put(&self, chain: &Chain) {
        assert_eq!(put(&self.client, chain, CHUNK).await, chain.len());
        self.client.flush().await.unwrap();
    }

    pub(super) fn clear(&self, args: &str) -> Run {
        self.sandbox.run(&format!("clear -c kv.yaml {args}"))
    }

    /// Whether the chain's payloads are in its pool, in its `disk` store and in its `mmap` store.
    pub(super) fn holds(&self, chain: &Chain) -> [bool; 3] {
        let is_pool = |path: &PathBuf| {
            fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("memfd:kvrack-pool"))
        };
        let descriptors = self.sandbox.list(&format!("/proc/{}/fd", self.process.0.id()));
        let pool = descriptors.into_iter().filter(is_pool).collect();
        [pool, self.sandbox.list("disk"), self.sandbox.list("mmap")]
            .map(|files| has_payload(&contents(files), chain))
    }
}

/// The bytes of these files, without their holes. A running server may delete or shorten one at any
/// time, as it does when a clear has emptied it.
pub(super) fn contents(files: Vec<PathBuf>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for path in files {
        if path.is_dir() {
            bytes.extend(contents(path.read_dir().unwrap().map(|it| it.unwrap().path()).collect()));
            continue;
        }
        let (file, mut end) = match fs::File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => (opened.unwrap(), 0),
        };
        while let Ok(start) = rustix::fs::seek(&file, SeekFrom::Data(end))
            && let Ok(hole) = rustix::fs::seek(&file, SeekFrom::Hole(start))
        {
            end = hole;
            rustix::fs::seek(&file, SeekFrom::Start(start)).unwrap();
            (&file).take(end - start).read_to_end(&mut bytes).unwrap();
        }
    }
    bytes
}

pub(super) fn has(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

/// A payload is its key over and over, and a header has no key twice in a row.
pub(super) fn has_payload(bytes: &[u8], chain: &Chain) -> bool {
    chain.keys().iter().any(|key| has(bytes, &key.as_bytes().repeat(2)))
}

pub(super) fn prompt_of(model: &str, salt: &str, chunks: usize) -> Chain {
    let namespace = Namespace::builder(model).salt(salt).chunk_tokens(1).build().unwrap();
    namespace.chain(&vec![1; chunks]).unwrap()
}

pub(super) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
