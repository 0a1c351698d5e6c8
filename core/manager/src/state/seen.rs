//! A bounded memory of the keys that were stored lately.

use std::{collections::HashSet, mem};

use kvrack_backend::Key;

/// The most keys in a generation. It fills a table of 2^19 places, which takes 4.5 MiB.
const MAX_KEYS: usize = 7 << 16;

/// Two generations, so a key is remembered until one to two spans of other chunks have followed.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) span: u64,
    young_bytes: u64,
    young: HashSet<u64>,
    old: HashSet<u64>,
}

impl Seen {
    pub(super) fn contains(&self, key: &Key) -> bool {
        [&self.young, &self.old].iter().any(|keys| keys.contains(&print(key)))
    }

    pub(super) fn add(&mut self, key: &Key, len: usize) {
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
