//! The time as eviction policies see it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

/// The clock of eviction policies. Deadlines, leases and the breaker run on that of tokio, which a
/// test can pause.
pub trait Clock: Send + Sync + 'static {
    /// The time since some fixed start. It never runs backward.
    fn now(&self) -> Duration;
}

/// A clock that moves only when it is set, as by a trace. A clone is the same clock.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// Moves it to `now`, unless it is past that already.
    pub fn set(&self, now: Duration) {
        self.0.fetch_max(now.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}
