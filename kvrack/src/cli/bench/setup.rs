//! What the cases set up: managers, data, and the files and buffers of their baselines.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    thread,
};

use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Result};
use kvrack_manager::{Chain, Config, Manager, Namespace};
use kvrack_memory::{Pool, PoolOptions};
use rustix::fs::OFlags;
use serde_json::{Value, json};

pub(super) const MODEL: &str = "bench";

/// A config of one tier, whose relative paths start at `scratch`.
pub(super) fn config(scratch: &Path, mut tier: Value, capacity: usize) -> Result<Config> {
    tier["capacity"] = format!("{capacity} B").into();
    config_in(scratch, json!({"tiers": [tier]}))
}

pub(super) fn config_in(scratch: &Path, config: Value) -> Result<Config> {
    let mut config = Config::from_value(config)?;
    (config.base_dir, config.state_dir) = (scratch.into(), scratch.into());
    Ok(config)
}

pub(super) async fn open(scratch: &Path, tier: Value, capacity: usize) -> Result<Manager> {
    crate::builder(config(scratch, tier, capacity)?).open().await
}

pub(super) fn disk_tier(path: &str) -> Value {
    json!({"type": "disk", "options": {"path": path}})
}

/// A chain with a chunk for each token.
pub(super) fn chain_of(tokens: &[u32]) -> Result<Chain> {
    Namespace::builder(MODEL).chunk_tokens(1).build()?.chain(tokens)
}

pub(super) fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The shuffled block tables of the engine that stores, and of the one that loads.
pub(super) fn block_tables(blocks: usize) -> [Vec<u32>; 2] {
    [1, 2].map(|seed| {
        let mut table = Vec::from_iter(0..blocks as u32);
        fastrand::Rng::with_seed(seed).shuffle(&mut table);
        table
    })
}

/// One thread, and up to four if there are more CPUs.
pub(super) fn thread_counts() -> Result<Vec<usize>> {
    let mut counts = vec![1, thread::available_parallelism()?.get().min(4)];
    counts.dedup();
    Ok(counts)
}

/// A new file that bypasses the page cache.
pub(super) fn direct_file(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true).custom_flags(OFlags::DIRECT.bits() as i32);
    options.open(path).map_err(|error| {
        Error::input(format!("--dir: {error}; give a folder on a disk that allows O_DIRECT"))
    })
}

/// `data` as chunks, and `spare` more buffers of their length, for a baseline. They are a pool's,
/// so that they have huge pages whenever kvrack has.
pub(super) fn pooled(
    data: &[u8],
    chunk_bytes: usize,
    spare: usize,
) -> Result<(Vec<Buffer>, Vec<BufferMut>)> {
    let capacity = (data.len() + spare * chunk_bytes) as u64;
    let options = PoolOptions { capacity, preallocate: true, ..PoolOptions::default() };
    let pool = Pool::new(&options, tokio::runtime::Handle::current())?;
    let reserve =
        || pool.reserve(chunk_bytes).map_err(|_| Error::new(ErrorKind::Full, "the pool is full"));
    let copy = |chunk| {
        let mut buffer = reserve()?;
        buffer.bytes_mut()?.copy_from_slice(chunk);
        Ok(buffer.seal())
    };
    let chunks = data.chunks(chunk_bytes).map(copy).collect::<Result<_>>()?;
    Ok((chunks, (0..spare).map(|_| reserve()).collect::<Result<_>>()?))
}

/// The resident memory that is this process's own, as the pool's is not.
pub(super) fn heap_bytes() -> Result<u64> {
    status_bytes("RssAnon")
}

/// One of the sizes that the kernel tells of this process.
pub(super) fn status_bytes(field: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib = line.and_then(|line| line.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    let unknown =
        || Error::new(ErrorKind::Unsupported, format!("this system does not tell {field}"));
    kib.map(|kib| kib << 10).ok_or_else(unknown)
}
