//! An open store's state, and the steps that keep the index and the tables in agreement.
//!
//! Locks are taken in the order `tables`, `index`, `space`. Only `tables` is held during system
//! calls, so only functions that say "Blocks" take it. Whoever changes the index holds it too.

use std::{
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

use kvrack_backend::{Cursor, Error, ErrorKind, Header, Key, Listing, Page, Result};
use kvrack_lock::{Mutex, RwLock};

use crate::{
    data::DataFile,
    extent::Extent,
    format::{Slot, SlotBytes},
    health::{Condition, is_broken, out_of_use},
    index::{Entry, Fingerprints, Index},
    ledger::Ledger,
    locked::LockedFolder,
    space::Space,
    table::{Table, TableFile},
};

/// The most records in one page of a scan.
const PAGE: usize = 4096;

pub(crate) struct ExtentStore {
    pub(crate) id: u64,
    pub(crate) folders: Vec<Files>,
    pub(crate) tables: Mutex<Tables>,
    pub(crate) index: RwLock<Index>,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) space: Mutex<Space>,
    /// How long one of several folders may go without ending a transfer.
    pub(crate) deadline: Duration,
    /// The folders that could not be read at start.
    pub(crate) left_out: Vec<PathBuf>,
}

/// One folder's three descriptors.
pub(crate) struct Files {
    pub(crate) data: DataFile,
    pub(crate) table: TableFile,
    pub(crate) ledger: Ledger,
    pub(crate) folder: LockedFolder,
}

pub(crate) struct Tables {
    pub(crate) by_folder: Vec<Table>,
    pub(crate) last_sequence: u64,
}

/// What a record's slot is made of.
pub(crate) struct Stored {
    pub(crate) key: Key,
    pub(crate) header: Header,
    pub(crate) extent: Extent,
}

impl ExtentStore {
    /// Publishes records whose payloads are written. One that fails loses its extent. Blocks.
    pub(crate) fn commit(&self, records: Vec<Stored>) -> Vec<Result<()>> {
        let tables = &mut *self.tables.lock();
        let mut slots = vec![Vec::new(); self.folders.len()];
        let mut placed = Vec::with_capacity(records.len());
        for Stored { key, header, extent } in records {
            self.space.lock().overwritten(extent);
            tables.last_sequence = tables.last_sequence.saturating_add(1);
            let (sequence, start) = (tables.last_sequence, extent.blocks().start);
            let slot = Slot { sequence, start, len: extent.len, key, header };
            placed.push((key, extent, slots[extent.folder()].len()));
            slots[extent.folder()].push(slot.encode(self.id));
        }
        let numbers = self.each_table(tables, |folder, table| match self.is_in_use(folder) {
            true => table.insert(&slots[folder]),
            false if slots[folder].is_empty() => Ok(Vec::new()),
            false => Err(out_of_use()),
        });

        let (mut index, mut replaced) = (self.index.write(), Vec::new());
        let publish = |(key, extent, at): (Key, Extent, usize)| match &numbers[extent.folder()] {
            Ok(numbers) => {
                let entry = Entry { extent, slot: numbers[at] };
                replaced.extend(index.insert(self.fingerprints.of(&key), entry).1);
                Ok(())
            }
            Err(error) => {
                self.space.lock().free(extent);
                Err(error.clone())
            }
        };
        let results = placed.into_iter().map(publish).collect();
        drop(index);
        // An old slot that stays is outranked by the new one, and the next flush reports it.
        self.discard(tables, &replaced);
        results
    }

    /// Blocks.
    pub(crate) fn remove(&self, keys: &[Key]) -> Vec<Result<()>> {
        let mut tables = self.tables.lock();
        let mut index = self.index.write();
        let entries: Vec<_> =
            keys.iter().map(|key| index.remove(&self.fingerprints.of(key))).collect();
        drop(index);
        let erased =
            self.discard(&mut tables, &entries.iter().flatten().copied().collect::<Vec<_>>());
        drop(tables);
        let shrunk = self.shrink_to_fit();
        let result = |entry: Entry| erased[entry.extent.folder()].clone().and(shrunk.clone());
        entries.into_iter().map(|entry| entry.map_or(Ok(()), result)).collect()
    }

    /// A record with its extent pinned, if finding it needs no wait. The outer `None` asks for
    /// [`find`](Self::find).
    pub(crate) fn find_cached(&self, key: Key) -> Option<Option<Stored>> {
        let Some(entry) = self.pin(&key) else { return Some(None) };
        let bytes = self.folders[entry.extent.folder()].table.read_cached(entry.slot);
        // Without the lock on the tables, a slot that differs may just have been moved or erased.
        let header = bytes.and_then(|bytes| self.header_in(&bytes, &key, entry));
        if header.is_none() {
            self.space.lock().unpin(entry.extent);
        }
        header.map(|header| Some(Stored { key, header, extent: entry.extent }))
    }

    /// A record with its extent pinned. Blocks.
    pub(crate) fn find(&self, key: Key) -> Result<Option<Stored>> {
        let _tables = self.tables.lock();
        let Some(entry) = self.readable(&self.index.read(), &key) else { return Ok(None) };
        let Entry { extent, slot } = entry;
        let slots = self.read_slots(extent.folder(), &[slot])?;
        let header = self.header_in(&slots[0], &key, entry).ok_or_else(|| {
            let error = Error::new(ErrorKind::Damaged, "its slot is damaged");
            self.failed(extent.folder(), &format!("reading record {key}"), error)
        })?;
        self.space.lock().pin(extent);
        Ok(Some(Stored { key, header, extent }))
    }

    /// Lists records by their ids in the index, which outlast a slot's moves. Blocks.
    pub(crate) fn scan(&self, cursor: &Cursor) -> Result<Page> {
        let tables = &mut *self.tables.lock();
        let first = u32::try_from(cursor.position()).unwrap_or(u32::MAX);
        let page: Vec<_> = (self.index.read().iter_from(first).take(PAGE))
            .map(|(id, key, entry)| (id, *key, *entry))
            .collect();
        let (mut listings, mut damaged) = (Vec::with_capacity(page.len()), Vec::new());
        for run in page.chunk_by(|a, b| a.2.extent.folder() == b.2.extent.folder()) {
            let numbers: Vec<u32> = run.iter().map(|(_, _, entry)| entry.slot).collect();
            let slots = self.read_slots(run[0].2.extent.folder(), &numbers)?;
            for (&(_, fingerprint, entry), bytes) in run.iter().zip(&slots) {
                let len = entry.extent.len.get() as usize;
                match self
                    .slot_of(bytes, entry)
                    .filter(|it| self.fingerprints.of(&it.key) == fingerprint)
                {
                    Some(Slot { key, header, .. }) => listings.push(Listing { key, header, len }),
                    None => damaged.push(fingerprint),
                }
            }
        }
        // No one would ever remove a record that is not listed.
        let unlisted = damaged.iter().filter_map(|it| self.index.write().remove(it));
        self.discard(tables, &unlisted.collect::<Vec<_>>());
        let next = page.get(PAGE - 1).map(|&(id, ..)| Cursor::at(u64::from(id) + 1));
        Ok(Page { listings, next })
    }

    /// Blocks.
    pub(crate) fn flush(&self) -> Result<()> {
        let mut tables = self.tables.lock();
        // Slots that could not be erased before must be gone before their removal is acknowledged.
        let (erased, sequence) = (self.discard(&mut tables, &[]), tables.last_sequence);
        drop(tables);
        let shrunk = self.shrink_to_fit();
        // One folder's failure does not keep the others from the disk.
        let synced = self.folders.iter().enumerate().map(|(folder, files)| {
            let condition = self.space.lock().condition(folder);
            let synced = match condition {
                Condition::InUse => files.ledger.flush(&files.data.0, sequence),
                Condition::Stalled(_) => Err(out_of_use()),
                // It has no records.
                Condition::Failed(_) => Ok(()),
            };
            synced.map_err(|error| self.write_failed(folder, "flushing", error))
        });
        erased.into_iter().chain([shrunk]).chain(synced).fold(Ok(()), Result::and)
    }

    /// Leaves the files trimmed and flushed. No I/O may be in flight. Blocks.
    pub(crate) fn close(&self) -> Result<()> {
        let shrunk = self.trim();
        let flushed = self.flush();
        for files in &self.folders {
            files.table.1.wait();
            // Closing would not be enough while a forked child shares the descriptor.
            let _ = files.data.0.unlock();
        }
        shrunk.and(flushed)
    }

    /// No system call is made for a folder that is not, since that might never return.
    pub(crate) fn is_in_use(&self, folder: usize) -> bool {
        self.folders.len() == 1 || self.space.lock().condition(folder) == Condition::InUse
    }

    /// An error that says what failed in which folder. That folder is then probed.
    pub(crate) fn failed(&self, folder: usize, what: &str, error: impl Into<Error>) -> Error {
        let (error, mut space) = (error.into(), self.space.lock());
        space.health(folder).is_suspect = true;
        if error.kind() == ErrorKind::Timeout && space.condition(folder) == Condition::InUse {
            space.take_out_of_use(folder, Condition::Stalled(tokio::time::Instant::now()));
        }
        error.context(what).context(self.folders[folder].folder.path().display())
    }

    /// The error for a read that has failed. What one of several drives cannot read is a lost record,
    /// and says nothing of the whole store.
    pub(crate) fn read_failed(&self, folder: usize, what: &str, error: io::Error) -> Error {
        let has_other = (0..self.folders.len()).any(|it| it != folder && self.is_in_use(it));
        match has_other && (is_broken(&error) || !self.is_in_use(folder)) {
            true => self.failed(folder, what, Error::new(ErrorKind::Damaged, error.to_string())),
            false => self.failed(folder, what, error),
        }
    }

    /// As [`failed`](Self::failed), and new records avoid the folder for a while.
    pub(crate) fn write_failed(&self, folder: usize, what: &str, error: io::Error) -> Error {
        self.space.lock().avoid(folder, Instant::now());
        self.failed(folder, what, error)
    }

    /// Erases the slots of records that have left the index, and only then frees their extents.
    /// There is one result for each folder.
    pub(crate) fn discard(&self, tables: &mut Tables, entries: &[Entry]) -> Vec<Result<()>> {
        let erased = self.each_table(tables, |folder, table| {
            let here = entries.iter().filter(|entry| entry.extent.folder() == folder);
            table.erase_later(here.map(|entry| entry.slot));
            if self.is_in_use(folder) { table.erase([]) } else { Ok(()) }
        });
        let mut space = self.space.lock();
        entries.iter().for_each(|entry| space.free(entry.extent));
        erased
    }

    fn each_table<T>(
        &self,
        tables: &mut Tables,
        write: impl Fn(usize, &mut Table) -> io::Result<T>,
    ) -> Vec<Result<T>> {
        let write = |(folder, table): (usize, &mut Table)| {
            let written = write(folder, table);
            self.space.lock().set_slots(folder, table.len());
            written.map_err(|error| self.write_failed(folder, "writing the table", error))
        };
        tables.by_folder.iter_mut().enumerate().map(write).collect()
    }

    fn read_slots(&self, folder: usize, numbers: &[u32]) -> Result<Vec<SlotBytes>> {
        let table = &self.folders[folder].table;
        let slots = if self.is_in_use(folder) { table.read(numbers) } else { Err(out_of_use()) };
        slots.map_err(|error| self.read_failed(folder, "reading the table", error))
    }

    fn readable(&self, index: &Index, key: &Key) -> Option<Entry> {
        let entry = index.get(&self.fingerprints.of(key)).copied();
        entry.filter(|entry| self.is_in_use(entry.extent.folder()))
    }

    fn pin(&self, key: &Key) -> Option<Entry> {
        let index = self.index.read();
        self.readable(&index, key).inspect(|entry| self.space.lock().pin(entry.extent))
    }

    /// The header in a slot, if the slot is that of this very record.
    fn header_in(&self, bytes: &SlotBytes, key: &Key, entry: Entry) -> Option<Header> {
        self.slot_of(bytes, entry).filter(|slot| slot.key == *key).map(|slot| slot.header)
    }

    fn slot_of(&self, bytes: &SlotBytes, Entry { extent, .. }: Entry) -> Option<Slot> {
        Slot::decode(bytes, self.id)
            .filter(|it| (it.start, it.len) == (extent.blocks().start, extent.len))
    }
}
