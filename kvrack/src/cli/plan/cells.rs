//! Runs the trace once for each policy at each capacity, on all cores.

use std::sync::{
    Mutex, OnceLock,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use kvrack_manager::service::Simulation;
use rayon::prelude::*;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use super::{
    Workload,
    optimal::{Future, Optimal},
};
use crate::cli::progress::Progress;

/// The requests between two reports of progress.
const BATCH: usize = 256;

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
    progress: Mutex<Progress>,
    runs: usize,
    ended_runs: AtomicUsize,
    served: AtomicUsize,
}

/// The cells, by policy and then by capacity.
pub(super) fn run(
    workload: &Workload,
    policies: &[String],
    capacities: &[u64],
    chunk_bytes: Option<u64>,
) -> Vec<Cell> {
    let (runs, progress) = (policies.len() * capacities.len(), Progress::new("planning").into());
    let (future, ended_runs, served) = Default::default();
    let runner = Runner { workload, chunk_bytes, future, progress, runs, ended_runs, served };
    let each = capacities.len();
    let cell = |run: usize| runner.cell(&policies[run / each], capacities[run % each]);
    // Runs differ much in length, so each is a task of its own.
    (0..runs).into_par_iter().with_max_len(1).map(cell).collect()
}

impl Runner<'_> {
    fn cell(&self, policy: &str, capacity: u64) -> Cell {
        let Workload { keys, chunks, requests, .. } = self.workload;
        let (hits, seconds) = match Simulation::new(policy, capacity as usize, keys) {
            Some(mut tier) => self.timed(|request| self.workload.serve(request, &mut tier)),
            // The only other name that the arguments let through.
            None => {
                let future = self.future.get_or_init(|| Future::of(self.workload));
                let mut tier = Optimal::new(future, capacity as usize);
                self.timed(|request| tier.serve(requests[request].1.clone()))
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
    fn timed(&self, mut serve: impl FnMut(usize) -> usize) -> (usize, f64) {
        let (mut hits, start) = (0, thread_seconds());
        for first in (0..self.workload.requests.len()).step_by(BATCH) {
            let requests = first..self.workload.requests.len().min(first + BATCH);
            hits += requests.clone().map(&mut serve).sum::<usize>();
            let served = self.served.fetch_add(requests.len(), Relaxed);
            if let Ok(mut progress) = self.progress.try_lock() {
                let done = served as f64 / (self.runs * self.workload.requests.len()) as f64;
                let detail = || format!("{} of {} runs", self.ended_runs.load(Relaxed), self.runs);
                progress.update(Some(done), detail);
            }
        }
        self.ended_runs.fetch_add(1, Relaxed);
        (hits, thread_seconds() - start)
    }
}

/// The CPU time of this thread, which other work on the machine does not add to.
pub(crate) fn thread_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
