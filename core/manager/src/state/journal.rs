//! Numbers every store and removal, and keeps the latest for as long as anyone follows them.

use std::collections::VecDeque;

use kvrack_backend::{Key, Reason};

/// How many changes a follower may fall behind before it loses some.
const BACKLOG: usize = 1 << 16;

/// One chunk in one tier.
#[derive(Clone, Copy)]
pub(crate) struct Holding {
    pub(crate) tier: u8,
    pub(crate) key: Key,
    pub(crate) len: u32,
}

/// A holding that has ended for this reason, or else has begun.
pub(crate) type Entry = (Holding, Option<Reason>);

/// All followers read the same entries, each from its own place, so none costs the cache more.
#[derive(Default)]
pub(crate) struct Journal {
    entries: VecDeque<Entry>,
    /// The number of the latest change. The first is 1.
    sequence: u64,
    followers: usize,
}

impl Journal {
    pub(super) fn record(&mut self, entry: Entry) {
        self.sequence += 1;
        if self.followers > 0 {
            if self.entries.len() == BACKLOG {
                self.entries.pop_front();
            }
            self.entries.push_back(entry);
        }
    }

    pub(crate) fn sequence(&self) -> u64 {
        self.sequence
    }

    /// The changes after the one numbered `sequence`, unless some of them are gone.
    pub(crate) fn after(&self, sequence: u64) -> Option<impl Iterator<Item = Entry>> {
        let behind = usize::try_from(self.sequence - sequence).ok()?;
        Some(self.entries.range(self.entries.len().checked_sub(behind)?..).copied())
    }

    pub(crate) fn join(&mut self) {
        self.followers += 1;
    }

    pub(crate) fn leave(&mut self) {
        self.followers -= 1;
        if self.followers == 0 {
            self.entries = VecDeque::new();
        }
    }
}
