//! Erases the payloads that removed records have left in the data files, while other calls go on.
//!
//! The tables need no wipe, since a slot is zeroed when its record goes.

use std::sync::Arc;

use kvrack_backend::Result;
use tokio::sync::{Mutex, Notify};

use crate::{format::BLOCK, space::Erasure, store::ExtentStore, task::blocking};

/// The most blocks in one step, during which no record is committed.
const STEP: u64 = (256 << 20) / BLOCK;
/// The same where zeros may have to be written.
const WRITING_STEP: u64 = (8 << 20) / BLOCK;
/// The most ranges in one step. Each takes a system call.
const RANGES: usize = 32;

#[derive(Default)]
pub(crate) struct Wiper {
    turn: Mutex<()>,
    io_ended: Notify,
}

/// What a step has come to.
enum Progress {
    /// There may be more to erase.
    More,
    /// All that is left is being read or overwritten.
    Blocked,
    Done,
}

impl Wiper {
    /// Tells a wipe that blocks which it waits for may have been overwritten, or have come free.
    pub(crate) fn io_ended(&self) {
        self.io_ended.notify_waiters();
    }

    pub(crate) async fn wipe(&self, store: &Arc<ExtentStore>) -> Result<()> {
        let _turn = self.turn.lock().await;
        store.space.lock().begin_wipe();
        loop {
            // Made before the step, so that no I/O can end unheard.
            let (io_ended, store) = (self.io_ended.notified(), store.clone());
            // The lock on the tables is not fair, so a loop on one thread would keep it from puts.
            match blocking(move || store.wipe_some()).await? {
                Progress::More => {}
                Progress::Blocked => io_ended.await,
                Progress::Done => return Ok(()),
            }
        }
    }
}

impl ExtentStore {
    /// Erases some blocks, and flushes once none is left. Blocks.
    fn wipe_some(&self) -> Result<Progress> {
        // Asked first, since a folder that comes back meanwhile may have been passed over.
        let was_in_use = self.check_all_in_use();
        let progress = self.erase_some()?;
        if let Progress::Done = progress {
            self.flush().and(was_in_use).and(self.check_all_in_use())?;
        }
        Ok(progress)
    }

    /// One step of a wipe. It holds the lock on the tables, so a put that needs the blocks which
    /// are set aside waits for them, and does not find the store full. Blocks.
    fn erase_some(&self) -> Result<Progress> {
        let _tables = self.tables.lock();
        let can_punch = self.space.lock().can_punch();
        let mut budget = if can_punch { STEP } else { WRITING_STEP };
        for _ in 0..RANGES {
            let mut space = self.space.lock();
            let Some(erasure) = space.next_erasure(budget) else {
                return Ok(if space.is_wiped() { Progress::Done } else { Progress::Blocked });
            };
            drop(space);
            let Erasure { folder, ref blocks, .. } = erasure;
            budget -= blocks.end - blocks.start;
            let erased = self.folders[folder].data.erase(blocks);
            self.space.lock().end_erasure(erasure, erased.as_ref().ok().copied());
            erased.map_err(|error| self.write_failed(folder, "erasing removed records", error))?;
            if budget == 0 {
                break;
            }
        }
        Ok(Progress::More)
    }
}
