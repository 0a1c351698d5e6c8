//! Lookups, which run beside the engine's thread.
//!
//! A hit is a length that every host can serve. With full attention alone that is the shortest of
//! their answers. With a window or a state a host may not be able to serve a shorter length than
//! it has offered, so it is asked again for that one, until all agree.

use std::{
    collections::HashMap,
    mem,
    ops::Range,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use kvrack_manager::{
    Chain, Lease, Manager,
    service::{self, Claim},
};
use tokio::runtime::Handle;

use super::{
    Geometry,
    plan::{Plan, RemoteLookup, Report},
};

/// For this long after it starts, a lookup is waited for: most answer by then, and asking again
/// costs the request a whole step. All lookups of a step share the wait.
const GRACE: Duration = Duration::from_millis(2);
/// After this, computing is better than waiting.
pub(super) const DEADLINE: Duration = Duration::from_secs(2);
/// Well within a lease's life, so that the load still has time.
const FRESH: Duration = Duration::from_secs(20);
/// How many requests may look up before their turn. A long queue would otherwise lease a whole tier.
const EARLY: usize = 32;
/// Hosts that still disagree after so many rounds of questions give a miss. Each takes a step.
const MAX_ROUNDS: usize = 4;
/// Lookups on other hosts are numbered from here, far from loads and saves.
const FIRST_REMOTE_ID: u64 = 1 << 62;

/// When this step first asked for an answer.
#[derive(Default)]
struct Step(Option<Instant>);

impl Step {
    /// How long to wait for a lookup that `started` then.
    fn wait_time(&mut self, started: Instant, now: Instant) -> Duration {
        GRACE.saturating_sub(now - started.min(*self.0.get_or_insert(now)))
    }
}

/// Starts an engine's lookups, and bounds what they cost it.
pub(super) struct Lookups {
    pub(super) manager: Manager,
    runtime: Handle,
    /// For each host, the rank to ask, unless the host is the scheduler's.
    delegates: Vec<Option<usize>>,
    is_full_attention: bool,
    full_group: Option<usize>,
    /// Each lookup has a clone.
    count: Arc<()>,
    step: Step,
    remote: Remote,
}

impl Lookups {
    pub(super) fn new(manager: Manager, runtime: Handle, geometry: &Geometry) -> Self {
        Self {
            manager,
            runtime,
            delegates: geometry.hosts.all.iter().map(|host| host.delegate).collect(),
            is_full_attention: geometry.is_full_attention(),
            full_group: geometry.full_group(),
            count: Arc::default(),
            step: Step::default(),
            remote: Remote::new(),
        }
    }

    pub(super) fn may_start_early(&self) -> bool {
        Arc::strong_count(&self.count) <= EARLY
    }

    /// `chains` has one for each host.
    pub(super) fn start(&mut self, chains: Vec<Chain>) -> Lookup {
        let ask = |(host, chain): (usize, &Chain)| self.ask(host, chain.clone());
        let questions = chains.iter().enumerate().map(ask).collect();
        let _counted = self.count.clone();
        Lookup { started: Instant::now(), chains, questions, rounds: 1, shared_prefix: 0, _counted }
    }

    fn ask(&mut self, host: usize, chain: Chain) -> Question {
        let (sender, receiver) = mpsc::channel();
        match self.delegates[host] {
            Some(rank) => self.remote.ask(rank, &chain, sender),
            None => {
                let (manager, full_group) = (self.manager.clone(), self.full_group);
                self.runtime.spawn(async move {
                    let answer = Answer::of_own_host(&manager, &chain, full_group);
                    if let Ok(answer) = tokio::time::timeout(DEADLINE, answer).await {
                        // If the request is gone, this drops the lease.
                        let _ = sender.send(answer);
                    }
                });
            }
        }
        Question { receiver, answer: None }
    }

    /// A lookup's hit, or `None` if it is not known yet.
    pub(super) fn wait(&mut self, lookup: &mut Lookup) -> Option<Hit> {
        if let (Some(None), Some(own)) = (self.delegates.first(), lookup.questions.first_mut())
            && own.answer.is_none()
        {
            own.receive(self.step.wait_time(lookup.started, Instant::now()));
        }
        if let Some(hit) = self.hit(lookup) {
            return Some(hit);
        }
        let lengths: Vec<_> = lookup.answers().map(|it| Some(it?.chunks)).collect::<Option<_>>()?;
        let shortest = *lengths.iter().min()?;
        lookup.rounds += 1;
        for host in (0..lengths.len()).filter(|&host| lengths[host] > shortest) {
            lookup.questions[host] = self.ask(host, lookup.chains[host].prefix(shortest));
        }
        None
    }

    /// As [`wait`](Self::wait), but it neither waits nor asks again.
    pub(super) fn hit(&self, lookup: &mut Lookup) -> Option<Hit> {
        lookup.receive();
        let answers: Vec<_> = lookup.answers().collect();
        // A new prompt need not wait for the other hosts.
        if answers.iter().flatten().any(|answer| answer.chunks == 0) {
            return Some(Hit::default());
        }
        let answers: Vec<_> = answers.into_iter().collect::<Option<_>>()?;
        let chunks = answers.iter().map(|answer| answer.chunks).min()?;
        if self.is_full_attention || answers.iter().all(|answer| answer.chunks == chunks) {
            return Some(Hit { chunks, answers });
        }
        (lookup.rounds >= MAX_ROUNDS).then(Hit::default)
    }

    /// Hears a rank's report, if it is the answer to a lookup.
    pub(super) fn reported(&mut self, report: Report) {
        let Remote { awaited, release, .. } = &mut self.remote;
        if let Some(sender) = awaited.remove(&report.job) {
            let _remote = Some(RemoteLease { id: report.job, release: release.clone() });
            let _ =
                sender.send(Answer { chunks: report.valid_blocks, _remote, ..Answer::default() });
        }
    }

    /// Adds to the step's plan what the other hosts are to look up, and to release.
    pub(super) fn end_step(&mut self, plan: &mut Plan) {
        self.step = Step::default();
        plan.lookups = mem::take(&mut self.remote.unsent);
        plan.released.extend(self.remote.released.try_iter());
    }
}

/// The lookups on other hosts than the scheduler's.
struct Remote {
    next_id: u64,
    unsent: Vec<RemoteLookup>,
    awaited: HashMap<u64, mpsc::Sender<Answer>>,
    release: mpsc::Sender<u64>,
    released: mpsc::Receiver<u64>,
}

impl Remote {
    fn new() -> Self {
        let ((release, released), (unsent, awaited)) = (mpsc::channel(), Default::default());
        Self { next_id: FIRST_REMOTE_ID, unsent, awaited, release, released }
    }

    fn ask(&mut self, rank: usize, chain: &Chain, sender: mpsc::Sender<Answer>) {
        self.unsent.push(RemoteLookup { id: self.next_id, rank, chain: service::encode(chain) });
        self.awaited.insert(self.next_id, sender);
        self.next_id += 1;
    }
}

/// Stands for a lease that a rank holds. The next plan after it drops ends that lease.
struct RemoteLease {
    id: u64,
    release: mpsc::Sender<u64>,
}

impl Drop for RemoteLease {
    fn drop(&mut self) {
        let _ = self.release.send(self.id);
    }
}

/// What one host can serve.
#[derive(Default)]
struct Answer {
    chunks: usize,
    /// The chunks that it has of full attention, if those are more.
    shared_prefix: usize,
    lease: Option<Lease>,
    _remote: Option<RemoteLease>,
}

impl Answer {
    async fn of_own_host(manager: &Manager, chain: &Chain, full_group: Option<usize>) -> Self {
        let lease = manager.lookup(chain).await;
        let (chunks, mut held) = (lease.chunks(), 0);
        let part = full_group.filter(|_| chunks < chain.len()).map(|group| chain.part(group, 0));
        if let Some(Ok(part)) = part {
            // The lookup has just asked the shared tiers for these.
            let claim = Claim { skips_shared_tiers: true, ..Claim::default() };
            held = service::claim(manager, &part, chunks..part.len(), claim).await.chunks();
        }
        let shared_prefix = if held > chunks { held } else { 0 };
        Self { chunks, shared_prefix, lease: Some(lease), _remote: None }
    }
}

/// A lookup on one host.
struct Question {
    receiver: mpsc::Receiver<Answer>,
    answer: Option<Arc<Answer>>,
}

impl Question {
    fn receive(&mut self, timeout: Duration) {
        if self.answer.is_none() {
            self.answer = match self.receiver.recv_timeout(timeout) {
                Err(RecvTimeoutError::Timeout) => None,
                ended => Some(Arc::new(ended.unwrap_or_default())),
            };
        }
    }
}

/// One request's lookup, on all hosts.
pub(super) struct Lookup {
    started: Instant,
    chains: Vec<Chain>,
    questions: Vec<Question>,
    rounds: usize,
    /// See [`Scheduler::shared_prefix`](super::Scheduler::shared_prefix). It counts chunks.
    pub(super) shared_prefix: usize,
    _counted: Arc<()>,
}

impl Lookup {
    /// Whether the request has been queued for so long that it should ask again.
    pub(super) fn is_stale(&self) -> bool {
        self.started.elapsed() > FRESH
    }

    fn receive(&mut self) {
        self.questions.iter_mut().for_each(|question| question.receive(Duration::ZERO));
        let shared_prefix = self.answers().flatten().map(|answer| answer.shared_prefix).max();
        self.shared_prefix = self.shared_prefix.max(shared_prefix.unwrap_or(0));
    }

    fn answers(&self) -> impl Iterator<Item = Option<Arc<Answer>>> {
        self.questions.iter().map(|question| question.answer.clone())
    }
}

/// Chunks that every host keeps until this drops.
#[derive(Default)]
pub(super) struct Hit {
    pub(super) chunks: usize,
    answers: Vec<Arc<Answer>>,
}

impl Hit {
    /// Splits `tokens` by the tier in which the scheduler's host has them.
    pub(super) fn supplies(&self, tokens: &Range<usize>, chunk_tokens: usize) -> Vec<Supply> {
        let supply = |service::Source { tier, is_ram, is_shared, chunks }| {
            let [start, end] = [chunks.start, chunks.end]
                .map(|chunk| chunk.saturating_mul(chunk_tokens).clamp(tokens.start, tokens.end));
            (start < end).then(|| Supply { tier, is_ram, is_shared, tokens: end - start })
        };
        let leases = self.answers.iter().filter_map(|answer| answer.lease.as_ref());
        leases.flat_map(service::sources).filter_map(supply).collect()
    }
}

/// The tokens of a load that one tier supplies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Supply {
    /// The tier's name.
    pub tier: String,
    /// Whether the tier is this host's memory.
    pub is_ram: bool,
    /// Whether other hosts use it too.
    pub is_shared: bool,
    /// How many.
    pub tokens: usize,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_waits_once_however_many_lookups_start_in_it() {
        let (mut step, start) = (Step::default(), Instant::now());
        let waits = [0, 1, 2, 3]
            .map(|halves| start + GRACE / 2 * halves)
            .map(|now| step.wait_time(now, now));
        assert_eq!(waits, [GRACE, GRACE / 2, Duration::ZERO, Duration::ZERO]);
        assert_eq!(Step::default().wait_time(start, start + GRACE), Duration::ZERO);
    }
}
