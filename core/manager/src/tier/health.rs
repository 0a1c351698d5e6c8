//! A circuit breaker: when a failing tier is bypassed, and when it is probed.

use std::time::Duration;

use kvrack_backend::{Error, ErrorKind, Result};

/// Calls of one kind in a row that may fail before the tier is bypassed.
pub(super) const STRIKES: u8 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A tier that has worked for this long starts again from the first pause.
const PROBATION: Duration = Duration::from_secs(60);

/// A kind of call. One kind can fail while another works, so each is judged by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// The scan at start.
    Scan,
    /// A question that moves no payload.
    Lookup,
    Read,
    Write,
}

#[derive(Default)]
pub(crate) struct Health {
    strikes: [u8; 4],
    /// The kinds of call that have to pass a probe before they are made again.
    failing: [bool; 4],
    /// Whether a lack of room is a failure, as it is where kvrack cannot evict.
    is_shared: bool,
    pause: Duration,
    back_since: Option<Duration>,
}

impl Health {
    /// That of a tier which has not been scanned.
    pub(crate) fn new(is_shared: bool) -> Self {
        Self { failing: [true, false, false, false], is_shared, ..Self::default() }
    }

    pub(crate) fn is_failing(&self, access: Access) -> bool {
        self.failing[access as usize]
    }

    pub(crate) fn can_read(&self) -> bool {
        ![Access::Scan, Access::Lookup, Access::Read].iter().any(|it| self.is_failing(*it))
    }

    /// What cannot be read is not worth writing.
    pub(crate) fn can_write(&self) -> bool {
        self.can_read() && !self.is_failing(Access::Write)
    }

    /// Judges the tier by one call, which was `overdue` or gave these results. A call fails only if
    /// all its items do, and for a cause that lies with the tier and not with one record.
    pub(crate) fn judge<T>(&mut self, access: Access, results: &[Result<T>], overdue: bool) {
        let blames_tier = |error: &Error| match error.kind() {
            ErrorKind::Full => self.is_shared,
            kind => kind != ErrorKind::Damaged,
        };
        let strikes = &mut self.strikes[access as usize];
        if results.iter().any(Result::is_ok) {
            *strikes = 0;
        } else if results.iter().any(|result| result.as_ref().is_err_and(blames_tier)) {
            *strikes = strikes.saturating_add(1);
            self.failing[access as usize] |= overdue || *strikes >= STRIKES;
            // A backend that hangs on a write may hang on a read, where a request would wait for it.
            self.failing[Access::Read as usize] |= overdue && access == Access::Write;
        }
    }

    /// How long to leave the tier alone before the next probe.
    pub(crate) fn next_pause(&mut self, now: Duration) -> Duration {
        if self.back_since.take().is_some_and(|since| now >= since + PROBATION) {
            self.pause = Duration::ZERO;
        }
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.pause
    }

    pub(crate) fn heal(&mut self, access: Access, now: Duration) {
        (self.strikes[access as usize], self.failing[access as usize]) = (0, false);
        self.back_since = self.can_write().then_some(now);
    }
}
