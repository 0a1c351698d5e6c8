//! The slowest lookups of chunks in RAM, while writes saturate the disk tier below it.
//!
//! A lookup can wait for the manager's lock, or for a core. The same writes to another manager
//! take the same cores, so against those only the lock shows.

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use kvrack_backend::{ALIGNMENT, Result};
use kvrack_manager::{Manager, Namespace, TierStatus, Wait};
use serde_json::json;

use super::{
    args::{Args, MIB},
    harness::{Row, Unit, ensure, paired},
    lookup::{Cache, SMALL_INDEX},
    setup::config_in,
};
use crate::cli::outcome::damaged;

/// The chunks of one store.
const PROMPT: usize = 32;
/// How often a round is tried before the disk is taken to be too fast to saturate.
const ATTEMPTS: usize = 20;

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let ours = Writer::open(args, &scratch.join("ours")).await?;
    let other = Writer::open(args, &scratch.join("other")).await?;
    let cache = Cache::store(ours.manager.clone(), SMALL_INDEX).await?;
    let lookups = args.data / MIB;

    let beside = async |writer: &Writer| {
        // They keep the writes from pushing the prompts out of RAM.
        let _leases = cache.lease_all().await?;
        let ([whole, index], pace) = writer.beside(async || p99(&cache, lookups).await).await?;
        Ok([whole, index, pace])
    };
    let saturated = async || beside(&ours).await.map(|[whole, index, _]| [whole, index]);
    let [whole, index] =
        paired(args.rounds, saturated, async || p99(&cache, lookups).await).await?;
    let [whole_by_lock, index_by_lock, pace] =
        paired(args.rounds, async || beside(&ours).await, async || beside(&other).await).await?;

    for lease in cache.lease_all().await? {
        let mut load = lease.load(0..lease.chunks());
        while load.next().await.is_some() {}
    }
    let in_ram = ours.manager.status().await?.tiers[0].hit_chunks;
    ensure(in_ram == SMALL_INDEX as u64, "every chunk that it looked up to be in RAM")?;
    ours.manager.close().await?;
    other.manager.close().await?;

    let row =
        |work, against, costs| Row::new("lookup", work, Unit::Microseconds(1), against, costs);
    let (slowest, unhashed) = ("99th percentile, disk saturated", "the same without the hashing");
    let elsewhere = "another manager's writes";
    Ok(vec![
        row(slowest, "idle", &whole),
        row(unhashed, "idle", &index),
        row(slowest, elsewhere, &whole_by_lock),
        row(unhashed, elsewhere, &index_by_lock),
        Row::new("lookup", "the writes meanwhile", Unit::Throughput(MIB), elsewhere, &pace),
    ])
}

/// The 99th percentile of each of the [times](Cache::time) of a lookup.
async fn p99(cache: &Cache, lookups: usize) -> Result<[f64; 2]> {
    let mut times = cache.time(lookups).await?;
    Ok([0, 1].map(|which| {
        times.sort_by(|a, b| a[which].total_cmp(&b[which]));
        times[lookups * 99 / 100][which]
    }))
}

/// Stores new chunks of 1 MiB in a `cpu` and a `disk` tier. It leaves the bytes as it finds them, as
/// if a GPU had put them there, so that it is always ahead of the disk.
#[derive(Clone)]
struct Writer {
    manager: Manager,
    namespace: Namespace,
    /// Of each tier.
    capacity: usize,
}

impl Writer {
    async fn open(args: &Args, folder: &Path) -> Result<Self> {
        let capacity = args.data + 2 * SMALL_INDEX * ALIGNMENT;
        let [size, staging] = [capacity, args.data / 4].map(|bytes| format!("{bytes} B"));
        let config = json!({"pool": {"staging": staging}, "tiers": [
            {"type": "cpu", "eviction": "lru", "capacity": size},
            {"type": "disk", "eviction": "lru", "capacity": size, "options": {"path": "tier"}},
        ]});
        let manager = crate::builder(config_in(folder, config)?).open().await?;
        let namespace = Namespace::builder("writer").chunk_tokens(1).build()?;
        let writer = Self { manager, namespace, capacity };
        writer.store_a_tierful(|_| false).await?;
        writer.manager.flush().await?;
        Ok(writer)
    }

    /// Does `work` while the disk tier evicts, and is behind from start to end. Also gives the
    /// seconds that the tier took for a chunk meanwhile.
    async fn beside<T>(&self, work: impl AsyncFn() -> Result<T>) -> Result<(T, f64)> {
        for _ in 0..ATTEMPTS {
            self.store_a_tierful(|disk| self.is_behind(disk)).await?;
            let (before, start) = (self.disk().await?, Instant::now());
            let is_done = Arc::new(AtomicBool::new(false));
            let writing = tokio::spawn(self.clone().store_until(is_done.clone()));
            let result = work().await;
            is_done.store(true, Relaxed);
            let stayed_behind = writing.await.map_err(|error| damaged(error.to_string()))??;
            let (after, time) = (self.disk().await?, start.elapsed());
            self.manager.flush().await?;

            let written = after.written_chunks - before.written_chunks;
            if stayed_behind && written > 0 && after.evicted_chunks > before.evicted_chunks {
                return Ok((result?, time.as_secs_f64() / written as f64));
            }
        }
        Err(damaged("the benchmark expected its writes to saturate the disk tier".into()))
    }

    /// Says whether the disk tier was behind after each prompt.
    async fn store_until(self, is_done: Arc<AtomicBool>) -> Result<bool> {
        while self.is_behind(&self.store_prompt().await?) {
            if is_done.load(Relaxed) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Stores as much as a tier holds, unless less is `enough`.
    async fn store_a_tierful(&self, enough: impl Fn(&TierStatus) -> bool) -> Result<()> {
        for _ in 0..self.capacity.div_ceil(PROMPT * MIB) {
            if enough(&self.store_prompt().await?) {
                break;
            }
        }
        Ok(())
    }

    /// Gives the state of the disk tier after it.
    async fn store_prompt(&self) -> Result<TierStatus> {
        let chain = self.namespace.chain(&[(); PROMPT].map(|()| fastrand::u32(..)))?;
        let mut store = self.manager.store(&chain, 0..PROMPT, MIB, Wait::ForRoom)?;
        while let Some(slot) = store.next().await {
            store.commit(slot);
        }
        ensure(store.finish().await? == PROMPT, "room for every chunk")?;
        self.disk().await
    }

    async fn disk(&self) -> Result<TierStatus> {
        Ok(self.manager.status().await?.tiers.swap_remove(1))
    }

    /// That is about a third of what its queue takes.
    fn is_behind(&self, disk: &TierStatus) -> bool {
        disk.queued_bytes >= self.capacity as u64 / 8
    }
}
