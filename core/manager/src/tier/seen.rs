//! A bounded memory of the keys that were stored lately.

use std::{collections::HashSet, mem};

use kvrack_backend::Key;

/// The most keys in a generation. It fills a table of 2^19 places, which takes 4.5 MiB.
const MAX_KEYS: usize = 7 << 16;

/// Two generations, so a key is remembered until one to two spans of other chunks have followed.
pub(crate) struct Seen {
    pub(crate) span: u64,
    young_bytes: u64,
    young: HashSet<u64>,
    old: HashSet<u64>,
}

impl Seen {
    /// Its tables have their full size from the start, so that none grows under the lock.
    pub(crate) fn new() -> Self {
        let [young, old] = [(); 2].map(|()| HashSet::with_capacity(MAX_KEYS));
        Self { span: 0, young_bytes: 0, young, old }
    }

    pub(crate) fn contains(&self, key: &Key) -> bool {
        [&self.young, &self.old].iter().any(|keys| keys.contains(&print(key)))
    }

    pub(crate) fn add(&mut self, key: &Key, len: usize) {
        if self.young_bytes >= self.span || self.young.len() >= MAX_KEYS {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
            self.young_bytes = 0;
        }
        if self.young.insert(print(key)) {
            self.young_bytes += len as u64;
        }
    }
}

/// Folds in every byte, since groups and ranks differ only in the last ones.
fn print(key: &Key) -> u64 {
    key.as_bytes().as_chunks().0.iter().fold(0, |print, word| print ^ u64::from_le_bytes(*word))
}
