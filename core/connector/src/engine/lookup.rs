//! A lookup that runs beside the engine's thread.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use kvrack_manager::{Chain, Lease, Manager};
use tokio::runtime::Handle;

/// For this long after it starts, a lookup is waited for: most answer by then, and asking again
/// costs the request a whole step. Lookups that start together share the wait.
const GRACE: Duration = Duration::from_millis(2);
/// After this, computing is better than waiting.
const DEADLINE: Duration = Duration::from_secs(2);
/// Well within a lease's life, so that the load still has time.
const FRESH: Duration = Duration::from_secs(20);

pub(super) struct Lookup {
    started: Instant,
    /// `None` once it has ended.
    answer: Option<mpsc::Receiver<Lease>>,
    lease: Option<Lease>,
}

impl Lookup {
    pub(super) fn start(runtime: &Handle, manager: Manager, chain: Chain) -> Self {
        let (sender, answer) = mpsc::channel();
        runtime.spawn(async move {
            if let Ok(lease) = tokio::time::timeout(DEADLINE, manager.lookup(&chain)).await {
                // If the request is gone, this drops the lease.
                let _ = sender.send(lease);
            }
        });
        Self { started: Instant::now(), answer: Some(answer), lease: None }
    }

    /// Whether the request has been queued for so long that it should ask again.
    pub(super) fn is_stale(&self) -> bool {
        self.started.elapsed() > FRESH
    }

    /// The length of the hit, or `None` if it is not known yet.
    pub(super) fn chunks(&mut self) -> Option<usize> {
        if let Some(answer) = &self.answer {
            self.lease = match answer.recv_timeout(GRACE.saturating_sub(self.started.elapsed())) {
                Err(RecvTimeoutError::Timeout) => return None,
                ended => ended.ok(),
            };
            self.answer = None;
        }
        Some(self.lease.as_ref().map_or(0, Lease::chunks))
    }

    pub(super) fn into_lease(self) -> Option<Lease> {
        self.lease.or_else(|| self.answer?.try_recv().ok())
    }
}
