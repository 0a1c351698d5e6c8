//! What the scheduler and the workers tell each other.

use std::ops::Range;

use kvrack_backend::{Error, Result};
use serde::{Deserialize, Serialize};

/// The loads and saves that begin in one step. It is the same for every rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub(super) loads: Vec<Job>,
    pub(super) saves: Vec<Job>,
    /// Loads that nobody waits for any more.
    pub(super) cancelled: Vec<u64>,
}

impl Plan {
    /// Whether it has nothing for the workers.
    pub fn is_empty(&self) -> bool {
        self.loads.is_empty() && self.saves.is_empty() && self.cancelled.is_empty()
    }

    /// The plan as bytes, for workers of the same version in other processes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        serde_json::to_vec(self).map_err(|error| Error::input(format!("writing a plan: {error}")))
    }

    /// The reverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).map_err(|error| Error::input(format!("not a plan: {error}")))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) id: u64,
    pub(super) request: String,
    /// The chain for all groups and ranks, encoded. Each worker takes its own part.
    pub(super) chain: Vec<u8>,
    /// Where the chain starts in the prompt. A load's starts at 0. A save's starts just before the
    /// first chunk that it saves, so that its size does not grow with the prompt.
    pub(super) first_chunk: usize,
    pub(super) runs: Vec<Run>,
    /// Whether it is a load of one run, whose first blocks are of use without the others.
    pub(super) may_be_partial: bool,
}

/// Blocks that follow one another in the chunks of one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) group: usize,
    /// For each rank, the part of the group that it moves, if any.
    pub(super) parts: Vec<Option<usize>>,
    /// Where it starts, among the blocks that the chunks keep.
    pub(super) first: usize,
    pub(super) ids: Vec<u32>,
}

impl Run {
    /// The chunks that it touches.
    pub(super) fn chunks(&self, chunk_blocks: usize) -> Range<usize> {
        self.first / chunk_blocks..self.first.saturating_add(self.ids.len()).div_ceil(chunk_blocks)
    }
}

/// One rank has ended a load or a save, and will not touch its blocks again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Which one.
    pub job: u64,
    /// Whether all of it was loaded or stored.
    pub complete: bool,
    /// Of a load that is not complete, how many leading blocks the engine can keep. It is 0 unless
    /// the engine has one layer group, of full attention.
    pub valid_blocks: usize,
}
