//! Lookups of 128k tokens that all hit, and what the index costs as it grows.

use std::{cell::RefCell, hint::black_box, path::Path, time::Instant};

use kvrack_backend::{ALIGNMENT, Result};
use kvrack_manager::{Chain, Lease, Manager, Namespace, Wait};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    args::Args,
    harness::{Row, Unit, ensure, paired},
    served::serve,
    setup::{config, heap_bytes, open},
};

const TOKENS: usize = 128 << 10;
const CHUNKS: usize = TOKENS / 256;
/// In one round, each of another prompt.
const LOOKUPS: usize = 100;
pub(super) const SMALL_INDEX: usize = 10_240;
const BYTES_AN_ENTRY: f64 = 160.0;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let entries = args.entries as usize / CHUNKS * CHUNKS;
    // All stay open, so that none is built from memory that another has freed.
    let (large, cpu_bytes) = Cache::fill(scratch, "cpu", entries).await?;
    let (disk, disk_bytes) = Cache::fill(scratch, "disk", entries).await?;
    let (small, _) = Cache::fill(scratch, "cpu", SMALL_INDEX).await?;
    disk.manager.close().await?;

    let whole = async || Ok([small.look_up().await?[0]]);
    let [hashing] = paired(args.rounds, whole, async || Ok([hash_chains()])).await?;
    let [whole, index] =
        paired(args.rounds, async || large.look_up().await, async || small.look_up().await).await?;
    large.manager.close().await?;
    let served = serve(small.manager.clone(), config(scratch, json!({"type": "cpu"}), 1)?).await?;
    let remote = Cache { manager: served.client.clone(), ..small.clone() };
    let [remote_whole, remote_index] =
        paired(args.rounds, async || remote.look_up().await, async || small.look_up().await)
            .await?;
    small.manager.close().await?;

    let time = |work, against, costs| {
        Row::new("lookup", work, Unit::Microseconds(LOOKUPS), against, costs)
    };
    let weight = |tier, bytes| {
        let work = format!("RAM for each of {entries} entries, {tier}");
        Row::once("lookup", work, "bytes", bytes, ("the budget", BYTES_AN_ENTRY))
    };
    Ok(vec![
        time("128k tokens, with the lease".into(), "bare hash chain", &hashing),
        time(format!("the same among {entries} entries"), "among 10240", &whole),
        time("the same without the hashing".into(), "among 10240", &index),
        time("128k tokens, through a server".into(), "embedded", &remote_whole),
        time("the same without the hashing".into(), "embedded", &remote_index),
        weight("cpu", cpu_bytes),
        weight("disk", disk_bytes),
    ])
}

/// Prompts that all hit.
#[derive(Clone)]
pub(super) struct Cache {
    manager: Manager,
    namespace: Namespace,
    prompts: u32,
    random: RefCell<fastrand::Rng>,
}

impl Cache {
    /// A tier with this many entries, and the bytes outside the pool that each has taken. It has
    /// `lru`, since `bench eviction` measures what `learned` adds.
    async fn fill(scratch: &Path, backend: &str, entries: usize) -> Result<(Self, f64)> {
        let options = if backend == "disk" { json!({"path": "tier"}) } else { json!({}) };
        let capacity =
            entries * ALIGNMENT + if backend == "disk" { entries * ALIGNMENT / 2 } else { 0 };
        let before = heap_bytes()?;
        let manager = open(
            scratch,
            json!({"type": backend, "eviction": "lru", "options": options}),
            capacity,
        )
        .await?;
        let cache = Self::store(manager, entries).await?;
        let held = cache.manager.status().await?.tiers[0].chunks;
        ensure(held == entries as u64, "room for every entry")?;
        Ok((cache, heap_bytes()?.saturating_sub(before) as f64 / entries as f64))
    }

    /// Gives an empty manager this many entries.
    pub(super) async fn store(manager: Manager, entries: usize) -> Result<Self> {
        let (namespace, random) =
            (Namespace::builder("bench").build()?, fastrand::Rng::with_seed(1));
        let cache =
            Self { manager, namespace, prompts: (entries / CHUNKS) as u32, random: random.into() };
        for chain in cache.chains() {
            cache.manager.put(&chain?, &[[1]; CHUNKS], Wait::ForRoom).await?;
        }
        cache.manager.flush().await?;
        Ok(cache)
    }

    fn chains(&self) -> impl Iterator<Item = Result<Chain>> {
        (0..self.prompts).map(|prompt| self.namespace.chain(&vec![prompt; TOKENS]))
    }

    pub(super) async fn lease_all(&self) -> Result<Vec<Lease>> {
        let mut leases = Vec::new();
        for chain in self.chains() {
            leases.push(self.manager.lookup(&chain?).await);
        }
        Ok(leases)
    }

    /// For each lookup, the seconds from tokens to a released lease, and the part of them after the
    /// hashing.
    pub(super) async fn time(&self, lookups: usize) -> Result<Vec<[f64; 2]>> {
        let (mut tokens, mut times) = (vec![0; TOKENS], Vec::with_capacity(lookups));
        for _ in 0..lookups {
            tokens.fill(self.random.borrow_mut().u32(..self.prompts));
            let start = Instant::now();
            let chain = self.namespace.chain(&tokens)?;
            let hashed = Instant::now();
            let hits = self.manager.lookup(&chain).await.chunks();
            let end = Instant::now();
            times.push([start, hashed].map(|since| (end - since).as_secs_f64()));
            ensure(hits == CHUNKS, "every chunk to hit")?;
        }
        Ok(times)
    }

    /// The sums of a round's [times](Self::time).
    async fn look_up(&self) -> Result<[f64; 2]> {
        let times = self.time(LOOKUPS).await?;
        Ok([0, 1].map(|which| times.iter().map(|time| time[which]).sum()))
    }
}

/// The seconds for as many chains of SHA-256 as a round has lookups.
fn hash_chains() -> f64 {
    let tokens = vec![7; TOKENS * size_of::<u32>()];
    let start = Instant::now();
    for _ in 0..LOOKUPS {
        black_box(black_box(&tokens).chunks(tokens.len() / CHUNKS).fold([0; 32], |key, chunk| {
            Sha256::new_with_prefix(key).chain_update(chunk).finalize().into()
        }));
    }
    start.elapsed().as_secs_f64()
}
