//! The records of a mock, and what a power loss would leave of them.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use kvrack_backend::{Cursor, Error, ErrorKind, Header, Key, Listing, Page, Result};

use crate::fault::flip;

/// Small, so that tests meet scans of several pages.
const PAGE_LEN: usize = 128;

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) header: Header,
    /// Shared, so that a read copies it outside the lock.
    pub(crate) payload: Arc<[u8]>,
}

#[derive(Default)]
pub(crate) struct Records {
    by_key: BTreeMap<Key, Stored>,
    used: u64,
    /// What each key that changed since the last flush had then. `None` where no one can cut the
    /// power, so that removed payloads are freed at once.
    undo: Option<HashMap<Key, Option<Stored>>>,
}

impl Records {
    pub(crate) fn with_undo() -> Self {
        Self { undo: Some(HashMap::new()), ..Self::default() }
    }

    pub(crate) fn get(&self, key: &Key) -> Option<&Stored> {
        self.by_key.get(key)
    }

    pub(crate) fn len_of(&self, key: &Key) -> usize {
        self.get(key).map_or(0, |stored| stored.payload.len())
    }

    pub(crate) fn keys(&self) -> Vec<Key> {
        self.by_key.keys().copied().collect()
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn put(&mut self, key: Key, stored: Stored, capacity: u64) -> Result<()> {
        let (others, len) = (self.used - self.len_of(&key) as u64, stored.payload.len() as u64);
        if others + len > capacity {
            let message = format!("no room for {len} bytes: {others} of {capacity} are in use");
            return Err(Error::new(ErrorKind::Full, message));
        }
        self.change(key, Some(stored));
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: Key) {
        self.change(key, None);
    }

    /// The cursor is the last key listed, so changes between pages move no other record.
    pub(crate) fn page(&self, cursor: &Cursor) -> Page {
        let last = cursor.0.first_chunk().map(|bytes| Key::new(*bytes));
        let rest =
            self.by_key.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let listings: Vec<_> = rest
            .take(PAGE_LEN)
            .map(|(&key, stored)| Listing {
                key,
                header: stored.header.clone(),
                len: stored.payload.len(),
            })
            .collect();
        let next = listings.get(PAGE_LEN - 1).map(|last| Cursor(last.key.as_bytes().into()));
        Page { listings, next }
    }

    pub(crate) fn flush(&mut self) {
        if let Some(undo) = &mut self.undo {
            undo.clear();
        }
    }

    pub(crate) fn lose_power(&mut self) {
        for (key, flushed) in self.undo.as_mut().map(std::mem::take).unwrap_or_default() {
            self.set(key, flushed);
        }
    }

    pub(crate) fn damage(&mut self, key: &Key) -> bool {
        self.by_key.get_mut(key).map(|stored| flip(Arc::make_mut(&mut stored.payload))).is_some()
    }

    /// A removal from outside, which no power loss undoes.
    pub(crate) fn delete(&mut self, key: Key) -> bool {
        if let Some(undo) = &mut self.undo {
            undo.remove(&key);
        }
        self.set(key, None).is_some()
    }

    fn change(&mut self, key: Key, new: Option<Stored>) {
        let old = self.set(key, new);
        if let Some(undo) = &mut self.undo {
            undo.entry(key).or_insert(old);
        }
    }

    fn set(&mut self, key: Key, new: Option<Stored>) -> Option<Stored> {
        self.used -= self.len_of(&key) as u64;
        let Some(new) = new else { return self.by_key.remove(&key) };
        self.used += new.payload.len() as u64;
        self.by_key.insert(key, new)
    }
}
