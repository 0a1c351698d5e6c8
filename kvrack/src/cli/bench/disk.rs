//! A full `disk` tier through the manager: against raw I/O, and as a plugin against linked in.

use std::path::Path;

use kvrack_backend::{BufferMut, Result};
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::{Manager, Namespace, Wait};
use serde_json::json;

use super::{
    Args, MIB, config, ensure, fill_randomly, open,
    raw::RawFile,
    report::{Row, Unit},
    rounds::{Spent, paired, timed},
};

pub(super) async fn against_raw(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let (mut data, mut rows) = (random_data(args)?, Vec::new());

    for chunk_mib in [1, 32] {
        let tier = json!({"type": "disk", "options": {"path": format!("tier-{chunk_mib}")}});
        let mut ours = Driver::new(open(scratch, tier, capacity(args)).await?, chunk_mib * MIB)?;
        let mut file = RawFile::create(
            &scratch.join(format!("raw-{chunk_mib}")),
            data.bytes()?,
            chunk_mib * MIB,
        )?;
        for (checked, baseline) in [(false, "raw O_DIRECT"), (true, "raw, copied and summed")] {
            file.checked = checked;
            let raw = async || {
                let ((), write) = timed(async { file.write_and_flush() }).await?;
                let ((), read) = timed(async { file.read() }).await?;
                Ok([write.wall, read.wall])
            };
            let round = async || Ok(ours.round(data.bytes_mut()?).await?.map(|spent| spent.wall));
            for (way, costs) in WAYS.into_iter().zip(paired(args.rounds, round, raw).await?) {
                let work = format!("{way}, {chunk_mib} MiB chunks");
                rows.push(Row::new("disk", work, Unit::Throughput(args.data), baseline, &costs));
            }
        }
        ours.finish(data.bytes()?).await?;
    }
    Ok(rows)
}

pub(super) async fn as_plugin(args: &Args, scratch: &Path) -> Result<Vec<Row>> {
    let tier = |path: &str| json!({"type": "disk", "options": {"path": path}});
    // With nothing linked in, `disk` is the plugin.
    let plugin = Manager::builder(config(scratch, tier("plugin"), capacity(args))?);
    let mut plugin = Driver::new(plugin.open().await?, MIB)?;
    let mut linked = Driver::new(open(scratch, tier("linked"), capacity(args)).await?, MIB)?;
    let (mut data, mut same_data) = (random_data(args)?, random_data(args)?);
    let costs = |[write, read]: [Spent; 2]| [write.wall, read.wall, write.cpu + read.cpu];
    let [write, read, cpu] = paired(
        args.rounds,
        async || plugin.round(data.bytes_mut()?).await.map(costs),
        async || linked.round(same_data.bytes_mut()?).await.map(costs),
    )
    .await?;
    plugin.finish(data.bytes()?).await?;
    linked.finish(data.bytes()?).await?;
    let row = |work, unit, costs| Row::new("plugin", work, unit, "linked in", costs);
    Ok(vec![
        row(WAYS[0], Unit::Throughput(args.data), &write),
        row(WAYS[1], Unit::Throughput(args.data), &read),
        row("CPU time for a chunk, both ways", Unit::Microseconds(args.data / MIB), &cpu),
    ])
}

pub(super) const MODEL: &str = "bench";
pub(super) const WAYS: [&str; 2] = ["write and flush", "cold read"];

/// Room for one round's chunks and their overhead, so that each round evicts the one before.
pub(super) fn capacity(args: &Args) -> usize {
    args.data + args.data / 8
}

pub(super) fn random_data(args: &Args) -> Result<BufferMut> {
    let mut data = BufferMut::zeroed(args.data);
    fill_randomly(data.bytes_mut()?, 1);
    Ok(data)
}

/// Stores a new prompt in each round, and reads it back.
pub(super) struct Driver {
    manager: Manager,
    connector: Connector,
    namespace: Namespace,
    chunk_bytes: usize,
    prompt: Vec<u32>,
}

impl Driver {
    pub(super) fn new(manager: Manager, chunk_bytes: usize) -> Result<Self> {
        let namespace = Namespace::builder(MODEL).chunk_tokens(1).build()?;
        let connector = Connector::new(manager.clone(), 1)?;
        Ok(Self { manager, connector, namespace, chunk_bytes, prompt: Vec::new() })
    }

    /// A write includes the copy into the pool. A read ends with checked bytes in the pool.
    pub(super) async fn round(&mut self, data: &mut [u8]) -> Result<[Spent; 2]> {
        let chunks = data.len() / self.chunk_bytes;
        self.prompt = vec![self.prompt.first().map_or(0, |last| last + 1); chunks];
        let chain = self.namespace.chain(&self.prompt)?;
        let memory = PagedMemory::new(&Layout::pages(1, chunks, self.chunk_bytes, 1)?, [data])?;
        let blocks: Vec<_> = (0..chunks as u32).collect();
        let write = async {
            self.connector.store(&chain, 0..chunks, &memory, &blocks, Wait::ForRoom).await?;
            self.manager.flush().await
        };
        let ((), write) = timed(write).await?;
        let (loaded, read) = timed(self.load(|_, _| true)).await?;
        ensure(loaded == chunks, "every chunk to load").map(|()| [write, read])
    }

    /// How many chunks of the last prompt load, and pass `check`.
    async fn load(&self, check: impl Fn(usize, &[u8]) -> bool) -> Result<usize> {
        let lease = self.manager.lookup(&self.namespace.chain(&self.prompt)?).await;
        let (mut load, mut loaded) = (lease.load(0..lease.chunks()), 0);
        while let Some(chunk) = load.next().await
            && check(loaded, chunk.bytes()?)
        {
            loaded += 1;
        }
        Ok(loaded)
    }

    /// Loads the last prompt once more, and compares every byte.
    pub(super) async fn verify(&self, data: &[u8]) -> Result<()> {
        let same = |index, chunk: &[u8]| data.chunks(self.chunk_bytes).nth(index) == Some(chunk);
        ensure(self.load(same).await? == self.prompt.len(), "the stored bytes")
    }

    pub(super) async fn finish(self, data: &[u8]) -> Result<()> {
        self.verify(data).await?;
        self.manager.close().await
    }
}
