//! A map from uniform keys that spends about ten bytes an entry beyond the key and the value, and
//! that grows in small steps.

use hashbrown::HashTable;

use crate::paged::PagedVec;

/// The mean size of a table. One insertion rehashes about twice as many entries at most.
const TABLE_ENTRIES: usize = 512;

/// Entries lie in one dense list, and hash tables hold only their positions. A position, the
/// entry's *id*, stays the same until the entry is removed, and is then reused.
///
/// It grows by linear hashing: it adds one small table at a time, which takes over half of the
/// entries of an older one.
pub struct KeyMap<V, const N: usize = 32> {
    tables: Vec<HashTable<u32>>,
    entries: PagedVec<Entry<V, N>>,
    vacant: PagedVec<u32>,
}

struct Entry<V, const N: usize>([u8; N], Option<V>);

impl<V, const N: usize> Default for Entry<V, N> {
    fn default() -> Self {
        Self([0; N], None)
    }
}

impl<V, const N: usize> Default for KeyMap<V, N> {
    fn default() -> Self {
        let (entries, vacant) = Default::default();
        Self { tables: vec![HashTable::new()], entries, vacant }
    }
}

impl<V, const N: usize> KeyMap<V, N> {
    /// The number of entries.
    pub fn len(&self) -> usize {
        (self.entries.len() - self.vacant.len()) as usize
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A number above every id.
    pub fn end(&self) -> u32 {
        self.entries.len()
    }

    /// The id of `key`'s entry.
    #[inline]
    pub fn id(&self, key: &[u8; N]) -> Option<u32> {
        let (hash, is_it) = (hash(key), |id: &u32| has_key(&self.entries, *id, key));
        self.tables[table_of(hash, self.tables.len())].find(hash, is_it).copied()
    }

    /// The same, but it first tries the two ids beside `neighbour`. That spares reading the hash
    /// tables for keys that came one after the other, or that took the ids of such keys.
    #[inline]
    pub fn id_near(&self, key: &[u8; N], neighbour: u32) -> Option<u32> {
        let beside = [neighbour.wrapping_add(1), neighbour.wrapping_sub(1)];
        let is_it = |id: &u32| self.at(*id).is_some_and(|(own, _)| own == key);
        beside.into_iter().find(is_it).or_else(|| self.id(key))
    }

    /// The value for `key`.
    pub fn get(&self, key: &[u8; N]) -> Option<&V> {
        self.at(self.id(key)?).map(|(_, value)| value)
    }

    /// The entry with this id.
    #[inline]
    pub fn at(&self, id: u32) -> Option<(&[u8; N], &V)> {
        let Entry(key, value) = self.entries.get(id)?;
        Some((key, value.as_ref()?))
    }

    /// The value with this id.
    #[inline]
    pub fn at_mut(&mut self, id: u32) -> Option<&mut V> {
        self.entries.get_mut(id)?.1.as_mut()
    }

    /// Sets the value for `key`, and gives its id and the value that it replaced.
    pub fn insert(&mut self, key: [u8; N], value: V) -> (u32, Option<V>) {
        let known = self.id(&key);
        let id = known.or_else(|| self.vacant.pop());
        let id = id.unwrap_or_else(|| self.entries.push(Default::default()));
        let replaced = self.entries.get_mut(id).and_then(|entry| {
            entry.0 = key;
            entry.1.replace(value)
        });
        if known.is_none() {
            self.link(hash(&key), id);
            if self.len() > self.tables.len() * TABLE_ENTRIES {
                self.split_table();
            }
        }
        (id, replaced)
    }

    /// Takes `key`'s entry out.
    pub fn remove(&mut self, key: &[u8; N]) -> Option<V> {
        let (hash, is_it) = (hash(key), |id: &u32| has_key(&self.entries, *id, key));
        let table = table_of(hash, self.tables.len());
        let (id, _) = self.tables[table].find_entry(hash, is_it).ok()?.remove();
        self.vacant.push(id);
        self.entries.get_mut(id)?.1.take()
    }

    /// The entries whose id is at least `first`, in the order of their ids.
    pub fn iter_from(&self, first: u32) -> impl Iterator<Item = (u32, &[u8; N], &V)> {
        (first..self.end()).filter_map(|id| self.at(id).map(|(key, value)| (id, key, value)))
    }

    fn link(&mut self, hash: u64, id: u32) {
        let table = table_of(hash, self.tables.len());
        self.tables[table].insert_unique(hash, id, |id| hash_at(&self.entries, *id));
    }

    fn split_table(&mut self) {
        let oldest = self.tables.len() - (1 << self.tables.len().ilog2());
        let half = || HashTable::with_capacity(TABLE_ENTRIES);
        let ids = std::mem::replace(&mut self.tables[oldest], half());
        self.tables.push(half());
        // Apart from the insertions, so that the reads of the keys overlap.
        let hashed: Vec<_> = ids.into_iter().map(|id| (hash_at(&self.entries, id), id)).collect();
        hashed.into_iter().for_each(|(hash, id)| self.link(hash, id));
    }
}

/// It takes bits that a table does not use itself.
#[inline]
fn table_of(hash: u64, tables: usize) -> usize {
    let slots = tables.next_power_of_two();
    let table = (hash >> 32) as usize & (slots - 1);
    if table < tables { table } else { table - slots / 2 }
}

#[inline]
fn has_key<V, const N: usize>(entries: &PagedVec<Entry<V, N>>, id: u32, key: &[u8; N]) -> bool {
    entries.get(id).is_some_and(|Entry(own, _)| own == key)
}

fn hash_at<V, const N: usize>(entries: &PagedVec<Entry<V, N>>, id: u32) -> u64 {
    entries.get(id).map_or(0, |Entry(key, _)| hash(key))
}

/// Real keys are uniform already. Mixing all their words also spreads the counters that tests use.
#[inline]
fn hash<const N: usize>(key: &[u8; N]) -> u64 {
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
    fn every_key_is_found_while_it_grows_and_no_table_grows_with_it() {
        let key = |number: u32| std::array::from_fn(|at| number.to_le_bytes()[at % 4]);
        let mut map = KeyMap::<u32>::default();
        for number in 0..50_000 {
            map.insert(key(number), number);
            assert_eq!(map.get(&key(number / 3)), Some(&(number / 3)));
        }
        assert!((0..50_000).all(|number| map.id(&key(number)) == Some(number)));
        assert!(map.tables.iter().all(|table| table.len() < 3 * super::TABLE_ENTRIES));
    }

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
            assert_eq!(
                (map.len(), map.id_near(&key, random.u32(..9))),
                (model.len(), map.id(&key))
            );
        }
        let listed = map.iter_from(0).map(|(id, key, value)| (*key, (id, *value)));
        assert_eq!(listed.collect::<HashMap<_, _>>(), model);
    }
}
