//! What the result of a call means for its tier.

use kvrack_backend::{Error, ErrorKind, Reason, Result};

use super::State;

impl State {
    /// Judges a tier by one call, which was `overdue` or gave these results. A call fails only if
    /// all its items do, and for a cause that lies with the tier and not with one record.
    pub(crate) fn judge<T>(&mut self, tier: usize, results: &[Result<T>], overdue: bool) {
        let mut errors = results.iter().filter_map(|result| result.as_ref().err());
        let Some(first) = errors.clone().next() else {
            return self.lanes[tier].breaker.succeeded();
        };
        self.note_error(tier, first);
        let lane = &mut self.lanes[tier];
        if results.iter().any(Result::is_ok) {
            lane.breaker.succeeded();
        } else if errors.any(|error| !matches!(error.kind(), ErrorKind::Full | ErrorKind::Damaged))
            && lane.breaker.failed(overdue)
            && self.ready.contains(tier)
        {
            self.bypass(tier, first);
        }
    }

    pub(crate) fn note_error(&mut self, tier: usize, error: &Error) {
        let message = error.to_string();
        self.errors.add(&self.tiers[tier].name, &message);
        self.lanes[tier].totals.last_error = Some(message);
    }

    /// Stops using a tier, and gives up the writes that wait for it, so that they hold no memory.
    /// The `cause` has been [noted](Self::note_error).
    pub(crate) fn bypass(&mut self, tier: usize, cause: &Error) {
        self.ready.remove(tier);
        for key in self.lanes[tier].queue.unstarted_keys() {
            self.discard(tier, key, Reason::WriteFailed);
        }
        let lane = &mut self.lanes[tier];
        lane.unlogged_bypass = Some(cause.to_string());
        lane.read_failures.clear();
        lane.queue.wake.notify_one();
        for reply in lane.queue.take_flushes() {
            let _ = reply.send(Err(self.unavailable(tier)));
        }
    }

    /// Why a tier that is not ready cannot be used.
    pub(crate) fn unavailable(&self, tier: usize) -> Error {
        let cause = self.lanes[tier].totals.last_error.as_deref().unwrap_or("it is being scanned");
        Error::new(ErrorKind::Io, format!("it is bypassed until it heals: {cause}"))
    }
}
