//! What the scheduler and the workers tell each other.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
    time::Duration,
};

use kvrack_backend::{Error, Result};
use kvrack_manager::service::Owner;
use serde::{Deserialize, Serialize};

use super::hints::Hint;

/// The lookups, loads and saves that begin in one step. It is the same for every rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub(super) loads: Vec<Job>,
    pub(super) saves: Vec<Job>,
    /// Loads that nobody waits for any more.
    pub(super) cancelled: Vec<u64>,
    pub(super) lookups: Vec<RemoteLookup>,
    /// Lookups of earlier plans, whose leases are no longer needed.
    pub(super) released: Vec<u64>,
    /// Ranks that are to count so many tokens as loaded, on their hosts.
    pub(super) loaded_tokens: Vec<(usize, Owner, u64)>,
    pub(super) hints: Vec<RemoteHint>,
}

impl Plan {
    /// Whether it has nothing for the workers.
    pub fn is_empty(&self) -> bool {
        let Self { loads, saves, cancelled, lookups, released, loaded_tokens, hints } = self;
        let jobs = loads.len() + saves.len() + lookups.len() + hints.len();
        jobs + cancelled.len() + released.len() + loaded_tokens.len() == 0
    }

    /// The plan as bytes, for workers of the same version in other processes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(|error| Error::input(format!("writing a plan: {error}")))
    }

    /// The reverse of [`encode`](Self::encode).
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).map_err(|error| Error::input(format!("not a plan: {error}")))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) id: u64,
    pub(super) request: String,
    /// For each host, the chain for all of its groups and ranks, encoded. Each worker takes its
    /// own part.
    pub(super) chains: Vec<Vec<u8>>,
    /// Where the chains start in the prompt. A load's starts at 0. A save's starts just before the
    /// first chunk that it saves, so that its size does not grow with the prompt.
    pub(super) first_chunk: usize,
    pub(super) runs: Vec<Run>,
    /// Whether it is a load of one run, whose first blocks are of use without the others.
    pub(super) may_be_partial: bool,
}

impl Job {
    /// The engine's blocks that it moves. Groups that share a table name the same ones.
    pub(super) fn blocks(&self) -> Vec<u32> {
        let (ids, mut seen) = (self.runs.iter().flat_map(|run| &run.ids), HashSet::new());
        ids.copied().filter(|id| seen.insert(*id)).collect()
    }
}

/// A lookup that one rank makes in its host's manager, for the scheduler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RemoteLookup {
    pub(super) id: u64,
    pub(super) rank: usize,
    pub(super) chain: Vec<u8>,
    /// Those of the chain's namespace, for the server's status.
    pub(super) fields: BTreeMap<String, String>,
    pub(super) expected: Option<Expected>,
}

/// A request's hint, which one rank passes to its host's manager. It is not reported.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RemoteHint {
    pub(super) rank: usize,
    pub(super) chain: Vec<u8>,
    pub(super) fields: BTreeMap<String, String>,
    pub(super) hint: Hint,
}

/// The records of a handover that a decoder's lookup waits for, on one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Expected {
    /// Encoded, with the keys of the tail.
    pub(super) chain: Vec<u8>,
    /// A group, a rank and its chunks, in the order in which the prefiller saves them.
    pub(super) parts: Vec<(usize, usize, Range<usize>)>,
    pub(super) timeout: Duration,
}

/// What one rank moves of a group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Part {
    /// Which of a job's chains.
    pub(super) host: usize,
    /// The group and the rank within that chain.
    pub(super) group: usize,
    pub(super) shard: usize,
    /// Which of the worker's memories.
    pub(super) memory: usize,
}

/// Blocks that follow one another in the chunks of one group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) group: usize,
    /// For each rank, the part of the group that it moves, if any.
    pub(super) parts: Vec<Option<Part>>,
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

/// One rank has ended a lookup, a load or a save, and will not touch its blocks again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Which one.
    pub job: u64,
    /// Whether all of it was loaded or stored. A lookup fails if it lacks the handover that it
    /// has waited for.
    pub complete: bool,
    /// Of a load that is not complete, how many leading blocks the engine can keep. It is 0 unless
    /// the engine has one layer group, of full attention. Of a lookup, it is the chunks found.
    pub valid_blocks: usize,
    /// Of a lookup, the chunks that are found of full attention, which may be more.
    pub shared_chunks: usize,
}
