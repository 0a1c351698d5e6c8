//! The chunks that a tier has lately not taken.
//!
//! A chunk cannot hit without all its ranks and its parent. The ranks of an engine store apart
//! from each other, so this makes one refusal hold for the ranks and the chunks that come after it.

use std::{collections::HashMap, mem};

use kvrack_backend::Key;

/// How many keys a generation has. There are two.
const GENERATION: usize = 2048;

/// Why a tier has not taken a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// Its policy prefers what it holds.
    TurnedAway,
    /// It is behind with its writes, is down, or is too small.
    Dropped,
}

#[derive(Default)]
pub(crate) struct Refusals {
    /// For each rank's key, why it was refused, and whether that rank is yet to be offered.
    generations: [HashMap<Key, (Refusal, bool)>; 2],
}

impl Refusals {
    /// Notes that the rank with this `key` was refused, and that those `to_come` will be.
    pub(crate) fn add(&mut self, key: Key, to_come: impl Iterator<Item = Key>, why: Refusal) {
        let [young, old] = &mut self.generations;
        if young.len() >= GENERATION {
            mem::swap(young, old);
            young.clear();
        }
        young.extend(to_come.map(|key| (key, (why, true))));
        young.insert(key, (why, false));
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        self.generations.iter_mut().filter(|it| !it.is_empty()).for_each(|it| _ = it.remove(key));
    }

    /// Why this rank, or another of its chunk, was refused.
    pub(crate) fn of(&self, key: &Key) -> Option<Refusal> {
        self.get(key).map(|(why, _)| why)
    }

    /// The same, but only until this rank has been refused too. After that it starts a new attempt.
    pub(crate) fn awaiting(&self, key: &Key) -> Option<Refusal> {
        self.get(key).filter(|(_, is_to_come)| *is_to_come).map(|(why, _)| why)
    }

    fn get(&self, key: &Key) -> Option<(Refusal, bool)> {
        self.generations.iter().find_map(|it| it.get(key)).copied()
    }
}
