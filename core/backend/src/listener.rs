//! The hook that hears of changes to the cache.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::{Key, Result, Settings};

/// Why a chunk left a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The policy chose it, to make room.
    Evicted,
    /// The cache was cleared.
    Cleared,
    /// Its record failed the check.
    Damaged,
    /// The backend no longer had its record.
    Missing,
    /// Writing its record failed.
    WriteFailed,
    /// Its time to live has run out, or the tier is shared and has to be asked again.
    Expired,
    /// A reason of a later kvrack, as a plugin hears it.
    Other,
}

/// What happened to a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// The tier took it: from a store, by promotion, or at recovery. Or a shared tier was found to
    /// have it.
    Stored,
    /// The tier served it.
    Hit,
    /// The tier no longer has it.
    Removed(Reason),
}

/// One change to one chunk in one tier.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub change: Change,
    /// The tier's name.
    pub tier: Arc<str>,
    /// The chunk.
    pub key: Key,
    /// The chunk's length.
    pub len: usize,
}

impl Event {
    /// An event with these fields.
    pub fn new(change: Change, tier: Arc<str>, key: Key, len: usize) -> Self {
        Self { change, tier, key, len }
    }
}

/// Hears of stores, hits and removals. Applying them in order rebuilds the index.
///
/// Each listener runs on a thread of its own, outside all locks, so it may block. One that falls
/// behind loses events and slows no one.
pub trait Listener: Send + 'static {
    /// The next event.
    fn on_event(&mut self, event: &Event);

    /// This many events were lost just before the next one, or before the manager closed.
    fn on_lost(&mut self, _count: u64) {}
}

/// One type of listener, which a config names under `listeners`.
///
/// Of the [`Settings`], only `options` and `base_dir` apply.
pub trait ListenerFactory: Send + Sync + 'static {
    /// The name that a config gives as `type`.
    fn name(&self) -> &str;

    /// Validates the options, and gives what [`Options::finish`](crate::Options::finish) does. It
    /// creates nothing and connects to nothing.
    fn describe(&self, settings: &Settings) -> Result<Map<String, Value>>;

    /// Makes a listener. It may block.
    fn open(&self, settings: &Settings) -> Result<Box<dyn Listener>>;
}
