//! What a simulated backend holds, and which of that would survive a power loss.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use fastrand::Rng;
use kvrack_backend::{Header, Key};

use crate::calls::CallId;

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) header: Header,
    pub(crate) payload: Arc<[u8]>,
    pub(crate) is_damaged: bool,
}

impl Stored {
    /// The same record with one bit of its header or its payload flipped.
    pub(crate) fn damaged(&self, random: &mut Rng) -> Self {
        let (mut header, mut payload) = (self.header.as_bytes().to_vec(), self.payload.to_vec());
        let in_header = !header.is_empty() && random.u8(..4) == 0;
        let bytes = if in_header { &mut header } else { &mut payload };
        let at = random.usize(..bytes.len());
        bytes[at] ^= 1 << random.u8(..8);
        Self { header: Header::new(&header).unwrap(), payload: payload.into(), is_damaged: true }
    }

    /// The same record without its end.
    pub(crate) fn truncated(&self, random: &mut Rng) -> Self {
        let payload = self.payload[..random.usize(..self.payload.len())].into();
        Self { header: self.header.clone(), payload, is_damaged: true }
    }
}

pub(crate) type Records = BTreeMap<Key, Stored>;

/// A put, or a remove.
struct Write {
    call: CallId,
    key: Key,
    stored: Option<Stored>,
}

#[derive(Default)]
pub(crate) struct Medium {
    /// What reads see.
    pub(crate) live: Records,
    pub(crate) durable: Records,
    /// The writes that are not durable yet, in the order in which they took effect.
    unflushed: Vec<Write>,
    /// The records that have vanished, and that the manager may still count on.
    pub(crate) lost: BTreeSet<Key>,
    /// The records that have been lent since the manager was opened.
    pub(crate) lent: BTreeSet<Key>,
}

impl Medium {
    pub(crate) fn write(&mut self, call: CallId, key: Key, stored: Option<Stored>) {
        set(&mut self.live, key, stored.clone());
        self.lost.remove(&key);
        self.unflushed.push(Write { call, key, stored });
    }

    /// Makes the writes of the calls that a flush `covers` durable, and no more than those.
    pub(crate) fn flush(&mut self, covers: impl Fn(CallId) -> bool) {
        let mut rest: Vec<Write> = Vec::new();
        for write in self.unflushed.drain(..) {
            if covers(write.call) {
                rest.retain(|earlier| earlier.key != write.key);
                set(&mut self.durable, write.key, write.stored);
            } else {
                rest.push(write);
            }
        }
        self.unflushed = rest;
    }

    /// Changes a record behind the manager's back, for good.
    pub(crate) fn tamper(&mut self, key: Key, stored: Option<Stored>) {
        if stored.is_none() {
            self.lost.insert(key);
        }
        self.unflushed.retain(|write| write.key != key);
        set(&mut self.live, key, stored.clone());
        set(&mut self.durable, key, stored);
    }

    /// Whether the simulation has damaged or lost the record.
    pub(crate) fn is_spoiled(&self, key: &Key) -> bool {
        self.lost.contains(key) || self.live.get(key).is_some_and(|stored| stored.is_damaged)
    }

    /// Drops what was not flushed: all of it, or any part.
    pub(crate) fn lose_power(&mut self, random: &mut Rng) {
        let keeps_some = random.bool();
        for write in self.unflushed.drain(..).filter(|_| keeps_some && random.bool()) {
            set(&mut self.durable, write.key, write.stored);
        }
        self.live = self.durable.clone();
    }

    pub(crate) fn reopen(&mut self) {
        self.lost.clear();
        self.lent.clear();
    }
}

fn set(records: &mut Records, key: Key, stored: Option<Stored>) {
    match stored {
        Some(stored) => records.insert(key, stored),
        None => records.remove(&key),
    };
}
