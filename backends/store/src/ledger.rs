//! What a folder has made durable. Every sync of its files goes through here.
//!
//! Linux reports a failed write-back once, and then takes the lost pages for clean. So syncs take
//! turns, and after one has failed no flush succeeds until recovery has dropped what is in doubt.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    sync::{Arc, LazyLock},
};

use kvrack_kernels::checksum;
use kvrack_lock::Mutex;

use crate::format::{MARK_AT, MARK_LEN, Mark};

/// Stands for this boot of the machine, and so for its page cache.
static BOOT: LazyLock<u64> = LazyLock::new(|| {
    fs::read("/proc/sys/kernel/random/boot_id").map_or(Mark::UNKNOWN_BOOT, |id| checksum(&[&id]))
});

pub(crate) struct Ledger {
    table: Arc<File>,
    store_id: u64,
    /// The mark as it was at open, unless it was missing or damaged.
    pub(crate) found: Option<Mark>,
    state: Mutex<State>,
}

struct State {
    synced: u64,
    failure: Option<String>,
}

impl Ledger {
    pub(crate) fn read(table: Arc<File>, store_id: u64) -> io::Result<Self> {
        let mut bytes = [0; MARK_LEN];
        let found = match table.read_exact_at(&mut bytes, MARK_AT) {
            Ok(()) => Mark::decode(&bytes, store_id),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            Err(error) => return Err(error),
        };
        let state = State { synced: found.map_or(0, |mark| mark.synced), failure: None };
        Ok(Self { table, store_id, found, state: Mutex::new(state) })
    }

    /// Whether a slot that was found at open may be without its payload.
    pub(crate) fn doubts(&self, sequence: u64) -> bool {
        let same_cache = |mark: Mark| mark.boot == *BOOT && mark.boot != Mark::UNKNOWN_BOOT;
        self.found.is_some_and(|mark| sequence > mark.synced && !same_cache(mark))
    }

    /// Makes the records up to `sequence` durable, and every erasure so far. Blocks.
    pub(crate) fn flush(&self, data: &File, sequence: u64) -> io::Result<()> {
        let state = &mut *self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(io::Error::other(format!(
                "an earlier sync failed: {failure}; check the disk and reopen the tier, which \
                 drops the records since the last good flush"
            )));
        }
        let synced = sequence.max(state.synced);
        self.sync_noting(data, state)?;
        self.write(Mark { synced, boot: *BOOT })?;
        self.sync_noting(&self.table, state)?;
        state.synced = synced;
        Ok(())
    }

    /// Writes to the drive, and acknowledges nothing new. An earlier failure counts too, unless the
    /// folder `is_emptied` of all that it may have cost. Blocks.
    pub(crate) fn probe(&self, is_emptied: bool) -> io::Result<()> {
        let state = &mut *self.state.lock();
        let boot = match &state.failure {
            Some(failure) if !is_emptied => return Err(io::Error::other(failure.clone())),
            Some(_) => Mark::SYNC_FAILED,
            None => *BOOT,
        };
        self.write(Mark { synced: state.synced, boot })?;
        self.sync_noting(&self.table, state)
    }

    /// For a folder that has no records, and whose table has been written and synced again.
    pub(crate) fn forget_failure(&self) {
        self.state.lock().failure = None;
    }

    /// Syncs one of the folder's files, and acknowledges nothing. Blocks.
    pub(crate) fn sync(&self, file: &File) -> io::Result<()> {
        self.sync_noting(file, &mut self.state.lock())
    }

    fn sync_noting(&self, file: &File, state: &mut State) -> io::Result<()> {
        file.sync_data().inspect_err(|error| {
            state.failure.get_or_insert_with(|| error.to_string());
            // It is for the next owner in this boot, so the page cache is far enough.
            let _ = self.write(Mark { synced: state.synced, boot: Mark::SYNC_FAILED });
        })
    }

    fn write(&self, mark: Mark) -> io::Result<()> {
        self.table.write_all_at(&mark.encode(self.store_id), MARK_AT)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    #[test]
    fn after_any_failed_sync_nothing_is_acknowledged_and_the_next_owner_doubts_the_rest() {
        let failures: [fn(&Ledger, &File) -> io::Result<()>; 2] =
            [|ledger, file| ledger.flush(file, 6), Ledger::sync];
        for fail in failures {
            let [table, data] = [(); 2].map(|()| Arc::new(tempfile::tempfile().unwrap()));
            let open = || Ledger::read(table.clone(), 1).unwrap();
            let ledger = open();
            ledger.flush(&data, 5).unwrap();
            assert!(!open().doubts(6));

            let cannot_sync = File::from(OwnedFd::from(io::pipe().unwrap().1));
            fail(&ledger, &cannot_sync).unwrap_err();
            ledger.sync(&table).unwrap();
            assert!(ledger.flush(&data, 7).unwrap_err().to_string().contains("reopen"));
            assert_eq!([5, 6].map(|sequence| open().doubts(sequence)), [false, true]);
        }
    }
}
