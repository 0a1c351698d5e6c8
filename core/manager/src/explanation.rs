//! What [`Manager::explain`](crate::Manager::explain) finds.

use std::ops::Range;

use kvrack_backend::Reason;
use serde::{Deserialize, Serialize};

/// How much of a prompt is cached, where, and why no more.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Explanation {
    /// The tokens of the prompt's full chunks.
    pub tokens: usize,
    /// Those that a lookup would find now.
    pub hit_tokens: usize,
    /// Where it would find them, in order.
    pub sources: Vec<Source>,
    /// Why the next chunk is not found. It is `None` if all are.
    pub miss: Option<Miss>,
}

/// The fastest tier that has a run of a prompt's chunks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The tier's name.
    pub tier: String,
    /// Whether the tier is this host's memory.
    pub is_ram: bool,
    /// Whether other hosts use it too.
    pub is_shared: bool,
    /// The run's positions in the chain.
    pub chunks: Range<usize>,
}

/// What has become of a chunk that is not found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Miss {
    /// What has happened.
    pub cause: MissCause,
    /// The tier in which it has, if it is one tier's doing.
    pub tier: Option<String>,
    /// How long ago. For a chunk that was never stored, it is how far back the manager remembers.
    pub seconds_ago: Option<u64>,
}

/// Why a chunk is not found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MissCause {
    /// Nobody has stored it, for as far back as the manager remembers.
    #[default]
    NeverStored,
    /// Its store gave it up, since the pool was full or a tier was behind or down.
    Dropped,
    /// A full tier has evicted it, or its policy has turned it away.
    Evicted,
    /// A tier's `write_budget` has declined it, and RAM no longer has it.
    Declined,
    /// It has outlived a tier's `ttl`.
    Expired,
    /// A clear has taken it.
    Cleared,
    /// Its write has failed, or its record was damaged or gone.
    Lost,
    /// Only a tier that is bypassed or stalled has it.
    Unreachable,
    /// Only some of its ranks or layer groups were stored.
    Incomplete,
    /// A cause that a newer server knows of.
    #[serde(other)]
    Other,
}

impl From<Reason> for MissCause {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Evicted => Self::Evicted,
            Reason::Expired => Self::Expired,
            Reason::Cleared => Self::Cleared,
            _ => Self::Lost,
        }
    }
}
