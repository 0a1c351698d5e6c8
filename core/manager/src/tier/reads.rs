//! The reads that are under way in a tier, and the records that keep failing.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use kvrack_backend::Key;
use kvrack_chunk::{Chunk, Staging, Stamp};
use tokio::{
    sync::{Notify, SetOnce},
    time::Instant,
};

use super::{health::STRIKES, pace::Pace};

/// One read of one record, for all who wait for it. It goes on when they leave.
pub(crate) struct PendingRead {
    pub(crate) tier: usize,
    pub(crate) key: Key,
    /// The record's key in the backend.
    pub(crate) record: Key,
    /// The device memory that it reads into, where only loads for that device can join it.
    pub(crate) staging: Option<Arc<dyn Staging>>,
    /// Whether it borrows the record, which only a load that borrows has a use for.
    pub(crate) is_loan: bool,
    /// Whether an earlier loan has checked the payload.
    pub(crate) was_checked: bool,
    /// Takes the place of another host's stamp, which says nothing about the clears of this one.
    pub(crate) stamp: Option<Stamp>,
    pub(crate) began: Instant,
    pub(crate) chunk: SetOnce<Option<Arc<Chunk>>>,
}

#[derive(Default)]
pub(crate) struct Reads {
    /// The records that the backend is being asked for, and that have not left the tier meanwhile.
    pub(crate) questioned: HashSet<Key>,
    /// Told when the backend lacks a record that it should have.
    pub(crate) missed: Arc<Notify>,
    /// For others to join. One whose chunk has left the tier is not listed.
    pub(crate) pending: HashMap<Key, Arc<PendingRead>>,
    /// The bytes of reads that have not ended, on time or late.
    pub(crate) bytes: u64,
    /// How often each record has failed to read since the tier was last bypassed.
    pub(crate) failures: HashMap<Key, u8>,
    pub(crate) pace: Pace,
    /// Whether a load has given up on a read, and no read has ended since.
    pub(crate) is_stalled: bool,
}

impl Reads {
    /// Counts a failed read of a tier that is in use, and says whether to give the record up.
    ///
    /// An outage must not cost a tier its chunks, and a bad sector must not keep a chunk from being
    /// stored again. So a record is given up once it has failed more often than it takes to bypass
    /// a tier, and the tier has not been.
    pub(crate) fn fail(&mut self, key: Key) -> bool {
        let failures = self.failures.entry(key).or_default();
        *failures = failures.saturating_add(1);
        *failures > STRIKES
    }

    pub(crate) fn forget(&mut self, key: &Key) {
        if !(self.pending.is_empty() && self.failures.is_empty() && self.questioned.is_empty()) {
            self.questioned.remove(key);
            self.pending.remove(key);
            self.failures.remove(key);
        }
    }
}
