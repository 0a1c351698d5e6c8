//! What is remembered of each chunk, cached or not, in eight bytes. The oldest make way.

use std::mem;

use kvrack_collections::SparseArray;

const WAYS: usize = 8;
const BUCKETS_A_STEP: u32 = 128;
/// A visit's number is kept in this many bits.
pub(super) const VISIT_BITS: u32 = 24;
const VISIT_MASK: u32 = (1 << VISIT_BITS) - 1;
const MOST_USES: u8 = 31;
const MOST_FORKS: u8 = 3;
const EVICTED: u8 = 1 << 7;

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// The start of its key, which all ranks and groups of a chunk share.
    pub(super) fingerprint: u32,
    /// The number of its last visit.
    pub(super) visit: u32,
    /// Zero for a chunk that is unknown.
    pub(super) uses: u8,
    /// How many prompts went on from here with a chunk that was new.
    pub(super) forks: u8,
    /// Whether the policy has given it up, and has not been offered it since.
    pub(super) is_evicted: bool,
}

/// One line of the CPU's cache: fingerprints, and the rest of their entries. A free way has zeros.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket {
    fingerprints: [u32; WAYS],
    bits: [u32; WAYS],
}

impl Bucket {
    /// Looks at all ways, since a branch for each would be guessed wrong.
    fn way_of(&self, fingerprint: u32) -> Option<usize> {
        let matches = (0..WAYS)
            .fold(0_u32, |all, way| all | u32::from(self.fingerprints[way] == fingerprint) << way);
        (matches != 0).then(|| matches.trailing_zeros() as usize)
    }
}

#[derive(Default)]
struct Buckets {
    all: SparseArray<Bucket>,
    len: u32,
}

impl Buckets {
    fn position_of(&self, fingerprint: u32) -> u32 {
        ((u64::from(fingerprint) * u64::from(self.len)) >> u32::BITS) as u32
    }
}

/// It grows by moving to a larger array, a few buckets at a time.
#[derive(Default)]
pub(super) struct Table {
    new: Buckets,
    old: Buckets,
    /// How many buckets of the old array have been moved.
    moved: u32,
}

impl Table {
    /// `latest` is the number of the latest visit, here and below.
    #[inline]
    pub(super) fn get(&self, fingerprint: u32, latest: u32) -> Entry {
        let buckets = if self.is_in_old(fingerprint) { &self.old } else { &self.new };
        let bucket = &buckets.all[buckets.position_of(fingerprint)];
        let bits = bucket.way_of(fingerprint).map_or(0, |way| bucket.bits[way]);
        let (visit, counts) =
            (latest.wrapping_sub(behind(bits, latest)), (bits >> VISIT_BITS) as u8);
        let (uses, forks) = (counts >> 2 & MOST_USES, counts & MOST_FORKS);
        Entry { fingerprint, visit, uses, forks, is_evicted: counts & EVICTED != 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.new.len as usize * WAYS
    }

    pub(super) fn set(&mut self, entry: Entry, latest: u32) {
        let counts = entry.uses.min(MOST_USES) << 2 | entry.forks.min(MOST_FORKS);
        let counts = if entry.is_evicted { counts | EVICTED } else { counts };
        self.place(
            entry.fingerprint,
            u32::from(counts) << VISIT_BITS | entry.visit & VISIT_MASK,
            latest,
        );
    }

    /// Starts to grow, unless it is still doing so.
    pub(super) fn grow_to(&mut self, entries: usize) {
        if self.moved == self.old.len {
            let len = entries.div_ceil(WAYS).try_into().unwrap_or(u32::MAX);
            let larger = Buckets { len, ..Buckets::default() };
            (self.old, self.moved) = (mem::replace(&mut self.new, larger), 0);
        }
    }

    pub(super) fn grow_a_step(&mut self, latest: u32) {
        for at in self.moved..self.old.len.min(self.moved + BUCKETS_A_STEP) {
            let Bucket { fingerprints, bits } = self.old.all[at];
            self.moved += 1;
            self.old.all.free_page_before(self.moved);
            let ways = fingerprints.into_iter().zip(bits).filter(|(_, bits)| *bits != 0);
            ways.for_each(|(fingerprint, bits)| self.place(fingerprint, bits, latest));
        }
    }

    fn place(&mut self, fingerprint: u32, bits: u32, latest: u32) {
        let buckets = if self.is_in_old(fingerprint) { &mut self.old } else { &mut self.new };
        let at = buckets.position_of(fingerprint);
        let bucket = &mut buckets.all[at];
        let age = |way: &usize| match bucket.bits[*way] {
            0 => u32::MAX,
            bits => behind(bits, latest),
        };
        if let Some(way) = bucket.way_of(fingerprint).or_else(|| (0..WAYS).max_by_key(age)) {
            (bucket.fingerprints[way], bucket.bits[way]) = (fingerprint, bits);
        }
    }

    fn is_in_old(&self, fingerprint: u32) -> bool {
        self.moved < self.old.len && self.old.position_of(fingerprint) >= self.moved
    }
}

fn behind(bits: u32, latest: u32) -> u32 {
    latest.wrapping_sub(bits) & VISIT_MASK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_forgets_nothing_while_it_grows() {
        let mut table = Table::default();
        table.grow_to(40_000);
        let fingerprints: Vec<_> = (1..=6000_u32).map(|it| it.wrapping_mul(0x9e37_79b9)).collect();
        for (at, &fingerprint) in fingerprints.iter().enumerate() {
            table.set(Entry { fingerprint, visit: 7, uses: 1, ..Entry::default() }, 7);
            match at {
                1000 => table.grow_to(180_000),
                _ if at % 100 == 0 => table.grow_a_step(7),
                _ => assert_eq!(table.get(fingerprints[at / 2], 7).uses, 1),
            }
        }
        assert_eq!((table.moved, table.len()), (table.old.len, 180_000));
        assert!(fingerprints.iter().all(|fingerprint| table.get(*fingerprint, 7).uses == 1));
    }
}
