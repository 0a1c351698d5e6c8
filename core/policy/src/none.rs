//! The policy that never gives up a chunk.

use std::time::Duration;

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Reason};

pub(super) struct NoPolicy;

impl EvictionPolicy for NoPolicy {
    fn insert(&mut self, _: &Candidate, _: Duration) {}

    fn touch(&mut self, _: &[ChunkId], _: Duration) {}

    fn victim(&mut self, _: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        None
    }

    fn remove(&mut self, _: ChunkId, _: Reason, _: Duration) {}
}
