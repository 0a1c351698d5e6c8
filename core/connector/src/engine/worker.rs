//! Runs one rank's part of each load and save, and the lookups that it makes for the scheduler.

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, OnceLock, mpsc},
    time::{Duration, Instant},
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_chunk::with_fields;
use kvrack_lock::Mutex;
use kvrack_manager::{Chain, Wait, service};
use tokio::{
    runtime::Handle,
    sync::{oneshot, watch},
    task::AbortHandle,
};

use super::{
    Plan, Report, SharedMemory, hints,
    lookup::{self, Found},
    plan::{Job, Part, RemoteHint, RemoteLookup, Run},
    shared::EngineStream,
};
use crate::{Connector, PagedMemory, PinnedPool};

/// The manager's own deadlines come first. This one makes sure that every job is reported.
const DEADLINE: Duration = Duration::from_secs(60);
/// How long jobs that were cut short get to end. On a sound device they need milliseconds.
const STOP_TIME: Duration = Duration::from_secs(5);
/// How long the saves of one step may wait for room in the tiers.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
/// A save stops waiting for room when those of later steps hold more than one in this many of the
/// engine's blocks.
const BACKLOG_DIVISOR: usize = 8;

/// A job that has ended on this rank.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// For the scheduler.
    pub report: Report,
    /// For a load, the request that waits for it.
    pub loaded: Option<String>,
    /// The blocks of a load after its [valid ones](Report::valid_blocks). If it is not complete and
    /// this is empty, none of its blocks is valid.
    pub invalid_blocks: Vec<u32>,
    /// What went wrong, if it was more than a miss or a lack of room.
    pub error: Option<Error>,
}

/// One rank's side of an engine. It reports every job of every plan exactly once.
pub struct Worker {
    runtime: Handle,
    connector: Connector,
    rank: usize,
    groups: Vec<Arc<SharedMemory>>,
    stream: EngineStream,
    pinned_pool: PinnedPool,
    is_suspended: bool,
    /// Saves whose KV the forward pass has yet to write.
    waiting: Vec<Job>,
    running: HashMap<u64, AbortHandle>,
    /// Those of its lookups, until the scheduler releases them.
    leases: HashMap<u64, Arc<OnceLock<Found>>>,
    /// Closes when the latest save ends. Saves go in order, so a chunk follows its predecessor.
    last_save: Option<oneshot::Receiver<()>>,
    /// Counts the blocks of all saves that have started. A save watches it for the backlog behind it.
    saved_blocks: watch::Sender<usize>,
    sender: mpsc::Sender<Finished>,
    finished: mpsc::Receiver<Finished>,
}

impl Worker {
    /// `groups` has the memory of each layer group that this rank has, in order.
    pub fn new(
        connector: Connector,
        runtime: Handle,
        rank: usize,
        groups: Vec<SharedMemory>,
    ) -> Self {
        let (sender, finished) = mpsc::channel();
        let groups = groups.into_iter().map(Arc::new).collect();
        let (stream, waiting, running, leases, last_save) = Default::default();
        Self {
            runtime,
            connector,
            rank,
            groups,
            stream,
            pinned_pool: PinnedPool::default(),
            is_suspended: false,
            waiting,
            running,
            leases,
            last_save,
            saved_blocks: watch::Sender::new(0),
            sender,
            finished,
        }
    }

    /// [Pins the pool](Connector::pin_pool), if the pages are on a device. Call it before the
    /// engine serves.
    pub async fn pin_pool(&mut self) -> Result<()> {
        if let Some(longest) = self.groups.iter().max_by_key(|group| group.layout().chunk_bytes()) {
            self.pinned_pool = self.connector.pin_pool(&longest.pages(&self.stream)?).await;
        }
        Ok(())
    }

    /// Names the stream on which the engine queues its work. A job on a device waits for all that
    /// this stream had been given when [`begin`](Self::begin) or [`computed`](Self::computed)
    /// started the job, and the engine's thread waits for nothing.
    ///
    /// # Safety
    ///
    /// At each such call until the next of this one, `stream` is a live `CUstream` of the device
    /// that has the pages, or names a default stream.
    #[allow(unsafe_code)]
    pub unsafe fn follow(&mut self, stream: usize) {
        // SAFETY: the caller's promise.
        self.stream = unsafe { EngineStream::new(stream) };
    }

    /// While it is suspended, each job that would start fails instead. That is for the time in
    /// which the worker knows that the weights have changed, and the scheduler does not.
    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
    }

    /// Starts a step's lookups and loads. Its saves wait for [`computed`](Self::computed).
    pub fn begin(&mut self, plan: Plan) {
        // Those of an earlier step are computed by now, whether or not the engine said so.
        self.computed();
        self.waiting = plan.saves;
        plan.released.iter().for_each(|id| drop(self.leases.remove(id)));
        for (_, owner, tokens) in plan.loaded_tokens.iter().filter(|(rank, ..)| *rank == self.rank)
        {
            service::of(self.connector.manager()).count_loaded(Some(*owner), *tokens);
        }
        for RemoteHint { rank, chain, fields, hint } in plan.hints {
            if let Some(chain) = service::decode(&chain).ok().filter(|_| rank == self.rank) {
                let chain = with_fields(chain, fields);
                hints::start(self.connector.manager(), &self.runtime, chain, hint);
            }
        }
        plan.lookups.into_iter().for_each(|lookup| self.look_up(lookup));
        for job in plan.loads {
            let Job { id, request, chains, runs, may_be_partial, .. } = job;
            let reporter = self.reporter(id, Some(request));
            let (connector, shares) = (self.connector.clone(), self.shares(runs, &reporter));
            self.spawn(
                reporter,
                async move { load(connector, &chains, shares?, may_be_partial).await },
            );
        }
        plan.cancelled.iter().filter_map(|job| self.running.get(job)).for_each(AbortHandle::abort);
    }

    fn look_up(&mut self, RemoteLookup { id, rank, chain, fields, expected }: RemoteLookup) {
        if rank != self.rank {
            return;
        }
        let (manager, slot) = (self.connector.manager().clone(), Arc::new(OnceLock::new()));
        self.leases.insert(id, slot.clone());
        self.spawn(self.reporter(id, None), async move {
            let chain = with_fields(service::decode(&chain)?, fields);
            let is_ordinary = expected.is_none();
            let found = lookup::look_up(&manager, &chain, expected).await;
            let &Found { chunks, shared_prefix, has_handover, .. } = slot.get_or_init(|| found);
            let complete = is_ordinary || has_handover;
            Ok(Outcome::Found { chunks, shared_chunks: shared_prefix, complete })
        });
    }

    /// The step's forward pass has written its KV, or is queued on the stream that the worker
    /// [follows](Self::follow). So its saves start.
    ///
    /// They wait for room in the tiers, but not for so long that the engine runs out of blocks: after
    /// 10 seconds, or once the saves of later steps hold more than an eighth of all blocks, they drop
    /// what has no room.
    pub fn computed(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let blocks: usize = self.waiting.iter().map(|job| job.blocks().len()).sum();
        self.saved_blocks.send_modify(|all| *all += blocks);
        let limit = *self.saved_blocks.borrow() + self.max_backlog();
        for Job { id, chains, first_chunk, runs, .. } in mem::take(&mut self.waiting) {
            let reporter = self.reporter(id, None);
            let (connector, shares) = (self.connector.clone(), self.shares(runs, &reporter));
            let (turn, ended) = oneshot::channel::<()>();
            let before = self.last_save.replace(ended);
            let mut saved_blocks = self.saved_blocks.subscribe();
            self.spawn(reporter, async move {
                let _turn = turn;
                let timeout = tokio::time::sleep(ROOM_TIMEOUT);
                if let Some(before) = before {
                    let _ = before.await;
                }
                let shares = shares?;
                let save = |wait| save(&connector, &chains, first_chunk, &shares, wait);
                tokio::select! {
                    biased;
                    _ = saved_blocks.wait_for(|blocks| *blocks > limit) => {}
                    () = timeout => {}
                    outcome = save(Wait::ForRoom) => return outcome,
                }
                // This passes over the chunks that are stored by now.
                save(Wait::Never).await
            });
        }
    }

    fn max_backlog(&self) -> usize {
        self.groups.first().map_or(0, |group| group.layout().blocks() / BACKLOG_DIVISOR)
    }

    /// The jobs that have ended. If some are running and none has, it waits up to `timeout`.
    pub fn poll(&mut self, timeout: Duration) -> Vec<Finished> {
        if self.running.is_empty() {
            return Vec::new();
        }
        let first = self.finished.recv_timeout(timeout).ok();
        let finished: Vec<_> = first.into_iter().chain(self.finished.try_iter()).collect();
        for ended in &finished {
            self.running.remove(&ended.report.job);
        }
        finished
    }

    /// Gives the running jobs up to `timeout`, and cuts short those that are left. When it
    /// succeeds, nothing touches the engine's memory, and the next [`poll`](Self::poll) has them all.
    ///
    /// Saves that still wait for their forward pass fail. It is an error if a device has started a
    /// copy and does not end it. That job is reported once it does.
    pub fn settle(&mut self, timeout: Duration) -> Result<()> {
        for job in mem::take(&mut self.waiting) {
            self.spawn(self.reporter(job.id, None), async { Ok(Outcome::Failed) });
        }
        // No save waits for room any longer, as if a full backlog had come behind the last.
        self.saved_blocks.send_modify(|blocks| *blocks += self.max_backlog() + 1);
        let mut ended = Vec::new();
        self.collect_all(&mut ended, timeout);
        self.running.values().for_each(AbortHandle::abort);
        self.collect_all(&mut ended, STOP_TIME);
        let left = self.running.len() - ended.len();
        for finished in ended {
            let _ = self.sender.send(finished);
        }
        match left {
            0 => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Timeout,
                format!(
                    "{left} of the loads and saves cannot be stopped, so the KV cache is still in \
                     use; restart the engine, and look for an Xid in dmesg"
                ),
            )),
        }
    }

    /// Adds the jobs that end within `limit` to `ended`, and returns early once it has them all.
    fn collect_all(&self, ended: &mut Vec<Finished>, limit: Duration) {
        let started = Instant::now();
        while ended.len() < self.running.len()
            && let Ok(next) = self.finished.recv_timeout(limit.saturating_sub(started.elapsed()))
        {
            ended.push(next);
        }
    }

    fn reporter(&self, job: u64, loaded: Option<String>) -> Arc<Mutex<Reporter>> {
        let (outcome, sender) = (Ok(Outcome::Failed), self.sender.clone());
        Arc::new(Mutex::new(Reporter { job, loaded, outcome, sender }))
    }

    /// The runs that this rank has a part in. It is called on the engine's thread, so that a job
    /// follows this step's work on the device, and not that of later steps.
    fn shares(&self, runs: Vec<Run>, reporter: &Arc<Mutex<Reporter>>) -> Result<Vec<Share>> {
        let own = runs.into_iter().filter_map(|run| Some(((*run.parts.get(self.rank)?)?, run)));
        let share = |(part, run): (Part, Run)| {
            let missing =
                || Error::input(format!("rank {} has no layer group {}", self.rank, run.group));
            let pages = self.groups.get(part.memory).ok_or_else(missing)?.pages(&self.stream)?;
            // The report lets the engine reuse the blocks, so it waits for every copy.
            pages.keep_alive(reporter.clone());
            Ok(Share { run, part, pages })
        };
        own.map(share).collect()
    }

    fn spawn(
        &mut self,
        reporter: Arc<Mutex<Reporter>>,
        work: impl Future<Output = Result<Outcome>> + Send + 'static,
    ) {
        let (job, is_suspended) = (reporter.lock().job, self.is_suspended);
        let task = self.runtime.spawn(async move {
            if !is_suspended {
                let outcome = tokio::time::timeout(DEADLINE, work).await;
                if let (Ok(Err(error)), 2..) = (&outcome, Arc::strong_count(&reporter)) {
                    tracing::error!(
                        "blocks stay out of use, as their copy may not have ended: {error}"
                    );
                }
                reporter.lock().outcome = outcome.unwrap_or(Ok(Outcome::Failed));
            }
        });
        self.running.insert(job, task.abort_handle());
    }
}

enum Outcome {
    Complete,
    /// A load has filled its first blocks, and not the others.
    Partial {
        valid_blocks: usize,
        invalid_blocks: Vec<u32>,
    },
    /// A lookup has a lease on so many chunks.
    Found {
        chunks: usize,
        shared_chunks: usize,
        complete: bool,
    },
    Failed,
}

/// Reports when it drops, so a job that is cancelled or panics is reported too.
struct Reporter {
    job: u64,
    loaded: Option<String>,
    outcome: Result<Outcome>,
    sender: mpsc::Sender<Finished>,
}

impl Drop for Reporter {
    fn drop(&mut self) {
        let (valid_blocks, invalid_blocks) = match &mut self.outcome {
            Ok(Outcome::Partial { valid_blocks, invalid_blocks }) => {
                (*valid_blocks, mem::take(invalid_blocks))
            }
            Ok(Outcome::Found { chunks, .. }) => (*chunks, Vec::new()),
            _ => (0, Vec::new()),
        };
        let complete =
            matches!(self.outcome, Ok(Outcome::Complete | Outcome::Found { complete: true, .. }));
        let shared_chunks = match self.outcome {
            Ok(Outcome::Found { shared_chunks, .. }) => shared_chunks,
            _ => 0,
        };
        let report = Report { job: self.job, complete, valid_blocks, shared_chunks };
        let (loaded, error) = (self.loaded.take(), self.outcome.as_ref().err().cloned());
        let _ = self.sender.send(Finished { report, loaded, invalid_blocks, error });
    }
}

/// A rank's part in one run of a job.
struct Share {
    run: Run,
    part: Part,
    pages: PagedMemory<'static>,
}

/// The keys of one part, from a job's chains.
fn keys_of(Part { host, group, shard, .. }: Part, chains: &[Vec<u8>]) -> Result<Chain> {
    service::decode(chains.get(host).map_or(&[], Vec::as_slice))?.part(group, shard)
}

async fn load(
    connector: Connector,
    chains: &[Vec<u8>],
    shares: Vec<Share>,
    may_be_partial: bool,
) -> Result<Outcome> {
    for Share { run, part, mut pages } in shares {
        let (part, memory) = (keys_of(part, chains)?.near(pages.node()), &mut pages);
        let chunks = run.chunks(memory.layout().chunk_blocks());
        let lease = service::claim_uncounted(connector.manager(), &part, chunks.clone()).await;
        let needed = if may_be_partial { chunks.start + 1 } else { chunks.end };
        if lease.chunks() < needed {
            return Ok(Outcome::Failed);
        }
        match connector.load_blocks(&lease, run.first, memory, &run.ids).await? {
            all if all == run.ids.len() => {}
            valid_blocks @ 1.. if may_be_partial => {
                let invalid_blocks = run.ids[valid_blocks..].to_vec();
                return Ok(Outcome::Partial { valid_blocks, invalid_blocks });
            }
            _ => return Ok(Outcome::Failed),
        }
    }
    Ok(Outcome::Complete)
}

async fn save(
    connector: &Connector,
    chains: &[Vec<u8>],
    first_chunk: usize,
    shares: &[Share],
    wait: Wait,
) -> Result<Outcome> {
    for Share { run, part, pages: memory } in shares {
        let part = keys_of(*part, chains)?;
        let chunks = run.chunks(memory.layout().chunk_blocks());
        let Some(start) = chunks.start.checked_sub(first_chunk) else { return Ok(Outcome::Failed) };
        let (chunks, all) = (start..chunks.end - first_chunk, chunks.len());
        if connector.store(&part, chunks, memory, &run.ids, wait).await? < all {
            return Ok(Outcome::Failed);
        }
    }
    Ok(Outcome::Complete)
}
