//! What `learned` costs on generated chats, and how that grows with the length of the trace.

use std::{panic, thread};

use kvrack_backend::{Error, Result};
use kvrack_manager::service::Simulation;

use super::{
    args::Args,
    harness::{Costs, Row, Unit, ensure},
    setup::heap_bytes,
};
use crate::cli::{
    outcome::damaged,
    plan::{Workload, thread_seconds},
    trace::Chat,
};

const MICROS_A_REQUEST: f64 = 50.0;
const BYTES_A_CHUNK: f64 = 400.0;
const ENTRIES_A_CHUNK: usize = 256;
const LEAST_CAPACITY: usize = 64;
/// For each chunk of the capacity. The short trace then fills the tier over 25 times.
const REQUESTS: usize = 5;
const LONGER: usize = 10;

/// What a run has taken so far.
#[derive(Clone, Copy)]
struct Spent {
    seconds: f64,
    bytes: f64,
}

pub(super) async fn run(args: &Args) -> Result<Vec<Row>> {
    let capacity = (args.entries as usize / ENTRIES_A_CHUNK).max(LEAST_CAPACITY);
    let rounds = args.rounds;
    let measured = tokio::task::spawn_blocking(move || measure(capacity, rounds)).await;
    measured.map_err(|error| Error::from(std::io::Error::from(error)))?
}

fn measure(capacity: usize, rounds: u16) -> Result<Vec<Row>> {
    let (short, long) = (capacity * REQUESTS, capacity * REQUESTS * LONGER);
    let workload = Workload::read(Chat::new(0).map(Ok).take(long))?;
    ensure(workload.keys.len() > capacity * LONGER, "the chats to overfill the tier")?;
    // A new thread has a heap of its own, without the holes that the reading has left.
    let all = || (0..rounds).map(|_| round(&workload, capacity)).collect::<Result<Vec<_>>>();
    let rounds = thread::scope(|scope| scope.spawn(all).join());
    let rounds = rounds.unwrap_or_else(|panic| panic::resume_unwind(panic))?;

    let row = |work: &str, against, costs: Vec<_>| {
        Row::new("eviction", work, Unit::Microseconds(long), against, &Costs(costs))
    };
    let budget = MICROS_A_REQUEST / 1e6 * long as f64;
    let against_budget = rounds.iter().map(|[_, long]| (long.seconds, budget));
    let against_short =
        rounds.iter().map(|[short, long]| (long.seconds, short.seconds * LONGER as f64));
    // Later rounds build on what the first has freed.
    let [short_bytes, long_bytes] = rounds[0].map(|spent| spent.bytes / capacity as f64);
    let weigh = |work, baseline| Row::once("eviction", work, "bytes", long_bytes, baseline);
    let (among, after) = (
        format!("a request among {long}, not {short}"),
        format!("RAM after {long} requests, not {short}"),
    );
    Ok(vec![
        row("learned, a request", "the budget", against_budget.collect()),
        weigh(format!("learned, RAM for each of {capacity} chunks"), ("the budget", BYTES_A_CHUNK)),
        row(&among, "the short trace", against_short.collect()),
        weigh(after, ("the short trace", short_bytes)),
    ])
}

/// What `learned` has taken after the short trace, and after the long one that starts with it.
fn round(workload: &Workload, capacity: usize) -> Result<[Spent; 2]> {
    let tier = Simulation::new("learned", capacity, &workload.keys);
    let mut tier = tier.ok_or_else(|| damaged("there is no policy `learned`".to_owned()))?;
    let (mut requests, before, mut seconds) = (0..workload.requests.len(), heap_bytes()?, 0.0);
    let mut serve = |count| -> Result<Spent> {
        let start = thread_seconds();
        let hits: usize =
            requests.by_ref().take(count).map(|it| workload.serve(it, &mut tier)).sum();
        seconds += thread_seconds() - start;
        ensure(hits > 0, "some hits")?;
        Ok(Spent { seconds, bytes: heap_bytes()?.saturating_sub(before).max(1) as f64 })
    };
    Ok([serve(capacity * REQUESTS)?, serve(usize::MAX)?])
}
