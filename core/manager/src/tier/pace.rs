//! How fast a shared store's reads have been, and so how long one is worth waiting for.

use std::time::Duration;

/// A read may be this many times slower than the slowest recent one.
const TOLERANCE: f64 = 4.0;
/// What is left of a peak after each further call.
const DECAY: f64 = 0.98;
/// A store is expected to move at least this much in its `timeout`: 100 MB/s by default.
const BYTES_PER_TIMEOUT: f64 = 1e9;

#[derive(Default)]
pub(crate) struct Pace {
    /// The slowest recent call, in seconds.
    slowest: f64,
    /// The highest recent rate, in bytes a second.
    rate: f64,
}

impl Pace {
    /// A call has succeeded in this `time`, with `bytes` in flight in all.
    pub(crate) fn note(&mut self, time: Duration, bytes: u64) {
        self.slowest = (self.slowest * DECAY).max(time.as_secs_f64());
        self.rate = (self.rate * DECAY).max(bytes as f64 / time.as_secs_f64().max(1e-3));
    }

    /// How long a load waits for a read while `bytes` are in flight.
    pub(crate) fn allowance(&self, bytes: u64, timeout: Duration) -> Duration {
        let limit = timeout.as_secs_f64();
        let expected = self.slowest + bytes as f64 / self.rate.max(BYTES_PER_TIMEOUT / limit);
        let seconds = limit / 10.0 + TOLERANCE * expected;
        Duration::try_from_secs_f64(seconds).unwrap_or(timeout).min(timeout)
    }
}
