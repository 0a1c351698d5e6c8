//! Runs the trace once for each policy at each capacity, on all cores.

use std::{
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use kvrack_manager::service::Simulation;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use super::{
    Workload,
    optimal::{Future, Optimal},
};
use crate::cli::progress::Progress;

/// The requests between two reports of progress.
const BATCH: usize = 256;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// One policy at one capacity.
#[derive(Serialize)]
pub(super) struct Cell {
    pub(super) policy: String,
    pub(super) capacity_chunks: u64,
    pub(super) capacity_bytes: Option<u64>,
    pub(super) hit_chunks: u64,
    pub(super) hit_ratio: f64,
    pub(super) micros_per_request: f64,
}

struct Runner<'a> {
    workload: &'a Workload,
    chunk_bytes: Option<u64>,
    future: OnceLock<Future>,
    served: AtomicUsize,
}

/// The cells, by policy and then by capacity.
pub(super) fn run(
    workload: &Workload,
    policies: &[String],
    capacities: &[u64],
    chunk_bytes: Option<u64>,
) -> Vec<Cell> {
    let runner = Runner { workload, chunk_bytes, future: OnceLock::new(), served: 0.into() };
    let (total, taken) = (policies.len() * capacities.len(), AtomicUsize::new(0));
    let (sender, receiver) = mpsc::channel();
    let work = |sender: mpsc::Sender<_>| {
        while let index = taken.fetch_add(1, Relaxed)
            && let Some(policy) = policies.get(index / capacities.len())
            && sender
                .send((index, runner.cell(policy, capacities[index % capacities.len()])))
                .is_ok()
        {}
    };
    let (mut cells, mut progress) = (Vec::new(), Progress::new("planning"));
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for sender in vec![sender; cores.min(total)] {
            scope.spawn(|| work(sender));
        }
        while let heard = receiver.recv_timeout(LOOK_EVERY)
            && !matches!(heard, Err(RecvTimeoutError::Disconnected))
        {
            cells.extend(heard);
            let done = runner.served.load(Relaxed) as f64 / workload.requests.len() as f64;
            let detail = || format!("{} of {total} runs", cells.len());
            progress.update(Some(done / total as f64), detail);
        }
    });
    cells.sort_by_key(|(index, _)| *index);
    cells.into_iter().map(|(_, cell)| cell).collect()
}

impl Runner<'_> {
    fn cell(&self, policy: &str, capacity: u64) -> Cell {
        let Workload { keys, chunks, requests } = self.workload;
        let (hits, seconds) = match Simulation::new(policy, capacity as usize, keys) {
            Some(mut tier) => self.timed(|at, places| tier.serve(&chunks[places], at)),
            // The only other name that the arguments let through.
            None => {
                let future = self.future.get_or_init(|| Future::of(self.workload));
                let mut tier = Optimal::new(future, capacity as usize);
                self.timed(|_, places| tier.serve(places))
            }
        };
        Cell {
            policy: policy.to_owned(),
            capacity_chunks: capacity,
            capacity_bytes: self.chunk_bytes.map(|bytes| bytes.saturating_mul(capacity)),
            hit_chunks: hits as u64,
            hit_ratio: hits as f64 / chunks.len() as f64,
            micros_per_request: seconds * 1e6 / requests.len() as f64,
        }
    }

    /// The hits of all requests, and the seconds that they took.
    fn timed(&self, mut serve: impl FnMut(Duration, Range<usize>) -> usize) -> (usize, f64) {
        let (mut hits, start) = (0, thread_seconds());
        for requests in self.workload.requests.chunks(BATCH) {
            hits += requests.iter().map(|(at, places)| serve(*at, places.clone())).sum::<usize>();
            self.served.fetch_add(requests.len(), Relaxed);
        }
        (hits, thread_seconds() - start)
    }
}

/// The CPU time of this thread, which other work on the machine does not add to.
pub(crate) fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
