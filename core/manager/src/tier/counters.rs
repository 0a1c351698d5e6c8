//! Counts that are kept under the lock in a fixed size, and shaped only when a status is asked for.

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

use kvrack_backend::Reason;
use serde::{Deserialize, Serialize};

use crate::status::{Latency, RecentError, TierStatus};

const BOUNDS_IN_MICROS: [u64; 18] = [
    25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];
const REASONS: [(Reason, &str); 6] = [
    (Reason::Evicted, "evicted"),
    (Reason::Expired, "expired"),
    (Reason::Cleared, "cleared"),
    (Reason::Damaged, "damaged"),
    (Reason::Missing, "missing"),
    (Reason::WriteFailed, "write_failed"),
];
const MAX_ERRORS: usize = 16;
const MAX_MESSAGE_BYTES: usize = 1024;

/// How long calls have taken.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Histogram {
    /// The last is for those beyond every bound.
    counts: [u64; BOUNDS_IN_MICROS.len() + 1],
    sum: Duration,
    longest: Duration,
}

impl Histogram {
    pub(crate) fn add(&mut self, time: Duration) {
        let passed = BOUNDS_IN_MICROS.iter().take_while(|it| Duration::from_micros(**it) < time);
        self.counts[passed.count()] += 1;
        self.longest = self.longest.max(time);
        self.sum = self.sum.saturating_add(time);
    }

    pub(crate) fn status(&self) -> Latency {
        let mut so_far = 0;
        let buckets = BOUNDS_IN_MICROS.iter().zip(self.counts).map(|(bound, count)| {
            so_far += count;
            (*bound as f64 / 1e6, so_far)
        });
        Latency {
            count: self.counts.iter().sum(),
            sum_seconds: self.sum.as_secs_f64(),
            longest_seconds: self.longest.as_secs_f64(),
            buckets: buckets.collect(),
        }
    }
}

/// What reports and events call a reason.
pub(crate) fn name_of(reason: Reason) -> &'static str {
    REASONS.iter().find(|(known, _)| *known == reason).map_or("other", |(_, name)| name)
}

/// One tier's counts.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Counters {
    /// Those that a status gives as they are.
    pub(crate) totals: TierStatus,
    removals: [u64; REASONS.len()],
    pub(crate) reads: Histogram,
    pub(crate) writes: Histogram,
    /// Those of the dropped writes that had been owed.
    pub(crate) cancelled_debts: u64,
    /// How many of the dropped and failed writes a flush has told of.
    pub(crate) reported_losses: u64,
    /// The records that were found damaged at start, until a verification has told of them.
    pub(crate) lost_at_start: u64,
    /// What the tier held when its backend had no room well below its capacity, and a notice of it.
    pub(crate) full_early: Option<(u64, String)>,
}

impl Counters {
    pub(crate) fn written(&mut self, len: usize) {
        self.totals.written_chunks += 1;
        self.totals.written_bytes += len as u64;
    }

    pub(crate) fn removed(&mut self, reason: Reason) {
        if let Some(at) = REASONS.iter().position(|(known, _)| *known == reason) {
            self.removals[at] += 1;
        }
        self.totals.evicted_chunks += u64::from(reason == Reason::Evicted);
        self.totals.failed_writes += u64::from(reason == Reason::WriteFailed);
    }

    pub(crate) fn status(&self) -> TierStatus {
        TierStatus {
            removed: REASONS
                .iter()
                .map(|(_, name)| (*name).to_owned())
                .zip(self.removals)
                .collect(),
            read_latency: self.reads.status(),
            write_latency: self.writes.status(),
            ..self.totals.clone()
        }
    }
}

/// The latest errors that differ, the newest first.
#[derive(Default)]
pub(crate) struct Errors(VecDeque<RecentError>);

impl Errors {
    pub(crate) fn add(&mut self, tier: &str, message: &str) {
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let earlier =
            self.0.iter().position(|error| error.tier == tier && error.message == message);
        let mut error = earlier.and_then(|at| self.0.remove(at)).unwrap_or_else(|| RecentError {
            tier: tier.into(),
            message: message.into(),
            ..RecentError::default()
        });
        error.time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        error.count += 1;
        self.0.truncate(MAX_ERRORS - 1);
        self.0.push_front(error);
    }

    pub(crate) fn status(&self) -> Vec<RecentError> {
        self.0.iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_counts_the_calls_up_to_and_at_its_bound() {
        let mut histogram = Histogram::default();
        let times = [0, 25_000, 25_001, 10_000_000_000, 60_000_000_000].map(Duration::from_nanos);
        times.into_iter().for_each(|time| histogram.add(time));
        let Latency { count, sum_seconds, longest_seconds, buckets } = histogram.status();
        assert_eq!(buckets[..2], [(0.000_025, 2), (0.000_05, 3)]);
        assert_eq!((buckets.last(), count, longest_seconds), (Some(&(10.0, 4)), 5, 60.0));
        assert_eq!(sum_seconds, times.iter().sum::<Duration>().as_secs_f64());
    }

    #[test]
    fn errors_are_bounded_and_one_that_repeats_is_counted() {
        let mut errors = Errors::default();
        for number in 0..100 {
            errors.add("disk", &format!("{number:03}{}", "é".repeat(5000)));
            errors.add("disk", "again");
        }
        errors.add("s3", "again");
        let kept = errors.status();
        let newest: Vec<_> =
            kept.iter().map(|it| (&*it.tier, &it.message[..3], it.count)).collect();
        assert_eq!(newest[..3], [("s3", "aga", 1), ("disk", "aga", 100), ("disk", "099", 1)]);
        assert_eq!((kept.len(), kept[2].message.len()), (MAX_ERRORS, MAX_MESSAGE_BYTES - 1));
    }
}
