//! `kvrack bench`: each figure beside a baseline that is measured in the same run.

mod args;
mod attention;
mod chunk_size;
#[cfg(any(feature = "nixl", all(feature = "s3", feature = "valkey")))]
mod chunks;
mod codec;
mod disk;
mod driver;
mod eviction;
mod gpu;
mod harness;
mod index;
mod lookup;
mod memory;
#[cfg(feature = "nixl")]
mod nixl;
mod paged;
mod plugin;
mod raw;
#[cfg(all(feature = "s3", feature = "valkey"))]
mod remote;
mod restart;
mod round_trip;
mod scrape;
mod served;
mod setup;
mod tail;

use clap::ValueEnum;
use kvrack_backend::{Error, Result, show_size};
use kvrack_manager::{Manager, config::memory_limit};

pub(super) use self::args::Args;
use self::{
    args::{Case, MIB},
    harness::{Report, Row},
    setup::{config, disk_tier},
};
use super::{interrupt::Interrupt, output, progress::Progress};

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
            Self::Index | Self::Restart => (u64::from(args.entries) * 1000, "--entries"),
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
        if args.sample.is_some() && args.case.is_some_and(|case| case != Self::Codec) {
            return Err(Error::input("--sample is only for `bench codec`; leave it out"));
        }
        if args.config.is_some() && args.case.is_some_and(|case| case != Self::Remote) {
            return Err(Error::input("--config is only for `bench remote`; leave it out"));
        }
        #[cfg(all(feature = "s3", feature = "valkey"))]
        if self == Self::Remote {
            return remote::check(args);
        }
        if let (Self::Codec, Some(path)) = (self, &args.sample) {
            codec::read_sample(path, args.data)?;
        }
        let disk = config(&args.dir, disk_tier("."), MIB)?;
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
            Self::Index => index::run(args, scratch.path()).await,
            Self::Restart => restart::run(args, scratch.path()).await,
            Self::Eviction => eviction::run(args).await,
            Self::Paged => paged::run(args, scratch.path()).await,
            Self::ChunkSize => chunk_size::run(args, scratch.path()).await,
            Self::Attention => attention::run(args).await,
            Self::Codec => codec::run(args).await,
            Self::Gpu => gpu::run(args, scratch.path()).await,
            Self::Disk => disk::run(args, scratch.path()).await,
            Self::Plugin => plugin::run(args, scratch.path()).await,
            #[cfg(feature = "nixl")]
            Self::Nixl => nixl::run(args, scratch.path()).await,
            _ => self.available(args).map(|()| Vec::new()),
        }
    }
}
