//! The command line of `kvrack bench`.

use std::path::PathBuf;

use clap::ValueEnum;
use kvrack_backend::{Error, Result, parse_size};

pub(super) const MIB: usize = 1 << 20;

// `memory` and `lookup` are first: they weigh the process, which what others leave would distort.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Case {
    /// Allocate pages that were mapped ahead, against on demand, and weigh an idle server
    Memory,
    /// Look up 128k tokens, also through a server and beside writes, and weigh the index
    Lookup,
    /// Find the longest hold of the index's lock, in CPU time, while the index grows and evicts
    Index,
    /// Open a disk tier with --entries chunks, with nothing in the page cache
    Restart,
    /// Time and weigh the `learned` policy, on a short trace and on one ten times as long
    Eviction,
    /// Store from and load into paged memory, against memcpy, through a server and while it is scraped
    Paged,
    /// Store and load chunks of one block through a server, against chunks of 256 tokens
    ChunkSize,
    /// Attend over shuffled pages, against pages in order and against reading the memory
    Attention,
    /// Encrypt and compress chunks on all CPUs, against the bare cipher and the bare compressor
    Codec,
    /// Store from and load into a GPU, against one pinned copy, and find kernel_threshold
    Gpu,
    /// Write with flush and read cold, against raw O_DIRECT
    Disk,
    /// The disk backend as a plugin, against linked in, and tiers with an audit, against without
    Plugin,
    /// The nixl backend with the POSIX plugin, against raw NIXL transfers
    Nixl,
    /// The s3 and valkey tiers of --config, against their bare clients
    Remote,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to measure [default: all]
    pub(super) case: Option<Case>,
    /// For `remote`: a config with the tiers to measure
    #[arg(long, short, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// For `attention`: only the work with this in its name, such as "decode" or "SmolLM2, bf16"
    #[arg(long, value_name = "TEXT")]
    pub(super) only: Option<String>,
    /// For `codec`: a file of raw bf16 KV, repeated to fill --data [default: generated values]
    #[arg(long, value_name = "FILE")]
    pub(super) sample: Option<PathBuf>,
    /// A folder on the disk to measure. The files are removed afterwards
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub(super) dir: PathBuf,
    /// How many pairs of rounds make a figure
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) rounds: u16,
    /// The data that one round moves, rounded down to a multiple of 32 MiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = data_size)]
    pub(super) data: usize,
    /// The entries of the large index. Each takes 4 KiB of RAM, and as much of the disk
    #[arg(long, default_value_t = 1 << 20, value_parser = clap::value_parser!(u32).range(512..))]
    pub(super) entries: u32,
}

fn data_size(text: &str) -> Result<usize> {
    match parse_size(text)? as usize {
        bytes if bytes >= 32 * MIB => Ok(bytes - bytes % (32 * MIB)),
        _ => Err(Error::input("give at least 32MiB, which is one chunk")),
    }
}
