//! A device's paged memory to the `cpu` tier and back, what pinning costs, and the threshold that
//! suits this GPU.

use std::{path::Path, time::Duration};

use kvrack_backend::{Error, Result, show_size};
use kvrack_connector::{Connector, DummyEngine, Layout, pinned_bytes};
use kvrack_manager::{Scope, Wait};
use serde_json::json;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    args::{Args, MIB},
    harness::{Costs, Row, Unit, ensure, paired, seconds, timed},
    setup::{block_tables, chain_of, open, random_bytes},
};
use crate::cli::output;

/// Llama-3-8B, as in the case `paged`.
const LAYERS: usize = 32;
const PAGE_BYTES: usize = 64 << 10;
const CHUNK_BYTES: usize = 32 * MIB;
/// The page sizes, in KiB, among which the threshold is sought.
const SWEEP: [usize; 8] = [2, 4, 8, 16, 32, 64, 128, 256];
/// The copy engine is slow with small pages, so the sweep moves no more than this in a round.
const SWEEP_BYTES: usize = 256 * MIB;
const UNPINNING_TIME: Duration = Duration::from_secs(60);

pub(super) fn check() -> Result<()> {
    DummyEngine::check().map_err(|error| Error::config(format!("`bench gpu` needs a GPU: {error}")))
}

pub(super) async fn run(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let data = random_bytes(args.data, 1);
    let engine = Mutex::new(DummyEngine::new(&data)?);
    let manager = open(scratch, json!({"type": "cpu"}), args.data).await?;
    let connector = Connector::new(manager.clone(), 1)?;

    let work = Work::new(&engine, &data, PAGE_BYTES)?;
    work.check(&connector).await?;
    let contiguous = async || {
        let mut engine = engine.lock().await;
        let out = seconds(async { engine.copy_out() }).await?;
        Ok([out, seconds(async { engine.copy_in() }).await?])
    };
    let costs = paired(args.rounds, async || work.round(&connector).await, contiguous).await?;
    let mut rows = Vec::from(work.rows("", "one pinned copy", &costs));

    let cold =
        async || in_new_pool(scratch, &connector, args.data, async |it| work.round(it).await).await;
    let costs = paired(args.rounds, cold, async || work.round(&connector).await).await?;
    rows.extend(work.rows(" in a new pool", "a pinned pool", &costs));
    let pin =
        async || in_new_pool(scratch, &connector, args.data, async |it| work.pin(it).await).await;
    let one_copy = async || Ok([contiguous().await?[0]]);
    let [costs] = paired(args.rounds, pin, one_copy).await?;
    let unit = Unit::Throughput(args.data);
    rows.push(Row::new("gpu", "pin the pool at start", unit, "one pinned copy", &costs));

    let [kernel, copier] = [usize::MAX, 0].map(|it| connector.clone().with_kernel_threshold(it));
    let mut sweep = Vec::new();
    for page_bytes in SWEEP.map(|kib| kib << 10) {
        let work = Work::new(&engine, &data[..args.data.min(SWEEP_BYTES)], page_bytes)?;
        work.check(&copier).await?;
        work.check(&kernel).await?;
        let by_kernel = async || work.round(&kernel).await;
        let costs = paired(args.rounds, by_kernel, async || work.round(&copier).await).await?;
        rows.extend(work.rows(" by the kernel", "copy engine", &costs));
        sweep.push((page_bytes, costs));
    }
    output::note(format!("on this GPU, set kernel_threshold to {}", threshold(&sweep)));
    manager.close().await.map(|()| rows)
}

/// Runs `work` on a manager of its own, whose pool nothing has mapped or pinned yet.
async fn in_new_pool<T>(
    scratch: &Path,
    other: &Connector,
    capacity: usize,
    work: impl AsyncFnOnce(&Connector) -> Result<T>,
) -> Result<T> {
    other.wait_for_pinning().await;
    let (before, manager) =
        (pinned_bytes(), open(scratch, json!({"type": "cpu"}), capacity).await?);
    let outcome = work(&Connector::new(manager.clone(), 1)?).await;
    manager.close().await?;
    drop(manager);
    // Unpinning it must not slow the next round. It retires once the manager's tasks have ended.
    let unpinned = async {
        other.wait_for_pinning().await;
        while pinned_bytes() > before {
            sleep(Duration::from_millis(1)).await;
            other.wait_for_pinning().await;
        }
    };
    ensure(timeout(UNPINNING_TIME, unpinned).await.is_ok(), "a closed pool to be unpinned")?;
    outcome
}

/// The smallest page size at which the kernel is not ahead in most rounds, both ways together. A
/// tie goes to the copy engine, which takes nothing from the model.
fn threshold(sweep: &[(usize, [Costs; 2])]) -> usize {
    let kernel_wins = |[stores, loads]: &[Costs; 2]| {
        let rounds = stores.0.iter().zip(&loads.0);
        2 * rounds.filter(|(store, load)| store.0 + load.0 < store.1 + load.1).count()
            > stores.0.len()
    };
    let beyond = sweep.last().map_or(0, |(bytes, _)| 2 * bytes);
    sweep.iter().find(|(_, costs)| !kernel_wins(costs)).map_or(beyond, |(bytes, _)| *bytes)
}

/// The start of the engine's source and target as pages, and a shuffled block table for each.
struct Work<'a> {
    engine: &'a Mutex<DummyEngine>,
    /// What that part of the source holds.
    data: &'a [u8],
    layout: Layout,
    page_bytes: usize,
    tables: [Vec<u32>; 2],
}

impl<'a> Work<'a> {
    fn new(engine: &'a Mutex<DummyEngine>, data: &'a [u8], page_bytes: usize) -> Result<Self> {
        let [blocks, chunk_blocks] = [data.len(), CHUNK_BYTES].map(|it| it / LAYERS / page_bytes);
        let layout = Layout::packed("LBC", &[LAYERS, blocks, page_bytes], chunk_blocks)?;
        Ok(Self { engine, data, layout, page_bytes, tables: block_tables(blocks) })
    }

    /// The seconds of the store and of the load.
    async fn round(&self, connector: &Connector) -> Result<[f64; 2]> {
        let (mut engine, [stored, loaded]) = (self.engine.lock().await, &self.tables);
        let [source, mut target] = engine.pages(&self.layout)?;
        let (manager, chunks) = (connector.manager(), self.data.len() / CHUNK_BYTES);
        let chain = chain_of(&vec![0; chunks])?;
        manager.clear(Scope::All).await?;
        let store =
            timed(connector.store(&chain, 0..chunks, &source, stored, Wait::ForRoom)).await?;
        let lease = manager.lookup(&chain).await;
        let load = timed(connector.load(&lease, 0..chunks, &mut target, loaded)).await?;
        ensure(load.0 == chunks, "every chunk to load").map(|()| [store.1.wall, load.1.wall])
    }

    /// The seconds that an engine's start spends on as much of the pool as a round moves.
    async fn pin(&self, connector: &Connector) -> Result<[f64; 1]> {
        let (mut engine, before) = (self.engine.lock().await, pinned_bytes());
        let [source, _] = engine.pages(&self.layout)?;
        let (_pinned, spent) = timed(async { Ok(connector.pin_pool(&source).await) }).await?;
        let bytes = pinned_bytes().saturating_sub(before);
        ensure(bytes > 0, "the pool to be pinned")?;
        Ok([spent.wall * self.data.len() as f64 / bytes as f64])
    }

    /// A round into zeroed memory, after which the pool is pinned.
    async fn check(&self, connector: &Connector) -> Result<()> {
        self.engine.lock().await.wipe()?;
        self.round(connector).await?;
        connector.wait_for_pinning().await;
        let target = self.engine.lock().await.loaded()?;
        let page = |id: &u32| *id as usize * self.page_bytes..(*id as usize + 1) * self.page_bytes;
        let ([stored, loaded], layer) = (&self.tables, self.data.len() / LAYERS);
        let same = self.data.chunks(layer).zip(target.chunks(layer)).all(|(source, target)| {
            stored.iter().zip(loaded).all(|(from, to)| source[page(from)] == target[page(to)])
        });
        ensure(same, "the stored bytes")
    }

    fn rows(&self, how: &str, baseline: &'static str, costs: &[Costs; 2]) -> [Row; 2] {
        let (pages, unit) = (show_size(self.page_bytes as u64), Unit::Throughput(self.data.len()));
        [("store", &costs[0]), ("load", &costs[1])].map(|(way, costs)| {
            Row::new("gpu", format!("{way}{how}, pages of {pages}"), unit, baseline, costs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_threshold_is_the_first_size_at_which_the_kernel_is_not_ahead() {
        // The copy engine always takes 2 each way, and the kernel 2 to store.
        let of = |loads: [[f64; 3]; 3]| {
            let costs = |rounds: [f64; 3]| Costs(rounds.map(|kernel| (kernel, 2.0)).into());
            let sweep = [4, 8, 16].into_iter().zip(loads.map(|it| [costs([2.0; 3]), costs(it)]));
            threshold(&Vec::from_iter(sweep))
        };
        assert_eq!(of([[1.0, 9.0, 1.0], [2.0; 3], [1.0; 3]]), 8);
        assert_eq!(of([[3.0; 3]; 3]), 4);
        assert_eq!(of([[1.0; 3]; 3]), 32);
    }
}
