//! `kvrack bench`: each figure beside a baseline that is measured in the same run.

mod disk;
mod lookup;
mod paged;
mod raw;
mod report;
mod rounds;

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use kvrack_backend::{Error, Result, parse_size};
use kvrack_manager::{Config, Manager};
use serde_json::{Value, json};

use self::report::Report;
use super::{damaged, interrupt::Interrupt, output, progress::Progress};

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Case {
    /// Look up 128k tokens, and weigh the index
    Lookup,
    /// Store from and load into paged memory, against memcpy
    Paged,
    /// Write with flush and read cold, against raw O_DIRECT
    Disk,
    /// The disk backend as a plugin, against linked in
    Plugin,
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to measure [default: all]
    case: Option<Case>,
    /// A folder on the disk to measure. Nothing is left in it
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
    let mut interrupt = Interrupt::listen()?;
    let mut report = Report::default();
    // `lookup` is first: it weighs the heap, which memory that others have freed would flatter.
    for case in Case::value_variants().iter().filter(|case| args.case.is_none_or(|it| it == **case))
    {
        let _progress = Progress::new("measuring");
        let scratch = tempfile::Builder::new().prefix("kvrack-bench-").tempdir_in(&args.dir);
        let scratch = scratch.map_err(|error| {
            Error::input(format!("{error}; give a writable folder")).context("--dir")
        })?;
        let rows = async {
            match case {
                Case::Lookup => lookup::run(&args, scratch.path()).await,
                Case::Paged => paged::run(&args, scratch.path()).await,
                Case::Disk => disk::against_raw(&args, scratch.path()).await,
                Case::Plugin => disk::as_plugin(&args, scratch.path()).await,
            }
        };
        report.0.extend(interrupt.unless(rows).await?);
    }
    output::report(&report, json)
}

/// A config of one tier, whose relative paths start at `scratch`.
fn config(scratch: &Path, mut tier: Value, capacity: usize) -> Result<Config> {
    tier["capacity"] = format!("{capacity} B").into();
    let mut config = Config::from_value(json!({"tiers": [tier]}))?;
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
