//! Decides when a failing tier is bypassed, and for how long.

use std::time::Duration;

use tokio::time::Instant;

/// Calls in a row that may fail before the tier is bypassed.
pub(crate) const STRIKES: u8 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A tier that has worked for this long starts again from the first pause.
const PROBATION: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Breaker {
    strikes: u8,
    pause: Duration,
    back_since: Option<Instant>,
}

impl Breaker {
    pub(crate) fn succeeded(&mut self) {
        self.strikes = 0;
    }

    /// Whether this failure is one too many. A missed deadline always is: it has cost a whole wait.
    pub(crate) fn failed(&mut self, missed_deadline: bool) -> bool {
        self.strikes = self.strikes.saturating_add(1);
        missed_deadline || self.strikes >= STRIKES
    }

    /// How long to leave the tier alone before the next try.
    pub(crate) fn next_pause(&mut self) -> Duration {
        if self.back_since.take().is_some_and(|since| since.elapsed() >= PROBATION) {
            self.pause = Duration::ZERO;
        }
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.pause
    }

    pub(crate) fn healed(&mut self) {
        (self.strikes, self.back_since) = (0, Some(Instant::now()));
    }
}
