//! The bytes that a tier may write now: a token bucket, which is what makes a budget a cap.

use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// Unused credit is kept up to what this time earns.
const BURST: Duration = Duration::from_secs(3600);
/// With less credit than this time earns, the budget begins to decline chunks.
const RESERVE: Duration = Duration::from_secs(15 * 60);

/// A tier's credit, in bytes. It grows evenly with time, and is never negative.
#[derive(Clone, Copy, Debug)]
pub struct Credit {
    bytes_a_day: u64,
    /// The credit at `counted_at`.
    bytes: f64,
    counted_at: Duration,
    /// The credit at the start of the clock.
    opening: f64,
}

impl Credit {
    /// That of a tier which has never had a budget.
    pub fn first(bytes_a_day: u64) -> Self {
        Self::resumed(bytes_a_day, 0, RESERVE)
    }

    /// That of a tier which had `bytes` left, and has since written nothing for a `pause`.
    pub fn resumed(bytes_a_day: u64, bytes: u64, pause: Duration) -> Self {
        let left =
            Self { bytes_a_day, bytes: bytes as f64, counted_at: Duration::ZERO, opening: 0.0 };
        let opening = left.at(pause);
        Self { bytes: opening, opening, ..left }
    }

    /// The most that it can hold.
    pub fn burst(&self) -> u64 {
        self.earned_in(BURST) as u64
    }

    /// What it holds.
    pub fn bytes(&self, now: Duration) -> u64 {
        self.at(now) as u64
    }

    /// The least chance of a reuse that is worth a write. It rises from 0 to 1 as the reserve is
    /// used up, and so settles where the chunks above it take just what the budget earns.
    pub(super) fn threshold(&self, now: Duration) -> f32 {
        // After a start with no credit, a tier that spends little must not look short of it.
        let reserve = self.earned_in(RESERVE).min(self.opening + self.earned_in(now));
        (1.0 - self.at(now) / reserve.max(1.0)) as f32
    }

    /// Takes `bytes` if it has them, and says whether it had.
    pub fn take(&mut self, bytes: u64, now: Duration) -> bool {
        let left = self.at(now) - bytes as f64;
        if left >= 0.0 {
            (self.bytes, self.counted_at) = (left, now.max(self.counted_at));
        }
        left >= 0.0
    }

    /// Gives back bytes that were taken and not written.
    pub fn give_back(&mut self, bytes: u64) {
        self.bytes += bytes as f64;
    }

    fn at(&self, now: Duration) -> f64 {
        (self.bytes + self.earned_in(now.saturating_sub(self.counted_at)))
            .min(self.earned_in(BURST))
    }

    fn earned_in(&self, time: Duration) -> f64 {
        self.bytes_a_day as f64 * time.as_secs_f64() / DAY.as_secs_f64()
    }
}
