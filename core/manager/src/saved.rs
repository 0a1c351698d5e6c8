//! What a manager passes to the one that replaces it, as plain data.
//!
//! A later kvrack reads these types from an earlier one, field by field. So a change to any of them
//! needs a new version of the server's take-over. Counters travel as JSON, and may change freely.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use kvrack_backend::Buffer;
use serde::{Deserialize, Serialize};

type KeyBytes = [u8; 32];

/// All that a manager has in RAM, at one moment.
pub struct Checkpoint {
    /// All but the chunks' bytes.
    pub saved: SavedCache,
    /// One for each of its chunks.
    pub payloads: Vec<Buffer>,
}

/// The part of a [`Checkpoint`] that is not in the pool.
#[derive(Serialize, Deserialize)]
pub struct SavedCache {
    /// The name and the counters of each tier.
    pub(crate) tiers: Vec<(String, String)>,
    pub(crate) totals: String,
    pub(crate) activity: String,
    pub(crate) uptime: Duration,
    /// The fields of each namespace in the catalog, the latest used first.
    pub(crate) namespaces: Vec<BTreeMap<String, String>>,
    pub(crate) departures: SavedDepartures,
    pub(crate) marks: Vec<u8>,
    /// Later than that of every chunk, store and clear so far.
    pub(crate) stamp: u64,
    pub(crate) kinds: Vec<Kind>,
    /// The latest stored first, but each after its parent.
    pub(crate) chunks: Vec<SavedChunk>,
    /// The transient chunks, each with the time that it has left, the shortest first.
    pub(crate) transient: Vec<(Duration, KeyBytes)>,
    /// The chunks that are kept for a handover.
    pub(crate) handovers: Vec<KeyBytes>,
}

/// Why the latest chunks have left.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedDepartures {
    /// A list of causes, as JSON.
    pub(crate) causes: String,
    /// The start of a key, the second, the position of the cause in that list, and the tier.
    pub(crate) oldest_first: Vec<(u64, u32, u8, Option<u8>)>,
}

/// What the chunks of a prompt have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Kind {
    pub(crate) namespace: KeyBytes,
    pub(crate) model: u64,
    pub(crate) tenant: u64,
    pub(crate) ranks: u16,
}

/// One rank of a chunk in one RAM tier.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedChunk {
    pub(crate) key: KeyBytes,
    pub(crate) parent: Option<KeyBytes>,
    pub(crate) kind: usize,
    pub(crate) rank: u16,
    pub(crate) stamp: u64,
    pub(crate) generation: u32,
    pub(crate) tier: usize,
    /// The tiers that are yet to get it.
    pub(crate) owed: Vec<u8>,
    /// How much of its tier's time to live it has used up.
    pub(crate) age: Duration,
}

/// A lease that a client holds.
#[derive(Serialize, Deserialize)]
pub struct SavedLease {
    pub(crate) chain: Vec<u8>,
    pub(crate) chunks: usize,
    pub(crate) is_counted: bool,
    /// A key of each chunk that it keeps in RAM.
    pub(crate) leased: Vec<KeyBytes>,
}

/// A store that is under way.
#[derive(Serialize, Deserialize)]
pub struct SavedStore {
    pub(crate) chain: Vec<u8>,
    pub(crate) rest: Range<usize>,
    pub(crate) len: usize,
    pub(crate) may_wait: bool,
    pub(crate) stamp: u64,
    pub(crate) generation: u32,
    pub(crate) accepted: usize,
    /// The positions of the slots that are out.
    pub(crate) slots: Vec<usize>,
}
