//! A map from 256-bit keys that spends about ten bytes an entry beyond the key and the value.

use hashbrown::HashTable;

type Key = [u8; 32];

/// Entries lie in one dense list, and the hash table holds only their positions. A position, the
/// entry's *id*, stays the same until the entry is removed, and is then reused.
pub struct KeyMap<V> {
    table: HashTable<u32>,
    entries: Vec<(Key, Option<V>)>,
    vacant: Vec<u32>,
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { table: HashTable::new(), entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<V> KeyMap<V> {
    /// The number of entries.
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    /// A number above every id.
    pub fn end(&self) -> u32 {
        self.entries.len() as u32
    }

    /// The id of `key`'s entry.
    pub fn id(&self, key: &Key) -> Option<u32> {
        self.table.find(hash(key), |&id| self.entries[id as usize].0 == *key).copied()
    }

    /// The value for `key`.
    pub fn get(&self, key: &Key) -> Option<&V> {
        self.at(self.id(key)?).map(|(_, value)| value)
    }

    /// The entry with this id.
    pub fn at(&self, id: u32) -> Option<(&Key, &V)> {
        let (key, value) = self.entries.get(id as usize)?;
        Some((key, value.as_ref()?))
    }

    /// The value with this id.
    pub fn at_mut(&mut self, id: u32) -> Option<&mut V> {
        self.entries.get_mut(id as usize)?.1.as_mut()
    }

    /// Sets the value for `key`, and gives its id and the value that it replaced.
    pub fn insert(&mut self, key: Key, value: V) -> (u32, Option<V>) {
        if let Some(id) = self.id(&key) {
            return (id, self.entries[id as usize].1.replace(value));
        }
        let id = self.vacant.pop().unwrap_or(self.end());
        match self.entries.get_mut(id as usize) {
            Some(entry) => *entry = (key, Some(value)),
            None => self.entries.push((key, Some(value))),
        }
        self.table.insert_unique(hash(&key), id, |&id| hash(&self.entries[id as usize].0));
        (id, None)
    }

    /// Takes `key`'s entry out.
    pub fn remove(&mut self, key: &Key) -> Option<V> {
        let found = self.table.find_entry(hash(key), |&id| self.entries[id as usize].0 == *key);
        let (id, _) = found.ok()?.remove();
        self.vacant.push(id);
        self.entries[id as usize].1.take()
    }

    /// The entries whose id is at least `first`, in the order of their ids.
    pub fn iter_from(&self, first: u32) -> impl Iterator<Item = (u32, &Key, &V)> {
        let entries = self.entries.get(first as usize..).unwrap_or_default();
        (first..).zip(entries).filter_map(|(id, (key, value))| Some((id, key, value.as_ref()?)))
    }
}

/// Real keys are uniform already. Mixing all their words also spreads the counters that tests use.
fn hash(key: &Key) -> u64 {
    let words = key.as_chunks::<8>().0.iter().map(|word| u64::from_le_bytes(*word));
    let folded = words.fold(0, |sum: u64, word| sum.rotate_left(17) ^ word);
    let product = u128::from(folded) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::KeyMap;

    #[test]
    fn agrees_with_a_plain_map_and_keeps_ids_stable_and_small() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (KeyMap::default(), HashMap::new());
        for value in 0..5000 {
            let key = [random.u8(..100); 32];
            if random.bool() {
                let (id, old) = map.insert(key, value);
                assert!(id < 100);
                assert_eq!(old.map(|old| (id, old)), model.insert(key, (id, value)));
            } else {
                assert_eq!(map.remove(&key), model.remove(&key).map(|(_, value)| value));
            }
            assert_eq!(map.len(), model.len());
        }
        let listed = map.iter_from(0).map(|(id, key, value)| (*key, (id, *value)));
        assert_eq!(listed.collect::<HashMap<_, _>>(), model);
    }
}
