//! Where each record is, in 28 bytes of RAM.
//!
//! A record goes by a fingerprint of its key. The key itself is in its slot, which every read checks.

use std::hash::{BuildHasher, RandomState};

use kvrack_backend::Key;
use kvrack_collections::KeyMap;

use crate::extent::Extent;

/// Among 2³² records, a new one has the fingerprint of another once in 2⁶⁴ times. It would then
/// replace that one.
pub(crate) type Fingerprint = [u8; 12];

pub(crate) type Index = KeyMap<Entry, 12>;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) extent: Extent,
    pub(crate) slot: u32,
}

const _: () = assert!(size_of::<Option<Entry>>() == 16);

/// Its secret is new at each start, so nobody can choose keys that collide.
#[derive(Default)]
pub(crate) struct Fingerprints([RandomState; 2]);

impl Fingerprints {
    pub(crate) fn of(&self, key: &Key) -> Fingerprint {
        let halves = self.0.each_ref().map(|state| state.hash_one(key.as_bytes()).to_le_bytes());
        std::array::from_fn(|at| halves.as_flattened()[at])
    }
}
