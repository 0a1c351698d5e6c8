//! The model: the chunks that may be served, and those that must be.
//!
//! It knows no policy. Once more has been stored than the persistent tier holds, anything may have
//! been evicted, and only leases and later flushes are owed.

use std::collections::{HashMap, HashSet};

use kvrack_backend::Key;
use kvrack_manager::{Chain, Scope};

use super::steps::{LONGEST_CHUNK, Owner, Prompt};
use crate::rig::{PAGE, payload};

/// A prompt between two clears. Each clear changes its bytes and its length, so old ones show.
pub(super) struct Edition {
    pub(super) chain: Chain,
    pub(super) len: usize,
    owner: Owner,
    clears: usize,
}

impl Edition {
    pub(super) fn bytes(&self, index: usize) -> Vec<u8> {
        let mut bytes = payload(&self.chain.keys()[index], self.len);
        bytes[0] = self.clears as u8;
        bytes
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// It may be served.
    Offered,
    /// The next flush that succeeds answers for it.
    Accepted,
    /// It must be served, also after a power loss.
    Flushed,
}

struct Chunk {
    owner: Owner,
    len: usize,
    standing: Standing,
}

#[derive(Default)]
pub(super) struct Model {
    chunks: HashMap<Key, Chunk>,
    clears: HashMap<Owner, usize>,
    /// The chunks whose records may have been damaged, or given up as unreadable.
    suspects: HashSet<Key>,
    /// The bytes of cleared records that a faulty tier may still have.
    leftovers: usize,
    /// The least that the persistent tier may have now.
    capacity: usize,
    pub(super) is_faulty: bool,
    /// Whether a fault makes a suspect of each chunk that is written or read.
    is_spoiling: bool,
    pub(super) owed_loads: usize,
}

impl Model {
    pub(super) fn edition(&self, prompt: Prompt) -> Edition {
        let clears = self.clears.get(&prompt.owner).copied().unwrap_or(0);
        let lens = [100, PAGE, PAGE, 2 * PAGE + 1, LONGEST_CHUNK, LONGEST_CHUNK];
        let len = lens[(clears + 3 * prompt.trunk as usize) % lens.len()];
        Edition { chain: prompt.chain(), len, owner: prompt.owner, clears }
    }

    pub(super) fn is_current(&self, edition: &Edition) -> bool {
        self.clears.get(&edition.owner).copied().unwrap_or(0) == edition.clears
    }

    /// The longest hit that it allows.
    pub(super) fn allowed(&self, edition: &Edition) -> usize {
        edition.chain.keys().iter().take_while(|key| self.chunks.contains_key(key)).count()
    }

    /// The shortest hit that it allows.
    pub(super) fn owed(&self, edition: &Edition) -> usize {
        let is_flushed =
            |key: &&Key| self.chunks.get(key).is_some_and(|it| it.standing == Standing::Flushed);
        edition.chain.keys().iter().take_while(is_flushed).count().min(self.sound(edition))
    }

    /// How many leading chunks no fault can keep from loading.
    pub(super) fn sound(&self, edition: &Edition) -> usize {
        let is_sound = |key: &&Key| !self.is_faulty && !self.suspects.contains(key);
        edition.chain.keys().iter().take_while(is_sound).count()
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes() + self.leftovers <= self.capacity
    }

    /// Its chunks are about to be read or written.
    pub(super) fn touch(&mut self, edition: &Edition) {
        if self.is_spoiling {
            self.suspects.extend(edition.chain.keys());
        }
    }

    pub(super) fn offer(&mut self, edition: &Edition) {
        self.touch(edition);
        if self.is_current(edition) {
            let Edition { owner, len, .. } = *edition;
            for key in edition.chain.keys() {
                self.chunks.entry(*key).or_insert(Chunk {
                    owner,
                    len,
                    standing: Standing::Offered,
                });
            }
            self.set_capacity(self.capacity);
        }
    }

    pub(super) fn accept(&mut self, chain: &Chain) {
        let offered = self.chunks.iter_mut().filter(|(key, _)| chain.keys().contains(key));
        for (_, chunk) in offered.filter(|(_, chunk)| chunk.standing == Standing::Offered) {
            chunk.standing = Standing::Accepted;
        }
        self.set_capacity(self.capacity);
    }

    pub(super) fn flush(&mut self, succeeded: bool) {
        for chunk in self.chunks.values_mut().filter(|it| it.standing == Standing::Accepted) {
            chunk.standing = if succeeded { Standing::Flushed } else { Standing::Offered };
        }
    }

    pub(super) fn clear(&mut self, scope: &Scope) {
        for owner in Owner::all_in(scope) {
            *self.clears.entry(owner).or_default() += 1;
            for (key, chunk) in self.chunks.extract_if(|_, chunk| chunk.owner == owner) {
                self.suspects.remove(&key);
                self.leftovers += if self.is_faulty { chunk.len } else { 0 };
            }
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn set_capacity(&mut self, capacity: usize) {
        self.capacity = capacity;
        if !self.has_room() {
            self.chunks.values_mut().for_each(|chunk| chunk.standing = Standing::Offered);
        }
    }

    pub(super) fn suspect(&mut self, key: Key) {
        self.suspects.insert(key);
    }

    pub(super) fn fail(&mut self, spoils: bool) {
        self.is_faulty = true;
        self.is_spoiling |= spoils;
        // Their writes may be yet to come.
        let unflushed = self.chunks.iter().filter(|(_, it)| it.standing != Standing::Flushed);
        self.suspects.extend(unflushed.filter(|_| spoils).map(|(key, _)| key));
    }

    /// The faults have ended, and every bad record has been dropped.
    pub(super) fn heal(&mut self) {
        for key in self.suspects.drain() {
            self.chunks.entry(key).and_modify(|chunk| chunk.standing = Standing::Offered);
        }
        (self.is_faulty, self.is_spoiling, self.leftovers) = (false, false, 0);
    }

    fn bytes(&self) -> usize {
        self.chunks.values().map(|chunk| chunk.len).sum()
    }
}
