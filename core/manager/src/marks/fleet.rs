//! The clears of all hosts that share a store, ordered by a Lamport clock.
//!
//! A chunk has the generation that its host knew when it was stored. A clear begins a new one, and
//! voids its target's chunks of all earlier ones. Hosts exchange their lists through the store,
//! where one may overwrite another's, so a merge gives the same in any order and loses nothing.

use std::{collections::BTreeMap, ops::Range};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_chunk::{Generation, Owner, Target};
use serde::{Deserialize, Serialize};

const FIRST: Range<Generation> = 1 << 20..1 << 30;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fleet {
    generation: Generation,
    /// By a random id. None is ever dropped, since it would be taken for a new one if it came back.
    clears: BTreeMap<u64, Clear>,
    /// The highest generation among each target's clears.
    marks: BTreeMap<Target, Generation>,
}

/// One with no target is a local clear, which voids nothing for other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Clear(Option<Target>, Generation);

impl Fleet {
    pub(super) fn new(generation: Generation, clears: BTreeMap<u64, Clear>) -> Self {
        let mut fleet = Self { generation, ..Self::default() };
        clears.into_iter().for_each(|(id, clear)| fleet.insert(id, clear));
        fleet
    }

    /// That of a chunk which is stored now.
    pub(crate) fn generation(&self) -> Generation {
        self.generation
    }

    /// `owner`'s chunks of a lower generation are void.
    pub(crate) fn mark_of(&self, owner: Owner) -> Generation {
        owner.targets().iter().filter_map(|it| self.marks.get(it)).max().copied().unwrap_or(0)
    }

    pub(crate) fn clear(&mut self, id: u64, target: Target) {
        self.insert(id, Clear(Some(target), self.next()));
    }

    /// Adds what `other` knows.
    ///
    /// Two hosts may begin the same generation at once. Each has then stored chunks under it without
    /// knowing of the other's clear. So a clear moves above the generation of a side that lacked it.
    /// That is not done for an `other` side that never `hears` of this one's clears.
    pub(crate) fn merge(&mut self, other: &Self, hears: bool) {
        let lacked_by = |side: &Self, clears: &BTreeMap<u64, Clear>| -> Vec<_> {
            let lacked = clears.iter().filter(|(id, _)| !side.clears.contains_key(id));
            lacked.map(|(id, it)| (*id, Clear(it.0, it.1.max(side.next())))).collect()
        };
        let theirs = lacked_by(self, &other.clears);
        let ours = if hears { lacked_by(other, &self.clears) } else { Vec::new() };
        self.generation = self.generation.max(other.generation);
        let all = other.clears.clone().into_iter().chain(theirs).chain(ours);
        all.for_each(|(id, clear)| self.insert(id, clear));
    }

    pub(super) fn next(&self) -> Generation {
        self.generation.saturating_add(1)
    }

    /// Begins a generation for a local clear with this random `id`.
    ///
    /// The first starts at a random number. The store may have lost an earlier list, and the
    /// generations of its records must not pass for later ones.
    pub(super) fn advance(&mut self, id: u64) {
        let first = FIRST.start + (id % u64::from(FIRST.end - FIRST.start)) as Generation;
        let generation = if self.generation < FIRST.start { first } else { self.next() };
        self.insert(id, Clear(None, generation));
    }

    pub(super) fn generation_of(&self, id: u64) -> Option<Generation> {
        self.clears.get(&id).map(|clear| clear.1)
    }

    pub(super) fn clears(&self) -> &BTreeMap<u64, Clear> {
        &self.clears
    }

    pub(super) fn marks(&self) -> &BTreeMap<Target, Generation> {
        &self.marks
    }

    fn insert(&mut self, id: u64, clear @ Clear(target, generation): Clear) {
        let known = &mut self.clears.entry(id).or_insert(clear).1;
        let mark = target.map(|target| self.marks.entry(target).or_default());
        for highest in [known, &mut self.generation].into_iter().chain(mark) {
            *highest = generation.max(*highest);
        }
    }
}

/// The id of a new clear.
pub(crate) fn new_id() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hosts clear, store, read and overwrite one list in a random order, and the list gets lost.
    #[test]
    fn hosts_agree_in_the_end_and_void_each_chunk_whose_host_had_not_heard_of_the_clear() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut hosts, mut store) = (vec![Fleet::default(); 3], Fleet::default());
            let (mut chunks, mut cleared) = (Vec::new(), Vec::new());
            for id in 0..40 {
                let (host, tenant) = (&mut hosts[random.usize(..3)], random.u64(..3));
                match random.u8(..8) {
                    0 => {
                        host.clear(id, Target::Tenant(tenant));
                        cleared.push((id, tenant));
                    }
                    1 => host.advance(id),
                    2 | 3 => host.merge(&store, true),
                    4 => store = host.clone(),
                    5 => store = Fleet::default(),
                    _ => chunks.push((tenant, host.clone())),
                }
            }
            for host in [0, 1, 2].repeat(3) {
                hosts[host].merge(&store, true);
                store = hosts[host].clone();
            }
            assert!(hosts.iter().all(|host| *host == store), "seed {seed}");
            for (tenant, then) in chunks {
                let unheard = |it: &(u64, u64)| it.1 == tenant && !then.clears.contains_key(&it.0);
                let is_void = then.generation < store.mark_of(Owner { model: 0, tenant });
                assert!(is_void || !cleared.iter().any(unheard), "seed {seed}");
            }
        }
    }
}
