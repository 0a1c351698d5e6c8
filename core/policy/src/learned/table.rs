//! What is remembered of each chunk, cached or not, in eight bytes. The oldest make way.

use std::mem;

const WAYS: usize = 8;
/// With five million chunks in the tier, a shard takes 350 KB.
const SHARD_BITS: u32 = 11;
const BUCKETS_A_STEP: usize = 4096;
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

/// It is cut into shards by the first bits of a print, and grows a few shards at a time.
pub(super) struct Table {
    shards: Vec<Box<[Bucket]>>,
    /// The buckets that each shard is to have, and how many shards have them.
    planned: usize,
    grown: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self { shards: vec![Box::default(); 1 << SHARD_BITS], planned: 0, grown: 0 }
    }
}

impl Table {
    /// `latest` is the number of the latest visit, here and below.
    pub(super) fn get(&self, print: u32, latest: u32) -> Entry {
        let (shard, bucket) = self.bucket(print);
        let bucket = self.shards[shard].get(bucket);
        let bits = bucket.and_then(|it| Some(it.bits[it.way_of(print)?])).unwrap_or(0);
        let (visit, counts) =
            (latest.wrapping_sub(behind(bits, latest)), (bits >> VISIT_BITS) as u8);
        Entry { print, visit, uses: counts >> 2, forks: counts & MOST_FORKS }
    }

    /// The entries that it has room for, once it has grown as planned.
    pub(super) fn len(&self) -> usize {
        self.planned * self.shards.len() * WAYS
    }

    pub(super) fn set(&mut self, entry: Entry, latest: u32) {
        let counts = entry.uses.min(MOST_USES) << 2 | entry.forks.min(MOST_FORKS);
        self.place(entry.print, u32::from(counts) << VISIT_BITS | entry.visit & VISIT_MASK, latest);
    }

    pub(super) fn plan_for(&mut self, entries: usize) {
        (self.planned, self.grown) = (entries.div_ceil(WAYS * self.shards.len()), 0);
    }

    /// Brings the next shards to their planned size, if any is left.
    pub(super) fn grow_a_step(&mut self, latest: u32) {
        let count = (BUCKETS_A_STEP / self.planned.max(1)).max(1);
        for shard in self.grown..self.shards.len().min(self.grown + count) {
            let larger = vec![Bucket::default(); self.planned].into();
            let old = mem::replace(&mut self.shards[shard], larger);
            let ways = old.iter().flat_map(|bucket| bucket.prints.into_iter().zip(bucket.bits));
            ways.filter(|(_, bits)| *bits != 0)
                .for_each(|(print, bits)| self.place(print, bits, latest));
            self.grown += 1;
        }
    }

    fn place(&mut self, print: u32, bits: u32, latest: u32) {
        let (shard, bucket) = self.bucket(print);
        let Some(bucket) = self.shards[shard].get_mut(bucket) else { return };
        let age = |way: &usize| match bucket.bits[*way] {
            0 => u32::MAX,
            bits => behind(bits, latest),
        };
        if let Some(way) = bucket.way_of(print).or_else(|| (0..WAYS).max_by_key(age)) {
            (bucket.prints[way], bucket.bits[way]) = (print, bits);
        }
    }

    /// A print's shard, and its bucket there.
    fn bucket(&self, print: u32) -> (usize, usize) {
        let shard = (print >> (u32::BITS - SHARD_BITS)) as usize;
        let scaled = u64::from(print << SHARD_BITS) * self.shards[shard].len() as u64;
        (shard, (scaled >> u32::BITS) as usize)
    }
}

fn behind(bits: u32, latest: u32) -> u32 {
    latest.wrapping_sub(bits) & VISIT_MASK
}
