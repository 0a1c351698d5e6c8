//! A store under way.

use std::fmt;

use kvrack_backend::Result;

use crate::{params::Slot, service::Storing};

/// Stores a range of a chain, one chunk after another. Nothing is visible before its commit, so a
/// store can be dropped at any point.
pub struct Store(pub(crate) Box<dyn Storing>);

impl Store {
    /// The next chunk that has to be stored, passing over those that are cached. `None` is the end
    /// of the range, or a lack of room, which drops the rest. Commit each slot before the next.
    pub async fn next(&mut self) -> Option<Slot> {
        self.0.next().await
    }

    /// Publishes a filled slot of this store.
    pub fn commit(&mut self, slot: Slot) {
        self.0.commit(slot);
    }

    /// Waits until lookups see every commit, and says how many chunks of the range a tier has
    /// taken, or had already.
    pub async fn finish(mut self) -> Result<usize> {
        self.0.finish().await
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
