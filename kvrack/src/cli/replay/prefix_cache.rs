//! The engine's own prefix cache, which is asked before kvrack is.

use std::collections::{BTreeMap, HashMap};

use kvrack_backend::Key;

/// The names of the chunks that were used most recently.
#[derive(Default)]
pub(super) struct PrefixCache {
    capacity: usize,
    uses: u64,
    last_use: HashMap<Key, u64>,
    by_last_use: BTreeMap<u64, Key>,
}

impl PrefixCache {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// How many of a prompt's leading chunks it has.
    pub(super) fn hits(&self, prompt: &[Key]) -> usize {
        prompt.iter().take_while(|name| self.last_use.contains_key(name)).count()
    }

    /// As in vLLM, the end of a prompt is evicted before its start.
    pub(super) fn insert(&mut self, prompt: &[Key]) {
        for name in prompt.iter().take(self.capacity).rev() {
            self.uses += 1;
            if let Some(earlier) = self.last_use.insert(*name, self.uses) {
                self.by_last_use.remove(&earlier);
            }
            self.by_last_use.insert(self.uses, *name);
        }
        while self.last_use.len() > self.capacity
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.last_use.remove(&oldest);
        }
    }
}
