//! What is known of a shared tier, and for how long.
//!
//! A chunk that the tier was found to have is an entry of the index like any other, until it
//! expires. That the tier lacks a chunk is never remembered: another host may store it at any time.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Duration,
};

use kvrack_backend::Key;
use kvrack_chunk::{Meta, Stamp};

/// How long an answer is believed, at most.
const LIFETIME: Duration = Duration::from_secs(60);
/// How long a damaged record is written over instead of passed by. It outlasts any request.
const DAMAGE_MEMORY: Duration = Duration::from_secs(3600);

/// Times are those since the manager's start.
#[derive(Default)]
pub(crate) struct SharedView {
    lifetime: Duration,
    /// When each chunk is to be forgotten, the earliest first. Some have left the index already.
    present: BTreeSet<(Duration, Key)>,
    /// Records that failed the check, and when. They are left in the store, where another host may
    /// just have mended them.
    damaged: HashMap<Key, Duration>,
    damaged_order: VecDeque<(Duration, Key)>,
    /// How many calls are still running that a lookup has given up on.
    pub(crate) late_lookups: usize,
    /// Whether it has been found to hold records under other names than this host writes.
    pub(crate) has_other_names: bool,
    /// When the latest successful read of its marks began.
    pub(crate) marks_read_at: Stamp,
    /// How often this host has written its marks.
    pub(crate) marks_written: u64,
    /// What was uploaded since its marks were read. A clear on another host may have missed those.
    pub(crate) uploads: Vec<Meta>,
}

impl SharedView {
    /// For a tier whose records have this `expiry`.
    pub(crate) fn new(expiry: Option<Duration>) -> Self {
        Self { lifetime: expiry.map_or(LIFETIME, |it| LIFETIME.min(it / 2)), ..Self::default() }
    }

    pub(crate) fn remember(&mut self, key: Key, now: Duration) {
        self.present.insert((now + self.lifetime, key));
    }

    /// The next chunk that has been known for too long.
    pub(crate) fn pop_expired(&mut self, now: Duration) -> Option<Key> {
        self.present.first().filter(|(until, _)| *until <= now)?;
        self.present.pop_first().map(|(_, key)| key)
    }

    pub(crate) fn note_damage(&mut self, key: Key, now: Duration) {
        while let Some((since, old)) =
            self.damaged_order.pop_front_if(|it| now >= it.0 + DAMAGE_MEMORY)
        {
            if self.damaged.get(&old) == Some(&since) {
                self.damaged.remove(&old);
            }
        }
        self.damaged.insert(key, now);
        self.damaged_order.push_back((now, key));
    }

    /// Its record has been written, or has passed the check.
    pub(crate) fn note_sound(&mut self, key: &Key) {
        if !self.damaged.is_empty() {
            self.damaged.remove(key);
        }
    }

    pub(crate) fn was_damaged(&self, key: &Key) -> bool {
        self.damaged.contains_key(key)
    }

    /// Whether a lookup should ask for it, as it need not for a record that was just found damaged.
    pub(crate) fn is_worth_asking(&self, key: &Key, now: Duration) -> bool {
        self.damaged.get(key).is_none_or(|since| now >= *since + LIFETIME)
    }
}
