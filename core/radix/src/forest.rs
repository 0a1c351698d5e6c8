//! The radix tree of all prompts, cut at the ends of pages.
//!
//! A page's key stands for all tokens up to its end, and for its namespace. So each piece is found
//! by the key before it, records can enter in any order, and no two salts share a piece.

use std::collections::HashMap;

use kvrack_backend::Key;

use crate::tree::Node;

/// Fewer records than this are not worth a sweep.
const LEAST_SWEEP: usize = 1024;

#[derive(Default)]
pub(crate) struct Forest {
    /// By the key of the page before them, or the root of their namespace.
    trees: HashMap<Key, Node>,
    records: usize,
    /// How many records the last sweep left.
    swept: usize,
}

impl Forest {
    pub(crate) fn records(&self) -> usize {
        self.records
    }

    pub(crate) fn has_records_after(&self, parent: &Key) -> bool {
        self.trees.contains_key(parent)
    }

    pub(crate) fn insert(&mut self, parent: Key, tokens: &[u32], key: Key) {
        self.records += usize::from(self.trees.entry(parent).or_default().insert(tokens, key));
    }

    /// The record after `parent` that shares the most with `tokens`, other than those `passed`.
    pub(crate) fn best(
        &self,
        parent: Key,
        tokens: &[u32],
        passed: &[Key],
    ) -> Option<(Key, Vec<u32>)> {
        self.trees.get(&parent)?.best(tokens, &|key| !passed.contains(key))
    }

    pub(crate) fn remove(&mut self, parent: Key, tokens: &[u32]) {
        let Some(tree) = self.trees.get_mut(&parent) else { return };
        self.records -= usize::from(tree.remove(tokens));
        if tree.is_empty() {
            self.trees.remove(&parent);
        }
    }

    /// Forgets the records that are no longer `held`, each time that their number has doubled.
    pub(crate) fn sweep_if_due(&mut self, held: impl Fn(&Key) -> bool) {
        if self.records <= LEAST_SWEEP.max(2 * self.swept) {
            return;
        }
        self.records = 0;
        self.trees.retain(|_, tree| {
            self.records += tree.retain(&held);
            !tree.is_empty()
        });
        self.swept = self.records;
    }
}
