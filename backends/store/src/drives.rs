//! Takes a folder whose drive fails out of use, and back once it works. The last folder in use
//! always stays, so that a store which fails as a whole is the manager's to bypass.

use std::io::{
    self,
    ErrorKind::{QuotaExceeded, StorageFull},
};

use kvrack_backend::{Error, Result};
use tokio::time::Instant;

use crate::{
    health::{Action, Condition, STALL_DEADLINES, out_of_use},
    store::{ExtentStore, Files},
};

/// The most records that leave the index in one hold of its lock.
const BATCH: usize = 4096;

impl ExtentStore {
    /// What is due for each folder. The caller must [carry it out](Self::act).
    pub(crate) fn due_actions(&self) -> Vec<(usize, Action)> {
        let folders = (0..self.folders.len()).filter(|_| self.folders.len() > 1);
        let due = |folder| {
            let action = self
                .space
                .lock()
                .health(folder)
                .next_action(Instant::now(), STALL_DEADLINES * self.deadline);
            Some((folder, action?))
        };
        folders.filter_map(due).collect()
    }

    /// Blocks, for as long as the drive does.
    pub(crate) fn act(&self, folder: usize, action: Action) {
        if let Action::GiveUp = action {
            return self.drop_records(folder, &out_of_use());
        }
        let before = self.space.lock().condition(folder);
        let probed = self.probe(folder, before).and_then(|()| self.put_to_use(folder, before));
        let mut space = self.space.lock();
        space.health(folder).is_being_probed = false;
        let is_full = |error: &io::Error| matches!(error.kind(), StorageFull | QuotaExceeded);
        if let Err(error) = probed
            && !(is_full(&error) && before == Condition::InUse)
            && space.take_out_of_use(folder, Condition::Failed(Instant::now()))
        {
            drop(space);
            if !matches!(before, Condition::Failed(_)) {
                self.drop_records(folder, &error);
            }
        }
    }

    /// Fails if some folder may hold bytes that a wipe cannot reach.
    pub(crate) fn check_all_in_use(&self) -> Result<()> {
        let folders = (0..self.folders.len()).filter(|folder| !self.is_in_use(*folder));
        let paths = folders.map(|folder| self.folders[folder].folder.path());
        match paths.chain(self.left_out.iter().map(AsRef::as_ref)).next() {
            None => Ok(()),
            Some(path) => Err(Error::from(io::Error::other(format!(
                "{}: {}, so its files are not erased; if the drive is gone for good, take the \
                 folder out of options.path",
                path.display(),
                out_of_use()
            )))),
        }
    }

    fn probe(&self, folder: usize, condition: Condition) -> io::Result<()> {
        let Files { ledger, .. } = &self.folders[folder];
        let has_failed = matches!(condition, Condition::Failed(_));
        // These come first and take no lock that other folders need, since they may hang.
        self.folders[folder].table.1.wait();
        ledger.probe(has_failed)?;
        if has_failed {
            let mut tables = self.tables.lock();
            let table = &mut tables.by_folder[folder];
            table.erase([]).and_then(|()| table.rewrite())?;
            drop(tables);
            ledger.sync(&self.folders[folder].table.0)?;
            ledger.forget_failure();
        }
        Ok(())
    }

    /// The slots that were left for later are erased first, so that no extent is reused before that.
    fn put_to_use(&self, folder: usize, probed_in: Condition) -> io::Result<()> {
        let mut tables = self.tables.lock();
        if probed_in == Condition::InUse || self.space.lock().condition(folder) != probed_in {
            return Ok(());
        }
        tables.by_folder[folder].erase([])?;
        let mut space = self.space.lock();
        if space.condition(folder) == probed_in {
            space.health(folder).condition = Condition::InUse;
            tracing::info!("{} is in use again", self.folders[folder].folder.path().display());
        }
        Ok(())
    }

    fn drop_records(&self, folder: usize, cause: &io::Error) {
        let (mut next, mut count) = (0, 0);
        loop {
            let (mut tables, mut index) = (self.tables.lock(), self.index.write());
            let batch = index.iter_from(next).take(BATCH).map(|(id, it, entry)| (id, *it, *entry));
            let batch: Vec<_> = batch.collect();
            let Some((last, ..)) = batch.last() else { break };
            next = last + 1;
            let here = batch.iter().filter(|(.., entry)| entry.extent.folder() == folder);
            let dropped: Vec<_> = here.filter_map(|(_, it, _)| index.remove(it)).collect();
            drop(index);
            count += dropped.len();
            self.discard(&mut tables, &dropped);
        }
        let path = self.folders[folder].folder.path().display();
        tracing::warn!("{path} is out of use, and its {count} records are lost: {cause}");
    }
}
