//! Gives out the stamps that order a host's stores and clears.

use std::time::SystemTime;

use kvrack_chunk::Stamp;

/// Stamps follow the wall clock, so they also rise past those that this process has not seen, and
/// they rise even if that clock is set back.
pub(crate) struct Stamps(Stamp);

impl Stamps {
    pub(crate) fn after(latest: Stamp) -> Self {
        Self(latest)
    }

    pub(crate) fn next(&mut self) -> Stamp {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as Stamp;
        self.0 = now.max(self.0.saturating_add(1));
        self.0
    }

    pub(crate) fn saw(&mut self, stamp: Stamp) {
        self.0 = self.0.max(stamp);
    }
}
