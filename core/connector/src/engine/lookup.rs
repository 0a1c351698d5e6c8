//! Lookups, which run beside the engine's thread.

use std::{
    ops::Range,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use kvrack_manager::{Chain, Lease, Manager, service};
use tokio::runtime::Handle;

/// For this long after it starts, a lookup is waited for: most answer by then, and asking again
/// costs the request a whole step. All lookups of a step share the wait.
const GRACE: Duration = Duration::from_millis(2);
/// After this, computing is better than waiting.
const DEADLINE: Duration = Duration::from_secs(2);
/// Well within a lease's life, so that the load still has time.
const FRESH: Duration = Duration::from_secs(20);
/// How many requests may look up before their turn. A long queue would otherwise lease a whole tier.
const EARLY: usize = 32;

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
    /// Each lookup has a clone.
    count: Arc<()>,
    step: Step,
}

impl Lookups {
    pub(super) fn new(manager: Manager, runtime: Handle) -> Self {
        Self { manager, runtime, count: Arc::default(), step: Step::default() }
    }

    pub(super) fn may_start_early(&self) -> bool {
        Arc::strong_count(&self.count) <= EARLY
    }

    pub(super) fn start(&self, chain: Chain) -> Lookup {
        let (manager, (sender, answer)) = (self.manager.clone(), mpsc::channel());
        self.runtime.spawn(async move {
            if let Ok(lease) = tokio::time::timeout(DEADLINE, manager.lookup(&chain)).await {
                // If the request is gone, this drops the lease.
                let _ = sender.send(lease);
            }
        });
        let _counted = self.count.clone();
        Lookup { started: Instant::now(), answer: Some(answer), lease: None, _counted }
    }

    /// The length of a lookup's hit, or `None` if it is not known yet.
    pub(super) fn chunks(&mut self, lookup: &mut Lookup) -> Option<usize> {
        if let Some(answer) = &lookup.answer {
            let wait_time = self.step.wait_time(lookup.started, Instant::now());
            lookup.lease = match answer.recv_timeout(wait_time) {
                Err(RecvTimeoutError::Timeout) => return None,
                ended => ended.ok().map(Arc::new),
            };
            lookup.answer = None;
        }
        Some(lookup.lease.as_deref().map_or(0, Lease::chunks))
    }

    pub(super) fn end_step(&mut self) {
        self.step = Step::default();
    }
}

pub(super) struct Lookup {
    started: Instant,
    /// `None` once it has ended.
    answer: Option<mpsc::Receiver<Lease>>,
    lease: Option<Arc<Lease>>,
    _counted: Arc<()>,
}

impl Lookup {
    /// Whether the request has been queued for so long that it should ask again.
    pub(super) fn is_stale(&self) -> bool {
        self.started.elapsed() > FRESH
    }

    pub(super) fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.clone().or_else(|| self.answer.as_ref()?.try_recv().ok().map(Arc::new))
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

/// Splits `tokens` by the tier in which the lookup found them.
pub(super) fn supplies(lease: &Lease, tokens: &Range<usize>, chunk_tokens: usize) -> Vec<Supply> {
    let supply = |service::Source { tier, is_ram, is_shared, chunks }| {
        let [start, end] = [chunks.start, chunks.end]
            .map(|chunk| chunk.saturating_mul(chunk_tokens).clamp(tokens.start, tokens.end));
        (start < end).then(|| Supply { tier, is_ram, is_shared, tokens: end - start })
    };
    service::sources(lease).into_iter().filter_map(supply).collect()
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
