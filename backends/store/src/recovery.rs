//! Opening a store: rebuilds the index from the tables, the same way after a crash as after a
//! clean shutdown. No payload is read.

use std::{cmp::Reverse, io, os::unix::fs::FileExt, path::PathBuf, sync::Arc, time::Duration};

use kvrack_backend::{Error, Info, Result};
use kvrack_lock::{Mutex, RwLock};

use crate::{
    config::{Config, Direct, no_capacity, room_in},
    data::DataFile,
    deadline::Deadline,
    extent::{Extent, blocks_for},
    format::{self, BLOCK, Mark, SUPERBLOCK_LEN, Slot},
    health::STALL_DEADLINES,
    index::{Entry, Fingerprints, Index},
    ledger::Ledger,
    locked::{LockedFolder, new_store_id},
    space::{Space, footprint},
    startup_check::{failed_drives, unmounted_drives},
    store::{ExtentStore, Files, Tables},
    table::{Table, TableFile},
};

/// Opens the store, and adds to `info` what the operator should know of it. Blocks.
pub(crate) fn recover(mut config: Config, info: &mut Info) -> Result<ExtentStore> {
    let deadline = config.timeout / 4;
    let left_out = leave_out_failed(&mut config, deadline.saturating_mul(STALL_DEADLINES), info)?;
    let room = room_in(config.capacity.ok_or_else(no_capacity)?, config.folders.len())?;
    info.footprint = footprint(config.folders.len());
    // Every folder is checked before any is written.
    let locked =
        config.folders.iter().map(|path| LockedFolder::lock(path, LockedFolder::signature));
    let locked = locked.collect::<Result<Vec<_>>>()?;
    locked.iter().try_for_each(|it| it.check_fits_memory(config.capacity.unwrap_or(room)))?;
    let found = locked.iter().map(LockedFolder::store_id).collect::<Result<Vec<_>>>()?;
    let (id, space) = (agree_on_id(&locked, &found, &left_out)?, Space::new(room));
    let mut recovery = Recovery { id, space, deadline, left_out, ..Recovery::default() };

    let mut folders = Vec::new();
    for (folder, found) in locked.into_iter().zip(found) {
        let (table, data) = folder.open_files(id, &config.tier)?;
        let deadline = (config.folders.len() > 1).then(|| Deadline::start(recovery.deadline));
        let deadline = deadline.transpose().map_err(|it| failed(&folder, it))?.unwrap_or_default();
        let (table, data) = (TableFile(Arc::new(table), deadline), DataFile(Arc::new(data)));
        let ledger = Ledger::read(table.0.clone(), id).map_err(|it| failed(&folder, it))?;
        let files = Files { data, table, ledger, folder };
        recovery.choose_caching(&files, config.direct)?;
        recovery.load(&files, found.is_none()).map_err(|error| failed(&files.folder, error))?;
        folders.push(files);
    }
    recovery.settle_overlaps();
    recovery.drop_unflushed(&folders);
    recovery.finish(folders, info)
}

/// Takes the folders whose drives are broken, hang or are not mounted out of the config, unless
/// that is all of them.
fn leave_out_failed(config: &mut Config, limit: Duration, info: &mut Info) -> Result<Vec<PathBuf>> {
    if config.folders.len() == 1 {
        return Ok(Vec::new());
    }
    let failed = failed_drives(&config.folders, limit)?;
    if failed.len() == config.folders.len() {
        // Opening them gives the more exact error, unless it would hang too.
        let hung = failed.into_iter().find(|(_, error)| error.kind() == io::ErrorKind::TimedOut);
        return hung.map_or(Ok(Vec::new()), |(path, error)| {
            Err(Error::from(error).context("opening the store").context(path.display()))
        });
    }
    for (path, error) in &failed {
        config.folders.retain(|other| other != path);
        info.notices
            .push(format!("{}: its drive has failed, so it is left out: {error}", path.display()));
    }
    // This comes second, since it would wait for a drive that hangs.
    let unmounted = unmounted_drives(&config.folders);
    config.folders.retain(|path| !unmounted.contains(path));
    info.notices.extend(unmounted.iter().map(|path| {
        format!(
            "{}: its drive does not seem to be mounted, so it is left out; if it belongs on the \
             root file system, create it",
            path.display()
        )
    }));
    Ok(failed.into_iter().map(|(path, _)| path).chain(unmounted).collect())
}

/// The id that the folders share. New ones join the store of the others.
fn agree_on_id(
    folders: &[LockedFolder],
    found: &[Option<u64>],
    left_out: &[PathBuf],
) -> Result<u64> {
    let mut stores = folders.iter().zip(found).filter_map(|(folder, id)| Some((folder, (*id)?)));
    let Some((first, id)) = stores.next() else {
        // If that folder came back with a store, it could never join a new one.
        return left_out.first().map_or_else(new_store_id, |path| {
            Err(Error::config(format!(
                "options.path: the drive of {} has failed or does not answer, and no other folder \
                 holds the store; mend that drive, or take its folder out of the list",
                path.display()
            )))
        });
    };
    match stores.find(|&(_, other)| other != id) {
        None => Ok(id),
        Some((other, _)) => Err(other.error(format!(
            "and {} hold different stores; list only one, or delete the kvrack-* files of one",
            first.path().display()
        ))),
    }
}

fn failed(folder: &LockedFolder, error: io::Error) -> Error {
    Error::from(error).context("opening the store").context(folder.path().display())
}

#[derive(Default)]
struct Recovery {
    id: u64,
    index: Index,
    fingerprints: Fingerprints,
    deadline: Duration,
    left_out: Vec<PathBuf>,
    /// By id in the index.
    sequences: Vec<u64>,
    /// For each folder, with the slots that are to be erased.
    tables: Vec<(Table, Vec<u32>)>,
    /// Records that a later one has replaced or overwritten, or that may lack their payload.
    outranked: Vec<Entry>,
    space: Space,
    notices: Vec<String>,
    lost_records: u64,
}

impl Recovery {
    fn notice(&mut self, files: &Files, text: &str) {
        self.notices.push(format!("{}: {text}", files.folder.path().display()));
    }

    fn choose_caching(&mut self, files: &Files, direct: Direct) -> Result<()> {
        if direct == Direct::Never {
            return Ok(());
        }
        let Err(error) = files.data.bypass_page_cache() else { return Ok(()) };
        let refusal = format!("the file system refuses O_DIRECT: {error}");
        if direct == Direct::Always {
            let path = files.folder.path().display();
            return Err(Error::config(format!(
                "options.direct: {path}: {refusal}; set it to auto, or choose another folder"
            )));
        }
        self.notice(files, &format!("{refusal}; chunks go through the page cache"));
        Ok(())
    }

    fn load(&mut self, files: &Files, is_new: bool) -> io::Result<()> {
        let (superblock, mut found) = (format::superblock(self.id), [0; SUPERBLOCK_LEN]);
        files.table.0.read_exact_at(&mut found, 0)?;
        if found[..] != superblock {
            files.table.0.write_all_at(&superblock, 0)?;
            if !is_new {
                self.notice(files, "rewrote the table's superblock, which was missing or damaged");
            }
        }

        let (data_len, can_punch) = (files.data.len()?, files.data.can_punch()?);
        self.space.add_folder(data_len.div_ceil(BLOCK), can_punch);
        if !can_punch {
            let effect = "freed space is reused only by chunks that fit its gaps";
            self.notice(files, &format!("the file system cannot punch holes; {effect}"));
        }

        let (folder, mut damaged) = (self.tables.len(), Vec::new());
        let is_whole =
            |slot: &Slot| slot.start.saturating_add(blocks_for(slot.len)) <= data_len / BLOCK;
        let table = Table::load(files.table.clone(), |number, bytes| {
            match Slot::decode(bytes, self.id).filter(is_whole) {
                Some(slot) => self.add(folder, number, &slot),
                None => damaged.push(number),
            }
        })?;
        if !damaged.is_empty() {
            let count = damaged.len();
            self.lost_records += count as u64;
            self.notice(files, &format!("records dropped as torn, damaged or cut off: {count}"));
        }
        if files.ledger.found.is_some_and(|mark| mark.boot == Mark::SYNC_FAILED) {
            table.rewrite()?;
        }
        self.tables.push((table, damaged));
        Ok(())
    }

    /// Of two records with one key, the later stays.
    fn add(&mut self, folder: usize, number: u32, slot: &Slot) {
        let entry = Entry { extent: Extent::new(folder, slot.start, slot.len), slot: number };
        let key = self.fingerprints.of(&slot.key);
        match self.index.id(&key).map(|id| &mut self.sequences[id as usize]) {
            Some(rival) if *rival >= slot.sequence => return self.outranked.push(entry),
            Some(rival) => *rival = slot.sequence,
            None => self.sequences.push(slot.sequence),
        }
        self.outranked.extend(self.index.insert(key, entry).1);
    }

    /// Of two records whose extents overlap, the later stays.
    fn settle_overlaps(&mut self) {
        let mut ids: Vec<u32> = (0..self.sequences.len() as u32).collect();
        ids.sort_unstable_by_key(|&id| Reverse(self.sequences[id as usize]));
        for id in ids {
            if let Some((&key, entry)) = self.index.at(id)
                && !self.space.restore(entry.extent)
            {
                self.outranked.extend(self.index.remove(&key));
            }
        }
    }

    /// Drops slots that may have reached the disk without their payloads. This comes last, since
    /// their writes may still have destroyed the records that they outrank.
    fn drop_unflushed(&mut self, folders: &[Files]) {
        let mut counts = vec![0; folders.len()];
        for (id, &sequence) in (0..).zip(&self.sequences) {
            if let Some((&key, &Entry { extent, .. })) = self.index.at(id)
                && folders[extent.folder()].ledger.doubts(sequence)
            {
                self.outranked.extend(self.index.remove(&key));
                self.space.free(extent);
                counts[extent.folder()] += 1;
            }
        }
        for (files, count) in folders.iter().zip(counts).filter(|&(_, count)| count > 0) {
            let why = "not flushed before a reboot or a failed sync";
            self.notice(files, &format!("records dropped as {why}: {count}"));
        }
    }

    fn finish(mut self, folders: Vec<Files>, info: &mut Info) -> Result<ExtentStore> {
        // A new record must never pass for one that a flush has covered.
        let marks = folders.iter().filter_map(|files| Some(files.ledger.found?.synced));
        let last_sequence = marks.chain(self.sequences).max().unwrap_or(0);
        for entry in self.outranked {
            self.tables[entry.extent.folder()].1.push(entry.slot);
        }
        let mut by_folder = Vec::new();
        for (folder, (mut table, dropped)) in self.tables.into_iter().enumerate() {
            let Files { data, table: file, ledger, folder: home } = &folders[folder];
            // Were a dropped slot to come back, its extent could by then hold other bytes, and
            // the new mark would vouch for it.
            let erased = table.erase(dropped).and_then(|()| ledger.sync(&file.0));
            let marked = erased.and_then(|()| ledger.flush(&data.0, last_sequence));
            marked.map_err(|error| failed(home, error))?;
            self.space.set_slots(folder, table.len());
            by_folder.push(table);
        }
        let store = ExtentStore {
            id: self.id,
            folders,
            tables: Mutex::new(Tables { by_folder, last_sequence }),
            index: RwLock::new(self.index),
            fingerprints: self.fingerprints,
            space: Mutex::new(self.space),
            deadline: self.deadline,
            left_out: self.left_out,
        };
        // Which free blocks are backed is not recorded, so they all count until they are punched.
        store.trim()?;
        store.shrink_to_fit()?;
        info.notices.extend(self.notices);
        info.lost_records = self.lost_records;
        if store.space.lock().is_slow_to_shrink() {
            let notice = "the files are over the capacity; without holes they shrink only as the \
                          records at their ends are removed";
            info.notices.push(notice.to_owned());
        }
        Ok(store)
    }
}
