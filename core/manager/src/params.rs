//! The plain values that a manager's calls take and give.

use kvrack_backend::BufferMut;
use serde::{Deserialize, Serialize};

/// What a [`clear`](crate::Manager::clear) takes.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Everything.
    All,
    /// The chunks of the model with this name.
    Model(String),
    /// The chunks that were stored with this salt.
    Tenant(Vec<u8>),
}

/// What a store does when tiers are behind with their writes, or the pool is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Wait {
    /// It waits, for each chunk at most as long as the longest timeout of a tier.
    ForRoom,
    /// It drops what has no room, and counts it. This is for a caller that must not be held up.
    Never,
}

/// The memory for one chunk, to be filled and then [committed](crate::Store::commit).
#[derive(Debug)]
pub struct Slot {
    /// The chunk's position in its chain.
    pub index: usize,
    /// What it holds at first is arbitrary.
    pub buffer: BufferMut,
    /// Tells whose it is.
    pub(crate) store: u64,
}
