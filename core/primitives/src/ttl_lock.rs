//! A count of holders that lapses.

use std::time::{Duration, Instant};

use kvrack_lock::Mutex;

/// A thread-safe count with an expiry. The two change together.
///
/// It has no owner, so an `unlock` that comes after the expiry can release a newer holder. The
/// manager's leases have ids for that reason.
#[derive(Debug)]
pub struct TtlLock {
    ttl: Duration,
    /// The count and when it was last raised, unless it is 0.
    held: Mutex<Option<(u64, Instant)>>,
}

impl TtlLock {
    /// With a `ttl` of zero it is never locked.
    pub fn new(ttl: Duration) -> Self {
        Self { ttl, held: Mutex::new(None) }
    }

    /// Adds one and renews the expiry, or starts again at 1 if that has passed.
    pub fn lock(&self) {
        self.lock_at(Instant::now);
    }

    /// Subtracts one, but not below 0.
    pub fn unlock(&self) {
        let mut held = self.held.lock();
        *held = held.filter(|(count, _)| *count > 1).map(|(count, since)| (count - 1, since));
    }

    /// Whether the count is above 0 and has not expired.
    pub fn is_locked(&self) -> bool {
        self.count(*self.held.lock(), Instant::now) > 0
    }

    /// Clears the count and the expiry.
    pub fn reset(&self) {
        *self.held.lock() = None;
    }

    /// The time is read under the lock, so that a later holder never has an earlier expiry.
    fn lock_at(&self, now: impl FnOnce() -> Instant) {
        let mut held = self.held.lock();
        let now = now();
        *held = Some((self.count(*held, || now) + 1, now));
    }

    fn count(&self, held: Option<(u64, Instant)>, now: impl FnOnce() -> Instant) -> u64 {
        held.filter(|(_, since)| now() - *since < self.ttl).map_or(0, |(count, _)| count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_lock_renews_the_expiry_and_one_after_it_starts_again() {
        let (lock, start) = (TtlLock::new(Duration::from_secs(10)), Instant::now());
        let at = |seconds| move || start + Duration::from_secs(seconds);
        let count = |seconds| lock.count(*lock.held.lock(), at(seconds));
        lock.lock_at(at(0));
        lock.lock_at(at(9));
        assert_eq!([count(18), count(19)], [2, 0]);
        lock.lock_at(at(19));
        assert_eq!(count(19), 1);
        (0..3).for_each(|_| lock.unlock());
        lock.lock_at(at(20));
        assert_eq!(count(20), 1);
    }

    #[test]
    fn no_count_is_lost_between_threads() {
        let lock = TtlLock::new(Duration::MAX);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..1000).for_each(|_| lock.lock()));
            }
        });
        (1..4000).for_each(|_| lock.unlock());
        assert!(lock.is_locked());
        lock.unlock();
        assert!(!lock.is_locked());
    }
}
