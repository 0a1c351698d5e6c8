//! The keys that pins name, and the chunks that one tier keeps for them.

use std::collections::{BTreeMap, btree_map::Entry};

use kvrack_backend::{ChunkId, Key};

use crate::entries::split;

/// How many pins name each chunk, whether or not a tier holds it. All ranks count as one.
#[derive(Default)]
pub(crate) struct PinnedKeys(BTreeMap<[u8; 32], u32>);

impl PinnedKeys {
    pub(crate) fn add(&mut self, key: &Key) {
        *self.0.entry(split(key).0).or_default() += 1;
    }

    pub(crate) fn remove(&mut self, key: &Key) {
        if let Entry::Occupied(mut count) = self.0.entry(split(key).0) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    #[inline]
    pub(crate) fn contains(&self, key: &Key) -> bool {
        self.0.contains_key(&split(key).0)
    }
}

/// The chunks that a tier may not evict.
#[derive(Default)]
pub struct PinnedChunks {
    /// Each with its length before compression, on all ranks.
    chunks: BTreeMap<ChunkId, u64>,
    bytes: u64,
    pub(crate) limit: u64,
    /// The length of the smallest chunk that the limit has kept out.
    refused: Option<u64>,
}

impl PinnedChunks {
    /// What they take together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The most that they may take.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Whether a chunk is among them.
    #[inline]
    pub fn contains(&self, id: ChunkId) -> bool {
        self.chunks.contains_key(&id)
    }

    /// Says whether the chunk is new, and within the limit.
    pub(crate) fn add(&mut self, id: ChunkId, bytes: u64) -> bool {
        if self.contains(id) {
            return false;
        } else if self.bytes + bytes > self.limit {
            self.refused = Some(self.refused.map_or(bytes, |least| least.min(bytes)));
            return false;
        }
        self.chunks.insert(id, bytes);
        self.bytes += bytes;
        true
    }

    /// Says once that there is room now for a chunk that it has refused.
    pub(crate) fn has_new_room(&mut self) -> bool {
        self.refused.take_if(|bytes| self.bytes + *bytes <= self.limit).is_some()
    }

    /// Says whether it was there.
    pub(crate) fn remove(&mut self, id: ChunkId) -> bool {
        self.chunks.remove(&id).inspect(|bytes| self.bytes -= bytes).is_some()
    }
}
