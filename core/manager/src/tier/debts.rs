//! The chunks that RAM holds and a slower tier is yet to get, in the order in which they are due.
//!
//! A debt is only a chunk's id. It holds no memory, so any number can wait for a tier that is slow
//! or down.

use std::collections::{BTreeMap, VecDeque};

use kvrack_backend::ChunkId;
use kvrack_collections::SparseArray;

use super::queue::Reply;

/// Numbers from here on are those of ordinary debts. Urgent ones have lower numbers.
const ORDINARY: u64 = 1 << 63;

#[derive(Default)]
pub(crate) struct Debts {
    in_order: BTreeMap<u64, ChunkId>,
    /// By id. It is 0 for a chunk that is not owed.
    numbers: SparseArray<u64>,
    latest: u64,
    /// Each waits for the debts up to its number.
    flushes: VecDeque<(u64, Reply)>,
    pub(crate) ranks: u64,
    pub(crate) bytes: u64,
    /// With more bytes than this the tier counts as behind: a store that may wait does so.
    pub(crate) limit: u64,
}

impl Debts {
    /// Adds a rank of `len` bytes, which takes its turn with the other ranks of its chunk.
    pub(crate) fn add(&mut self, chunk: ChunkId, len: usize, is_urgent: bool) {
        self.ranks += 1;
        self.bytes += len as u64;
        if self.numbers[chunk.0] == 0 {
            self.latest += 1;
            self.numbers[chunk.0] = self.latest + if is_urgent { 0 } else { ORDINARY };
            self.in_order.insert(self.numbers[chunk.0], chunk);
        }
    }

    /// Undoes one [`add`](Self::add). The chunk loses its turn with its last rank.
    pub(crate) fn remove(&mut self, chunk: ChunkId, len: usize, is_last: bool) {
        self.ranks -= 1;
        self.bytes -= len as u64;
        if is_last {
            self.in_order.remove(&std::mem::take(&mut self.numbers[chunk.0]));
        }
    }

    pub(crate) fn first(&self) -> Option<ChunkId> {
        self.in_order.first_key_value().map(|(_, chunk)| *chunk)
    }

    /// Keeps a flush until the debts so far are paid or cancelled.
    pub(crate) fn hold_flush(&mut self, reply: Reply) {
        self.flushes.push_back((ORDINARY + self.latest, reply));
    }

    /// A flush that waits for no debt any more, or any flush if the tier `is_down`.
    pub(crate) fn release_flush(&mut self, is_down: bool) -> Option<Reply> {
        let first = self.in_order.first_key_value().map_or(u64::MAX, |(number, _)| *number);
        self.flushes.pop_front_if(|(last, _)| is_down || *last < first).map(|(_, reply)| reply)
    }
}
