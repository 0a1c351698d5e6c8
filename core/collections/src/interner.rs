//! Values that many holders have in common, each kept once and named in four bytes.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    num::NonZeroU32,
    ops::Index,
};

use hashbrown::HashTable;

/// Names a value of an [`Interner`], until it is [released](Interner::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interned(NonZeroU32);

impl Interned {
    fn at(place: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(place as u32))
    }

    fn place(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// It counts the holders of each value, and reuses the place of one that has none left.
pub struct Interner<T> {
    table: HashTable<Interned>,
    hasher: RandomState,
    values: Vec<(T, u32)>,
    vacant: Vec<Interned>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        let (table, hasher) = (HashTable::new(), RandomState::new());
        Self { table, hasher, values: Vec::new(), vacant: Vec::new() }
    }
}

impl<T: Eq + Hash> Interner<T> {
    /// Counts one more holder of `value`.
    pub fn hold(&mut self, value: T) -> Interned {
        let Self { table, hasher, values, vacant } = self;
        let hash = hasher.hash_one(&value);
        if let Some(&name) = table.find(hash, |name| values[name.place()].0 == value) {
            values[name.place()].1 += 1;
            return name;
        }
        let name = vacant.pop().unwrap_or(Interned::at(values.len()));
        match values.get_mut(name.place()) {
            Some(place) => *place = (value, 1),
            None => values.push((value, 1)),
        }
        table.insert_unique(hash, name, |name| hasher.hash_one(&values[name.place()].0));
        name
    }

    /// Undoes one [`hold`](Self::hold).
    pub fn release(&mut self, name: Interned) {
        let (value, holders) = &mut self.values[name.place()];
        *holders -= 1;
        if *holders == 0
            && let Ok(found) = self.table.find_entry(self.hasher.hash_one(value), |it| *it == name)
        {
            self.vacant.push(found.remove().0);
        }
    }
}

impl<T> Index<Interned> for Interner<T> {
    type Output = T;

    fn index(&self, name: Interned) -> &T {
        &self.values[name.place()].0
    }
}

#[cfg(test)]
mod tests {
    use super::Interner;

    #[test]
    fn a_value_has_one_name_while_it_is_held_and_then_takes_no_room() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut interner, mut held) = (Interner::default(), Vec::new());
        for step in 0..5000 {
            if held.len() == 30 {
                let (name, _) = held.swap_remove(random.usize(..30));
                interner.release(name);
            }
            let value = step / 10 + random.u32(..10);
            let name = interner.hold(value);
            held.push((name, value));
            assert!(held.iter().all(|it| interner[it.0] == it.1));
            assert!(held.iter().all(|it| (it.0 == name) == (it.1 == value)));
        }
        assert!(interner.values.len() <= 30);
        held.into_iter().for_each(|(name, _)| interner.release(name));
        assert!(interner.table.is_empty());
    }
}
