//! Opening a store: rebuilds the index from the tables, the same way after a crash as after a
//! clean shutdown. No payload is read.

use std::{cmp::Reverse, io, os::unix::fs::FileExt, sync::Arc};

use kvrack_backend::{Error, Result};
use kvrack_collections::KeyMap;
use parking_lot::{Mutex, RwLock};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::{
    Config, Direct,
    data::DataFile,
    extent::{Extent, blocks_for},
    folder::Folder,
    format::{self, BLOCK, SUPERBLOCK_LEN, Slot},
    space::Space,
    store::{Entry, Files, Store, Tables},
    table::{Table, TableFile},
};

/// Opens the store, with what the operator should know of it. `room` is the capacity without its
/// fixed part. Blocks.
pub(crate) fn recover(config: &Config, room: u64) -> Result<(Store, Vec<String>)> {
    // Every folder is checked before any is written.
    let locked = config.folders.iter().map(|path| Folder::lock(path));
    let locked = locked.collect::<Result<Vec<_>>>()?;
    let found = locked.iter().map(Folder::store_id).collect::<Result<Vec<_>>>()?;
    let mut recovery = Recovery::new(agree_on_id(&locked, &found)?, room);

    let mut folders = Vec::new();
    for (folder, found) in locked.into_iter().zip(found) {
        let (table, data) = folder.open_files(recovery.id, &config.tier)?;
        let (table, data) = (TableFile(Arc::new(table)), DataFile(Arc::new(data)));
        let files = Files { data, table, folder };
        recovery.choose_caching(&files, config.direct)?;
        recovery.load(&files, found.is_none()).map_err(|error| failed(&files, error))?;
        folders.push(files);
    }
    recovery.settle_overlaps();
    recovery.finish(folders)
}

/// The id that the folders share. New ones join the store of the others.
fn agree_on_id(folders: &[Folder], found: &[Option<u64>]) -> Result<u64> {
    let mut stores = folders.iter().zip(found).filter_map(|(folder, id)| Some((folder, (*id)?)));
    let Some((first, id)) = stores.next() else {
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::empty()).map_err(io::Error::from)?;
        return Ok(u64::from_le_bytes(random));
    };
    match stores.find(|&(_, other)| other != id) {
        None => Ok(id),
        Some((other, _)) => Err(other.error(format!(
            "and {} hold different stores; list only one, or delete the kvrack-* files of one",
            first.path().display()
        ))),
    }
}

fn failed(files: &Files, error: io::Error) -> Error {
    Error::from(error).context("opening the store").context(files.folder.path().display())
}

struct Recovery {
    id: u64,
    index: KeyMap<Entry>,
    /// By id in the index.
    sequences: Vec<u64>,
    /// For each folder, with the slots that are to be erased.
    tables: Vec<(Table, Vec<u32>)>,
    /// Records that a later one has replaced or overwritten.
    outranked: Vec<Entry>,
    space: Space,
    notices: Vec<String>,
}

impl Recovery {
    fn new(id: u64, room: u64) -> Self {
        Self {
            id,
            index: KeyMap::default(),
            sequences: Vec::new(),
            tables: Vec::new(),
            outranked: Vec::new(),
            space: Space::new(room),
            notices: Vec::new(),
        }
    }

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
            self.notice(files, &format!("records dropped as torn, damaged or cut off: {count}"));
        }
        self.tables.push((table, damaged));
        Ok(())
    }

    /// Of two records with one key, the later stays.
    fn add(&mut self, folder: usize, number: u32, slot: &Slot) {
        let entry = Entry { extent: Extent::new(folder, slot.start, slot.len), slot: number };
        let key = *slot.key.as_bytes();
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

    fn finish(mut self, folders: Vec<Files>) -> Result<(Store, Vec<String>)> {
        for entry in self.outranked {
            self.tables[entry.extent.folder()].1.push(entry.slot);
        }
        let mut by_folder = Vec::new();
        for (folder, (mut table, dropped)) in self.tables.into_iter().enumerate() {
            // Were a dropped slot to come back, its extent could by then hold other bytes.
            let erased = table.erase(dropped).and_then(|()| folders[folder].table.0.sync_data());
            erased.map_err(|error| failed(&folders[folder], error))?;
            self.space.set_slots(folder, table.len());
            by_folder.push(table);
        }
        let last_sequence = self.sequences.into_iter().max().unwrap_or(0);
        let store = Store {
            id: self.id,
            folders,
            tables: Mutex::new(Tables { by_folder, last_sequence }),
            index: RwLock::new(self.index),
            space: Mutex::new(self.space),
        };
        // Which free blocks are backed is not recorded, so they all count until they are punched.
        store.trim()?;
        store.shrink_to_fit()?;
        Ok((store, self.notices))
    }
}
