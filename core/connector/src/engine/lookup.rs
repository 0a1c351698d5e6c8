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

use kvrack_backend::Completion;
use kvrack_manager::{
    Chain, Lease, Manager,
    service::{self, Claim, Owner},
};
use tokio::runtime::Handle;

use super::{
    Geometry,
    hints::{self, Hint},
    plan::{Expected, Plan, RemoteHint, RemoteLookup, Report},
    waiting,
};

/// For this long after it starts, a lookup is waited for: most answer by then, and asking again
/// costs the request a whole step. All lookups of a step share the wait.
const GRACE: Duration = Duration::from_millis(2);
/// After this, computing is better than waiting.
const DEADLINE: Duration = Duration::from_secs(2);
/// Well within a lease's life, so that the load still has time.
const FRESH: Duration = Duration::from_secs(20);
/// How many requests may look up before their turn. A long queue would otherwise lease a whole tier.
const EARLY: usize = 32;
/// Hosts that still disagree after so many rounds of questions give a miss. Each takes a step.
const MAX_ROUNDS: usize = 4;
/// Lookups on other hosts are numbered from here, far from loads and saves.
const FIRST_REMOTE_ID: u64 = 1 << 62;

#[derive(Default)]
struct Step {
    /// When it first asked for an answer.
    began: Option<Instant>,
    /// How many requests it has passed over, because their lookups had not answered.
    unanswered: usize,
}

impl Step {
    /// How long to wait for a lookup that `started` then.
    fn wait_time(&mut self, started: Instant, now: Instant) -> Duration {
        GRACE.saturating_sub(now - started.min(*self.began.get_or_insert(now)))
    }
}

/// What one manager has for a request.
#[derive(Default)]
pub(super) struct Found {
    pub(super) chunks: usize,
    /// The chunks that it has of full attention, which are more if a window or a state is lacking.
    pub(super) shared_prefix: usize,
    pub(super) has_handover: bool,
    /// The first is that of the lookup.
    leases: Vec<Lease>,
}

/// Waits for the handover, if one is `expected`. Failing that it looks the chain up, and finds
/// nothing if that takes too long.
pub(super) async fn look_up(manager: &Manager, chain: &Chain, expected: Option<Expected>) -> Found {
    if let Some(expected) = &expected
        && let Some(leases) = waiting::wait_for(manager, chain, expected).await
    {
        return Found { chunks: chain.len(), shared_prefix: 0, has_handover: true, leases };
    }
    let both = async {
        let (lease, groups) = (manager.lookup(chain).await, chain.groups());
        let mut shared_prefix = lease.chunks();
        if shared_prefix < chain.len()
            && groups.iter().any(|group| group.window.is_some())
            && let Some(full) = groups.iter().position(|group| group.window.is_none())
            && let Ok(part) = chain.part(full, 0)
        {
            // The lookup has just asked the shared tiers for these.
            let claim = Claim { skips_shared_tiers: true, ..Claim::default() };
            let rest = shared_prefix..part.len();
            shared_prefix = service::claim(manager, &part, rest, claim).await.chunks();
        }
        Found { chunks: lease.chunks(), shared_prefix, has_handover: false, leases: vec![lease] }
    };
    tokio::time::timeout(DEADLINE, both).await.unwrap_or_default()
}

/// Starts an engine's lookups, and bounds what they cost it.
pub(super) struct Lookups {
    manager: Manager,
    runtime: Handle,
    /// For each host, the rank to ask, unless the host is the scheduler's.
    delegates: Vec<Option<usize>>,
    is_full_attention: bool,
    /// Whether a miss on the first host also shows where the prompt forks.
    first_host_sees_forks: bool,
    /// Each lookup has a clone.
    count: Arc<()>,
    step: Step,
    remote: Remote,
}

impl Lookups {
    pub(super) fn new(manager: Manager, runtime: Handle, geometry: &Geometry) -> Self {
        let hosts = &geometry.hosts.all;
        Self {
            manager,
            runtime,
            delegates: hosts.iter().map(|host| host.delegate).collect(),
            is_full_attention: geometry.is_full_attention(),
            first_host_sees_forks: hosts.iter().position(|it| it.has_full_attention) <= Some(0),
            count: Arc::default(),
            step: Step::default(),
            remote: Remote::new(),
        }
    }

    pub(super) fn may_start_early(&self) -> bool {
        Arc::strong_count(&self.count) <= EARLY
    }

    /// An engine goes on down its queue while lookups have no answer. This ends that for one step.
    pub(super) fn may_start_in_turn(&self) -> bool {
        self.step.unanswered < EARLY
    }

    /// `chains` has one for each host. So has `expected`, unless no handover is to be waited for.
    ///
    /// A wait for a handover counts against neither limit, so that it holds up no other request.
    pub(super) fn start(&mut self, chains: Vec<Chain>, expected: Vec<Expected>) -> Lookup {
        let (is_handover, mut expected) = (!expected.is_empty(), expected.into_iter());
        let ask = |(host, chain): (usize, &Chain)| self.ask(host, chain.clone(), expected.next());
        let questions = chains.iter().enumerate().map(ask).collect();
        let (started, counted) = (Instant::now(), (!is_handover).then(|| self.count.clone()));
        Lookup { started, chains, questions, rounds: 1, shared_prefix: 0, counted }
    }

    fn ask(&mut self, host: usize, chain: Chain, expected: Option<Expected>) -> Question {
        let (sender, receiver) = mpsc::channel();
        match self.delegates[host] {
            Some(rank) => self.remote.ask(rank, &chain, expected, sender),
            None => {
                let manager = self.manager.clone();
                let count = expected.is_some().then(|| Arc::downgrade(&self.count));
                self.runtime.spawn(async move {
                    let found = look_up(&manager, &chain, expected).await;
                    let _counted = count.and_then(|count| count.upgrade());
                    // If the request is gone, this drops the leases.
                    let _ = sender.send(Answer { found, _remote: None, _counted });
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
        self.step.unanswered += usize::from(lookup.counted.is_some());
        let lengths = lookup.answers().map(|it| Some(it?.found.chunks));
        let lengths: Vec<_> = lengths.collect::<Option<_>>()?;
        let shortest = *lengths.iter().min()?;
        lookup.rounds += 1;
        for host in (0..lengths.len()).filter(|&host| lengths[host] > shortest) {
            lookup.questions[host] = self.ask(host, lookup.chains[host].prefix(shortest), None);
        }
        None
    }

    /// As [`wait`](Self::wait), but it neither waits nor asks again.
    pub(super) fn hit(&self, lookup: &mut Lookup) -> Option<Hit> {
        lookup.receive();
        let answers: Vec<_> = lookup.answers().collect();
        // A new prompt need not wait for the other hosts.
        let is_miss = |Answer { found, .. }: &Answer| found.chunks == 0 && !found.has_handover;
        if self.first_host_sees_forks && is_miss(answers.first()?.as_ref()?) {
            return Some(Hit::default());
        }
        let answers: Vec<_> = answers.into_iter().collect::<Option<_>>()?;
        let chunks = answers.iter().map(|answer| answer.found.chunks).min()?;
        if answers.iter().all(|answer| answer.found.has_handover) {
            return Some(Hit { chunks, has_handover: true, answers });
        }
        if chunks == 0 {
            return Some(Hit::default());
        }
        if self.is_full_attention || answers.iter().all(|answer| answer.found.chunks == chunks) {
            return Some(Hit { chunks, has_handover: false, answers });
        }
        (lookup.rounds >= MAX_ROUNDS).then(Hit::default)
    }

    /// Hears a rank's report, if it is the answer to a lookup.
    pub(super) fn reported(&mut self, report: Report) {
        let Remote { awaited, release, .. } = &mut self.remote;
        if let Some((sender, is_handover)) = awaited.remove(&report.job) {
            let _remote = Some(RemoteLease { id: report.job, release: release.clone() });
            let (chunks, shared_prefix) = (report.valid_blocks, report.shared_chunks);
            let (has_handover, leases) = (is_handover && report.complete, Vec::new());
            let found = Found { chunks, shared_prefix, has_handover, leases };
            let _ = sender.send(Answer { found, _remote, _counted: None });
        }
    }

    /// Counts tokens as loaded on every host, as each has counted them as looked up.
    pub(super) fn count_loaded(&mut self, owner: Owner, tokens: u64) {
        for delegate in &self.delegates {
            match *delegate {
                Some(rank) => self.remote.loaded_tokens.push((rank, owner, tokens)),
                None => service::of(&self.manager).count_loaded(Some(owner), tokens),
            }
        }
    }

    pub(super) fn complete(&self, request: Completion) {
        service::of(&self.manager).complete(request);
    }

    /// Passes a hint to every host. `chains` has one for each.
    pub(super) fn hint(&mut self, chains: Vec<Chain>, hint: Hint) {
        for (delegate, chain) in self.delegates.iter().zip(chains) {
            match *delegate {
                Some(rank) => {
                    let (fields, chain) =
                        (chain.namespace().fields().clone(), service::encode(&chain));
                    self.remote.hints.push(RemoteHint { rank, chain, fields, hint });
                }
                None => hints::start(&self.manager, &self.runtime, chain, hint),
            }
        }
    }

    /// Adds to the step's plan what the other hosts are to look up, and to release.
    pub(super) fn end_step(&mut self, plan: &mut Plan) {
        self.step = Step::default();
        plan.lookups = mem::take(&mut self.remote.unsent);
        plan.loaded_tokens = mem::take(&mut self.remote.loaded_tokens);
        plan.hints = mem::take(&mut self.remote.hints);
        plan.released.extend(self.remote.released.try_iter());
    }
}

/// The lookups on other hosts than the scheduler's.
struct Remote {
    next_id: u64,
    unsent: Vec<RemoteLookup>,
    /// With whether it waits for a handover.
    awaited: HashMap<u64, (mpsc::Sender<Answer>, bool)>,
    release: mpsc::Sender<u64>,
    released: mpsc::Receiver<u64>,
    loaded_tokens: Vec<(usize, Owner, u64)>,
    hints: Vec<RemoteHint>,
}

impl Remote {
    fn new() -> Self {
        let (release, released) = mpsc::channel();
        let (unsent, awaited, loaded_tokens, hints) = Default::default();
        Self { next_id: FIRST_REMOTE_ID, unsent, awaited, release, released, loaded_tokens, hints }
    }

    fn ask(
        &mut self,
        rank: usize,
        chain: &Chain,
        expected: Option<Expected>,
        sender: mpsc::Sender<Answer>,
    ) {
        let (fields, chain) = (chain.namespace().fields().clone(), service::encode(chain));
        self.awaited.insert(self.next_id, (sender, expected.is_some()));
        self.unsent.push(RemoteLookup { id: self.next_id, rank, chain, fields, expected });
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
    found: Found,
    _remote: Option<RemoteLease>,
    /// A wait for a handover counts among the lookups once it holds leases.
    _counted: Option<Arc<()>>,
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
    /// `None` if it waits for a handover.
    counted: Option<Arc<()>>,
}

impl Lookup {
    /// Whether the request has been queued for so long that it should ask again.
    pub(super) fn is_stale(&self) -> bool {
        self.started.elapsed() > FRESH
    }

    fn receive(&mut self) {
        self.questions.iter_mut().for_each(|question| question.receive(Duration::ZERO));
        let shared_prefix = self.answers().flatten().map(|it| it.found.shared_prefix).max();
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
    /// Whether every host also has all of the handover that was expected.
    pub(super) has_handover: bool,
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
        let leases = self.answers.iter().filter_map(|answer| answer.found.leases.first());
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
