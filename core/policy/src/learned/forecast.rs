//! The chance that a chunk is used again, as `learned` predicts it, for a caller that evicts nothing.

use std::time::Duration;

use kvrack_backend::{EvictionPolicy, Key};

use super::{Learned, SAME_REQUEST, history::fingerprint_of, visit::Visit};

/// It remembers as much as the policy of a tier with this many chunks would, which takes 9 MiB.
const FEWEST_CHUNKS: usize = 1 << 15;
/// What it says of every chunk until it has seen enough reuses.
const EVEN: f32 = 0.5;

#[derive(Default)]
pub(crate) struct Forecast(Learned);

impl Forecast {
    /// Hears of a request, in a tier that holds this many `chunks`. The stores that follow a lookup,
    /// and those of a chunk's other ranks and groups, belong to the same request.
    pub(crate) fn hear(&mut self, keys: &[Key], is_lookup: bool, chunks: usize, now: Duration) {
        // The policy remembers many times what its tier holds, and a part of that is enough here.
        self.0.history.fill((chunks / 4).max(FEWEST_CHUNKS));
        self.0.history.fit(0);
        let is_open =
            |visit: &Visit| visit.is_lookup || now < Duration::from_millis(visit.at) + SAME_REQUEST;
        if is_lookup {
            self.0.look_up(keys, now);
        } else if !keys.last().and_then(|key| self.visit(key)).is_some_and(is_open) {
            self.0.store(keys, now);
        }
    }

    /// Names the last request that had this chunk.
    pub(crate) fn request_of(&self, key: &Key) -> Option<u64> {
        self.visit(key).map(|visit| visit.at)
    }

    /// The chance that another request asks for this chunk.
    pub(crate) fn chance_of(&self, key: &Key) -> f32 {
        let Learned { model, now, .. } = &self.0;
        let known = self.visit(key).zip(self.0.known_age());
        known.map_or(EVEN, |(visit, oldest)| model.predict(visit).chance(now - visit.at, oldest))
    }

    fn visit(&self, key: &Key) -> Option<&Visit> {
        self.0.history.visit(self.0.history.number_of(fingerprint_of(key))?)
    }
}
