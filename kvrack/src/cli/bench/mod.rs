//! `kvrack bench`: each figure beside a baseline that is measured in the same run.

mod attention;
mod audit;
#[cfg(any(feature = "nixl", all(feature = "s3", feature = "valkey")))]
mod chunks;
mod disk;
mod driver;
mod eviction;
mod gpu;
mod lookup;
mod memory;
#[cfg(feature = "nixl")]
mod nixl;
mod paged;
mod pooled;
mod raw;
#[cfg(all(feature = "s3", feature = "valkey"))]
mod remote;
mod report;
mod rounds;
mod scrape;
mod served;
mod tail;
mod weight;

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use kvrack_backend::{Error, Result, parse_size, show_size};
use kvrack_manager::{Config, Manager, config::memory_limit};
use serde_json::{Value, json};

use self::report::{Report, Row};
use super::{damaged, interrupt::Interrupt, output, progress::Progress};

const MIB: usize = 1 << 20;

// `memory` and `lookup` are first: they weigh the process, which what others leave would distort.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// Allocate pages that were mapped ahead, against on demand, and weigh an idle server
    Memory,
    /// Look up 128k tokens, also through a server and beside writes, and weigh the index
    Lookup,
    /// Time and weigh the `learned` policy, on a short trace and on one ten times as long
    Eviction,
    /// Store from and load into paged memory, against memcpy, through a server and while it is scraped
    Paged,
    /// Attend over shuffled pages, against pages in order and against reading the memory
    Attention,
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
pub(super) struct Args {
    /// What to measure [default: all]
    case: Option<Case>,
    /// For `remote`: a config with the tiers to measure
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// For `attention`: only the work with this in its name, such as "decode" or "SmolLM2, bf16"
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// A folder on the disk to measure. The files are removed afterwards
    #[arg(long, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
    /// How many pairs of rounds make a figure
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The data that one round moves, rounded down to a multiple of 32 MiB
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = data_size)]
    data: usize,
    /// The entries of the large index. Each takes 4 KiB of RAM, and as much of the disk
    #[arg(long, default_value_t = 1 << 20, value_parser = clap::value_parser!(u32).range(512..))]
    entries: u32,
}

fn data_size(text: &str) -> Result<usize> {
    match parse_size(text)? as usize {
        bytes if bytes >= 32 * MIB => Ok(bytes - bytes % (32 * MIB)),
        _ => Err(Error::input("give at least 32MiB, which is one chunk")),
    }
}

pub(super) async fn run(args: Args, json: bool) -> Result<()> {
    if cfg!(debug_assertions) {
        output::note("this is a debug build, so the figures say little; build with --release");
    }
    let cases = match args.case {
        Some(case) => vec![case.available(&args).map(|()| case)?],
        None => Case::all_available(&args),
    };
    cases.iter().try_for_each(|case| case.check(&args))?;
    let (interrupt, mut report) = (Interrupt::listen()?, Report::default());
    let all = async {
        for case in cases {
            report.0.extend(case.measure(&args, &interrupt).await?);
        }
        Ok(())
    };
    let outcome = all.await;
    if !report.0.is_empty() {
        output::report(&report, json)?;
    }
    outcome
}

impl Case {
    /// Says how to get what this build or this machine lacks for it.
    fn available(self, args: &Args) -> Result<()> {
        match self {
            Self::Gpu => gpu::check(),
            #[cfg(feature = "nixl")]
            Self::Nixl => kvrack_nixl::Baseline::check(),
            #[cfg(not(feature = "nixl"))]
            Self::Nixl => Err(Error::config(
                "this command has no NIXL; build it with `cargo build --release --features nixl`",
            )),
            Self::Remote if !cfg!(all(feature = "s3", feature = "valkey")) => Err(Error::config(
                "this command lacks s3 or valkey; build it with \
                 `cargo build --release --features s3,valkey`",
            )),
            Self::Remote if args.config.is_none() => Err(Error::input(
                "`bench remote` needs stores; give --config FILE, with an s3 or valkey tier",
            )),
            _ => Ok(()),
        }
    }

    fn all_available(args: &Args) -> Vec<Self> {
        let is_available = |case: &Self| {
            let note = |error: &Error| output::note(format!("passing over a case: {error}"));
            case.available(args).inspect_err(note).is_ok()
        };
        Self::value_variants().iter().copied().filter(is_available).collect()
    }

    /// Refuses at once what would fail minutes later.
    fn check(self, args: &Args) -> Result<()> {
        let (needed, flag) = match self {
            Self::Memory => (0, ""),
            Self::Lookup => (u64::from(args.entries) * 5000, "--entries")
                .max(((args.data as u64).saturating_mul(3), "--data")),
            Self::Eviction => (u64::from(args.entries) * 200, "--entries"),
            Self::Attention => ((args.data as u64).saturating_mul(2), "--data"),
            _ => ((args.data as u64).saturating_mul(5), "--data"),
        };
        if let Some(limit) = memory_limit().filter(|limit| needed > *limit) {
            let (needed, limit) = (show_size(needed), show_size(limit));
            return Err(Error::input(format!(
                "this needs {needed} of RAM, and there is {limit}; lower {flag}"
            )));
        }
        if args.only.is_some() && args.case != Some(Self::Attention) {
            return Err(Error::input("--only is only for `bench attention`; leave it out"));
        }
        if args.config.is_some() && args.case.is_some_and(|case| case != Self::Remote) {
            return Err(Error::input("--config is only for `bench remote`; leave it out"));
        }
        #[cfg(all(feature = "s3", feature = "valkey"))]
        if self == Self::Remote {
            return remote::check(args);
        }
        let disk = config(&args.dir, json!({"type": "disk", "options": {"path": "."}}), MIB)?;
        if self == Self::Plugin && Manager::builder(disk).check()?.tiers[0].library.is_none() {
            let fix = "`cargo build --release` puts it there";
            return Err(Error::config(format!(
                "libkvrack_disk.so is not beside the command; {fix}"
            )));
        }
        Ok(())
    }

    async fn measure(self, args: &Args, interrupt: &Interrupt) -> Result<Vec<Row>> {
        let _progress = Progress::new("measuring");
        #[cfg(all(feature = "s3", feature = "valkey"))]
        if self == Self::Remote {
            return remote::run(args, interrupt).await;
        }
        interrupt.clone().unless(self.measure_in_scratch(args)).await
    }

    /// For the cases that leave nothing behind when they are dropped.
    async fn measure_in_scratch(self, args: &Args) -> Result<Vec<Row>> {
        let scratch = tempfile::Builder::new().prefix("kvrack-bench-").tempdir_in(&args.dir);
        let scratch = scratch
            .map_err(|error| Error::input(format!("--dir: {error}; give a writable folder")))?;
        match self {
            Self::Memory => memory::run(args, scratch.path()).await,
            Self::Lookup => {
                let mut rows = lookup::run(args, scratch.path()).await?;
                rows.extend(tail::run(args, scratch.path()).await?);
                Ok(rows)
            }
            Self::Eviction => eviction::run(args).await,
            Self::Paged => paged::run(args, scratch.path()).await,
            Self::Attention => attention::run(args).await,
            Self::Gpu => gpu::run(args, scratch.path()).await,
            Self::Disk => disk::against_raw(args, scratch.path()).await,
            Self::Plugin => {
                let mut rows = disk::as_plugin(args, scratch.path()).await?;
                rows.extend(audit::run(args, scratch.path()).await?);
                Ok(rows)
            }
            #[cfg(feature = "nixl")]
            Self::Nixl => nixl::run(args, scratch.path()).await,
            _ => self.available(args).map(|()| Vec::new()),
        }
    }
}

/// A config of one tier, whose relative paths start at `scratch`.
fn config(scratch: &Path, mut tier: Value, capacity: usize) -> Result<Config> {
    tier["capacity"] = format!("{capacity} B").into();
    config_in(scratch, json!({"tiers": [tier]}))
}

fn config_in(scratch: &Path, config: Value) -> Result<Config> {
    let mut config = Config::from_value(config)?;
    (config.base_dir, config.state_dir) = (scratch.into(), scratch.into());
    Ok(config)
}

async fn open(scratch: &Path, tier: Value, capacity: usize) -> Result<Manager> {
    crate::builder(config(scratch, tier, capacity)?).open().await
}

/// A figure for work that was not done in full would be worthless.
fn ensure(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(damaged(format!("the benchmark expected {what}"))) }
}

fn fill_randomly(bytes: &mut [u8], seed: u64) {
    fastrand::Rng::with_seed(seed).fill(bytes);
}
