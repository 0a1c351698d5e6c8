//! What is remembered of each chunk, cached or not, in eight bytes. The oldest make way.

use std::mem;

const WAYS: usize = 8;
/// A visit's number is kept in this many bits.
pub(super) const VISIT_BITS: u32 = 24;
const VISIT_MASK: u32 = (1 << VISIT_BITS) - 1;
const MOST_USES: u8 = 63;
const MOST_FORKS: u8 = 3;

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    /// The start of its key, which all ranks and groups of a chunk share.
    pub(super) print: u32,
    /// The number of its last visit.
    pub(super) visit: u32,
    /// Zero for a chunk that is unknown.
    pub(super) uses: u8,
    /// How many prompts went on from here with a chunk that was new.
    pub(super) forks: u8,
}

/// One line of the CPU's cache: prints, and the rest of their entries. A free way has zeros.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket {
    prints: [u32; WAYS],
    bits: [u32; WAYS],
}

impl Bucket {
    /// Looks at all ways, since a branch for each would be guessed wrong.
    fn way_of(&self, print: u32) -> Option<usize> {
        let matches =
            (0..WAYS).fold(0_u32, |all, way| all | u32::from(self.prints[way] == print) << way);
        (matches != 0).then(|| matches.trailing_zeros() as usize)
    }
}

#[derive(Default)]
pub(super) struct Table(Vec<Bucket>);

impl Table {
    /// `latest` is the number of the latest visit, here and below.
    pub(super) fn get(&self, print: u32, latest: u32) -> Entry {
        let bucket = self.0.get(self.bucket(print));
        let bits = bucket.and_then(|it| Some(it.bits[it.way_of(print)?])).unwrap_or(0);
        let (visit, counts) =
            (latest.wrapping_sub(behind(bits, latest)), (bits >> VISIT_BITS) as u8);
        Entry { print, visit, uses: counts >> 2, forks: counts & MOST_FORKS }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len() * WAYS
    }

    pub(super) fn set(&mut self, entry: Entry, latest: u32) {
        let counts = entry.uses.min(MOST_USES) << 2 | entry.forks.min(MOST_FORKS);
        self.place(entry.print, u32::from(counts) << VISIT_BITS | entry.visit & VISIT_MASK, latest);
    }

    pub(super) fn resize(&mut self, entries: usize, latest: u32) {
        let old = mem::replace(&mut self.0, vec![Default::default(); entries.div_ceil(WAYS)]);
        let ways = old.into_iter().flat_map(|bucket| bucket.prints.into_iter().zip(bucket.bits));
        ways.filter(|(_, bits)| *bits != 0)
            .for_each(|(print, bits)| self.place(print, bits, latest));
    }

    fn place(&mut self, print: u32, bits: u32, latest: u32) {
        let at = self.bucket(print);
        let Some(bucket) = self.0.get_mut(at) else { return };
        let age = |way: &usize| match bucket.bits[*way] {
            0 => u32::MAX,
            bits => behind(bits, latest),
        };
        if let Some(way) = bucket.way_of(print).or_else(|| (0..WAYS).max_by_key(age)) {
            (bucket.prints[way], bucket.bits[way]) = (print, bits);
        }
    }

    fn bucket(&self, print: u32) -> usize {
        ((u64::from(print) * self.0.len() as u64) >> u32::BITS) as usize
    }
}

fn behind(bits: u32, latest: u32) -> u32 {
    latest.wrapping_sub(bits) & VISIT_MASK
}
