//! Writes a prompt through a manager and reads it back, for the cases that measure a tier.

use std::path::Path;

use kvrack_backend::{BufferMut, Result};
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::{Manager, Wait};
use serde_json::Value;

use super::{
    args::Args,
    harness::{Spent, ensure, timed},
    setup::{chain_of, open},
};

pub(super) const WAYS: [&str; 2] = ["write and flush", "cold read"];

/// Room for one round's chunks and their overhead, so that each round evicts the one before.
pub(super) fn capacity(args: &Args) -> usize {
    args.data + args.data / 8
}

pub(super) fn random_data(args: &Args) -> Result<BufferMut> {
    let mut data = BufferMut::zeroed(args.data);
    fastrand::Rng::with_seed(1).fill(data.bytes_mut()?);
    Ok(data)
}

/// Stores a new prompt in each round, and reads it back.
pub(super) struct Driver {
    pub(super) manager: Manager,
    connector: Connector,
    chunk_bytes: usize,
    prompt: Vec<u32>,
}

impl Driver {
    pub(super) fn new(manager: Manager, chunk_bytes: usize) -> Result<Self> {
        let connector = Connector::new(manager.clone(), 1)?;
        Ok(Self { manager, connector, chunk_bytes, prompt: Vec::new() })
    }

    /// For a manager of one full `tier`.
    pub(super) async fn open(
        args: &Args,
        scratch: &Path,
        tier: Value,
        chunk_bytes: usize,
    ) -> Result<Self> {
        Self::new(open(scratch, tier, capacity(args)).await?, chunk_bytes)
    }

    /// A write includes the copy into the pool. A read ends with checked bytes in the pool.
    pub(super) async fn round(&mut self, data: &mut [u8]) -> Result<[Spent; 2]> {
        let chunks = data.len() / self.chunk_bytes;
        self.prompt = vec![self.prompt.first().map_or(0, |last| last + 1); chunks];
        let chain = chain_of(&self.prompt)?;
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
        let lease = self.manager.lookup(&chain_of(&self.prompt)?).await;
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
