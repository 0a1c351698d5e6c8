//! `kvrack plan`: the hit ratio that each policy would have at each capacity.

mod cells;
mod model;
mod optimal;
mod plot;
mod report;
mod workload;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use clap::builder::PossibleValuesParser;
use kvrack_backend::{Error, Result, parse_size, show_size};
use kvrack_manager::service;

pub(super) use self::{cells::thread_seconds, workload::Workload};
use self::{model::Dtype, optimal::OPTIMAL, plot::Plot, report::Report};
use super::{
    output::{self, count},
    trace::{CHUNK_TOKENS, Source},
};

/// A tier numbers its chunks in 32 bits.
const MAX_CAPACITY: u64 = u32::MAX as u64;
/// The default capacities, in percent of the trace's distinct chunks.
const PERCENTS: [u64; 6] = [1, 2, 5, 10, 20, 50];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    source: Source,
    /// The policies to compare
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = policy_names())]
    #[arg(default_value = "learned,lru,optimal")]
    policy: Vec<String>,
    /// Capacities in chunks of 512 tokens [default: 1 to 50% of the distinct chunks]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',', value_parser = capacity_chunks)]
    #[arg(allow_negative_numbers = true)]
    capacity_chunks: Vec<u64>,
    /// Capacities with a unit, such as 64GiB,1TiB. It needs --model
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    capacity: Vec<u64>,
    /// The model's config.json or its folder, which gives the size of a chunk
    #[arg(long, value_name = "PATH")]
    model: Option<PathBuf>,
    /// The type of the KV cache [default: what the checkpoint asks for, or the type of the model]
    #[arg(long, value_name = "TYPE", requires = "model", ignore_case = true)]
    kv_dtype: Option<Dtype>,
    /// Also draw the result into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

fn policy_names() -> PossibleValuesParser {
    static BUILT_IN: LazyLock<Vec<String>> = LazyLock::new(service::policies);
    PossibleValuesParser::new(BUILT_IN.iter().map(String::as_str).chain([OPTIMAL]))
}

fn capacity_chunks(text: &str) -> Result<u64> {
    let chunks = text.trim().parse().ok().filter(|chunks| (1..=MAX_CAPACITY).contains(chunks));
    chunks.ok_or_else(|| {
        let most = count(MAX_CAPACITY);
        Error::input(format!("write a whole number from 1 to {most}, or give --capacity a size"))
    })
}

pub(super) fn run(args: &Args, json: bool) -> Result<()> {
    let sized = |path| model::sizes(path, args.kv_dtype);
    let kept = args.model.as_deref().map(sized).transpose()?;
    let chunk_bytes = kept.map(|sizes| sizes.chunk_bytes);
    let mut capacities = args.capacity_chunks.clone();
    for bytes in &args.capacity {
        capacities.push(chunks_in(*bytes, chunk_bytes)?);
    }
    args.plot.iter().try_for_each(|plot| check_plot(plot, args))?;

    let workload = Workload::read(args.source.open("plan")?)?;
    let (chunks, distinct) = (workload.chunks.len() as u64, workload.keys.len() as u64);
    if chunks == 0 {
        return Err(Error::input(format!(
            "there is no request to plan for; give a trace with prompts of {CHUNK_TOKENS} tokens \
             or more"
        )));
    }
    if capacities.is_empty() {
        capacities.extend(PERCENTS.map(|percent| (distinct * percent / 100).max(1)));
    }
    capacities.sort_unstable();
    capacities.dedup();
    let named = args.policy.iter().enumerate();
    let once = named.filter(|(at, name)| !args.policy[..*at].contains(name));
    let policies: Vec<_> = once.map(|(_, name)| name.clone()).collect();

    let report = Report {
        requests: workload.requests.len() as u64,
        chunks,
        distinct_chunks: distinct,
        unbounded_hit_ratio: (chunks - distinct) as f64 / chunks as f64,
        chunk_bytes,
        kept,
        results: cells::run(&workload, &policies, &capacities, chunk_bytes),
    };
    output::report(&report, json)?;
    if kept.is_some_and(|sizes| sizes.state_bytes > 0) {
        output::note("warning: the capacities count only chunks; the states need room besides");
    }
    args.plot.iter().try_for_each(|plot| draw(&report, args.source.path(), plot))
}

fn chunks_in(bytes: u64, chunk_bytes: Option<u64>) -> Result<u64> {
    let chunk_bytes = chunk_bytes.ok_or_else(|| {
        Error::input("--capacity needs a chunk's size; give --model, or use --capacity-chunks")
    })?;
    let (problem, size) = match bytes / chunk_bytes {
        0 => ("is less than one chunk", "larger"),
        chunks if chunks > MAX_CAPACITY => ("is over the limit of 4 Gi chunks", "smaller"),
        chunks => return Ok(chunks),
    };
    let (bytes, chunk) = (show_size(bytes), show_size(chunk_bytes));
    Err(Error::input(format!("--capacity: {bytes} {problem} of {chunk}; give a {size} size")))
}

/// Refuses at once what would fail after the run, or cost an input.
fn check_plot(plot: &Path, args: &Args) -> Result<()> {
    let mut inputs = args.source.path().into_iter().chain(args.model.as_deref());
    let is_plot =
        |input| fs::canonicalize(input).is_ok_and(|it| Some(it) == plot.canonicalize().ok());
    let folder = plot.parent().filter(|folder| !folder.as_os_str().is_empty());
    if plot.is_dir() {
        Err(unwritable(plot, "it is a folder"))
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        Err(unwritable(plot, "its folder does not exist"))
    } else if inputs.any(is_plot) {
        Err(unwritable(plot, "it is an input"))
    } else {
        Ok(())
    }
}

fn draw(report: &Report, trace: Option<&Path>, plot: &Path) -> Result<()> {
    let name = match trace.map(|trace| trace.file_name().unwrap_or_default()) {
        None => "generated chats".into(),
        Some(name) if name == "-" => "standard input".into(),
        Some(name) => name.to_string_lossy(),
    };
    let svg = Plot::new(report, &name).to_string();
    fs::write(plot, svg).map_err(|error| unwritable(plot, &error.to_string()))
}

fn unwritable(plot: &Path, problem: &str) -> Error {
    Error::input(format!("--plot {}: {problem}; give another file", plot.display()))
}
