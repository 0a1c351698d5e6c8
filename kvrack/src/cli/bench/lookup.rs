//! Lookups of 128k tokens that all hit, and what the index costs as it grows.

use std::{hint::black_box, path::Path, time::Instant};

use kvrack_backend::{ALIGNMENT, Result};
use kvrack_manager::{Manager, Namespace, Wait};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    Args, config, ensure, open,
    report::{Row, Unit},
    rounds::{Costs, paired},
    served::serve,
    weight::heap_bytes,
};

const TOKENS: usize = 128 << 10;
const CHUNKS: usize = TOKENS / 256;
/// In one round, each of another prompt.
const LOOKUPS: usize = 100;
const SMALL_INDEX: usize = 10_240;
const BYTES_AN_ENTRY: f64 = 200.0;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let entries = args.entries as usize / CHUNKS * CHUNKS;
    // All stay open, so that none is built from memory that another has freed.
    let (mut large, cpu_bytes) = Cache::fill(scratch, "cpu", entries).await?;
    let (disk, disk_bytes) = Cache::fill(scratch, "disk", entries).await?;
    let (mut small, _) = Cache::fill(scratch, "cpu", SMALL_INDEX).await?;
    disk.manager.close().await?;

    let whole = async || Ok([small.look_up().await?[0]]);
    let [hashing] = paired(args.rounds, whole, async || Ok([hash_chains()])).await?;
    let [whole, index] =
        paired(args.rounds, async || large.look_up().await, async || small.look_up().await).await?;
    large.manager.close().await?;
    let served = serve(small.manager.clone(), config(scratch, json!({"type": "cpu"}), 1)?).await?;
    let mut remote = Cache { manager: served.client.clone(), ..small.clone() };
    let [remote_whole, remote_index] =
        paired(args.rounds, async || remote.look_up().await, async || small.look_up().await)
            .await?;
    small.manager.close().await?;

    let time = |work, against, costs| {
        Row::new("lookup", work, Unit::Microseconds(LOOKUPS), against, costs)
    };
    let weight = |tier, bytes| {
        let work = format!("RAM for each of {entries} entries, {tier}");
        Row::new("lookup", work, Unit::Bytes, "the budget", &Costs(vec![(bytes, BYTES_AN_ENTRY)]))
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

#[derive(Clone)]
struct Cache {
    manager: Manager,
    namespace: Namespace,
    prompts: u32,
    random: fastrand::Rng,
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
        let (namespace, prompts) =
            (Namespace::builder("bench").build()?, (entries / CHUNKS) as u32);
        for prompt in 0..prompts {
            let chain = namespace.chain(&vec![prompt; TOKENS])?;
            manager.put(&chain, &[[1]; CHUNKS], Wait::ForRoom).await?;
        }
        manager.flush().await?;
        ensure(manager.status().await?.tiers[0].chunks == entries as u64, "room for every entry")?;
        let each = heap_bytes()?.saturating_sub(before) as f64 / entries as f64;
        Ok((Self { manager, namespace, prompts, random: fastrand::Rng::with_seed(1) }, each))
    }

    /// The seconds from tokens to a released lease, and the part of them after the hashing.
    async fn look_up(&mut self) -> Result<[f64; 2]> {
        let (mut tokens, mut whole, mut index) = (vec![0; TOKENS], 0.0, 0.0);
        for _ in 0..LOOKUPS {
            tokens.fill(self.random.u32(..self.prompts));
            let start = Instant::now();
            let chain = self.namespace.chain(&tokens)?;
            let hashed = Instant::now();
            let hits = self.manager.lookup(&chain).await.chunks();
            index += hashed.elapsed().as_secs_f64();
            whole += start.elapsed().as_secs_f64();
            ensure(hits == CHUNKS, "every chunk to hit")?;
        }
        Ok([whole, index])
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
