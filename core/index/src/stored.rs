//! How one tier holds each of its records. It takes no memory while all are stored as they are.

use kvrack_chunk::Stored;
use kvrack_collections::SparseArray;

use crate::entries::RankId;

#[derive(Default)]
pub(crate) struct StoredRanks {
    /// By id, that of rank 0.
    first: SparseArray<Stored>,
    /// By id, those of the ranks after it, up to the last that is not the default.
    others: SparseArray<Vec<Stored>>,
}

impl StoredRanks {
    #[inline]
    pub(crate) fn get(&self, RankId { chunk, rank }: RankId) -> Stored {
        match usize::from(rank).checked_sub(1) {
            None => self.first[chunk.0],
            Some(at) => self.others[chunk.0].get(at).copied().unwrap_or_default(),
        }
    }

    /// Gives what it was before.
    pub(crate) fn replace(&mut self, id: RankId, new: Stored) -> Stored {
        let old = self.get(id);
        match usize::from(id.rank).checked_sub(1) {
            _ if old == new => {}
            None => self.first[id.chunk.0] = new,
            Some(at) => {
                let others = &mut self.others[id.chunk.0];
                others.resize(others.len().max(at + 1), Stored::default());
                others[at] = new;
                if others.iter().all(|it| *it == Stored::default()) {
                    *others = Vec::new();
                }
            }
        }
        old
    }
}
