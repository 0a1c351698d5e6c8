//! A map that keeps only its latest entries.

use std::collections::HashMap;

/// An entry lasts until this many others have followed, or up to twice as many.
const GENERATION: usize = 7 << 10;

pub(super) struct Recent<V>([HashMap<u64, V>; 2]);

impl<V> Default for Recent<V> {
    /// Both tables have their full size from the start, so that neither grows under the lock.
    fn default() -> Self {
        Self([(); 2].map(|()| HashMap::with_capacity(GENERATION)))
    }
}

impl<V: Copy> Recent<V> {
    pub(super) fn get(&self, key: u64) -> Option<V> {
        self.0.iter().find_map(|generation| generation.get(&key)).copied()
    }

    pub(super) fn set(&mut self, key: u64, value: V) {
        if self.0[0].len() >= GENERATION {
            self.0.reverse();
            self.0[0].clear();
        }
        self.0[0].insert(key, value);
    }
}
