//! An open store's state, and the steps that keep the index and the tables in agreement.
//!
//! Locks are taken in the order `tables`, `index`, `space`. Only `tables` is held during system
//! calls, so only functions that say "Blocks" take it. Whoever changes the index holds it too.

use std::{io, time::Instant};

use kvrack_backend::{Cursor, Error, ErrorKind, Header, Key, Listing, Page, Result};
use kvrack_collections::KeyMap;
use kvrack_lock::{Mutex, RwLock};

use crate::{
    data::DataFile,
    extent::Extent,
    format::{Slot, SlotBytes},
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
    pub(crate) index: RwLock<KeyMap<Entry>>,
    pub(crate) space: Mutex<Space>,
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

/// All that RAM holds of a record, beside its key.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) extent: Extent,
    pub(crate) slot: u32,
}

const _: () = assert!(size_of::<Option<Entry>>() == 16);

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
        let numbers = self.each_table(tables, |folder, table| table.insert(&slots[folder]));

        let (mut index, mut replaced) = (self.index.write(), Vec::new());
        let publish = |(key, extent, at): (Key, Extent, usize)| match &numbers[extent.folder()] {
            Ok(numbers) => {
                let entry = Entry { extent, slot: numbers[at] };
                replaced.extend(index.insert(*key.as_bytes(), entry).1);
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
        let entries: Vec<_> = keys.iter().map(|key| index.remove(key.as_bytes())).collect();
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
        let Some(entry) = self.index.read().get(key.as_bytes()).copied() else { return Ok(None) };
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
            .map(|(id, key, entry)| (id, Key::new(*key), *entry))
            .collect();
        let (mut listings, mut damaged) = (Vec::with_capacity(page.len()), Vec::new());
        for run in page.chunk_by(|a, b| a.2.extent.folder() == b.2.extent.folder()) {
            let numbers: Vec<u32> = run.iter().map(|(_, _, entry)| entry.slot).collect();
            let slots = self.read_slots(run[0].2.extent.folder(), &numbers)?;
            for (&(_, key, entry), bytes) in run.iter().zip(&slots) {
                let len = entry.extent.len.get() as usize;
                match self.header_in(bytes, &key, entry) {
                    Some(header) => listings.push(Listing { key, header, len }),
                    None => damaged.push(key),
                }
            }
        }
        // No one would ever remove a record that is not listed.
        let unlisted = damaged.iter().filter_map(|key| self.index.write().remove(key.as_bytes()));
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
            let synced = files.ledger.flush(&files.data.0, sequence);
            synced.map_err(|error| self.write_failed(folder, "flushing", error))
        });
        erased.into_iter().chain([shrunk]).chain(synced).fold(Ok(()), Result::and)
    }

    /// Leaves the files trimmed and flushed. No I/O may be in flight. Blocks.
    pub(crate) fn close(&self) -> Result<()> {
        let shrunk = self.trim();
        let flushed = self.flush();
        for files in &self.folders {
            // Closing would not be enough while a forked child shares the descriptor.
            let _ = files.data.0.unlock();
        }
        shrunk.and(flushed)
    }

    /// An error that says what failed in which folder.
    pub(crate) fn failed(&self, folder: usize, what: &str, error: impl Into<Error>) -> Error {
        error.into().context(what).context(self.folders[folder].folder.path().display())
    }

    /// As [`failed`](Self::failed), and new records avoid the folder for a while.
    pub(crate) fn write_failed(&self, folder: usize, what: &str, error: io::Error) -> Error {
        self.space.lock().avoid(folder, Instant::now());
        self.failed(folder, what, error)
    }

    /// Erases the slots of records that have left the index, and only then frees their extents.
    /// There is one result for each folder.
    fn discard(&self, tables: &mut Tables, entries: &[Entry]) -> Vec<Result<()>> {
        let erased = self.each_table(tables, |folder, table| {
            let here = entries.iter().filter(|entry| entry.extent.folder() == folder);
            table.erase(here.map(|entry| entry.slot))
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
        let slots = self.folders[folder].table.read(numbers);
        slots.map_err(|error| self.failed(folder, "reading the table", error))
    }

    fn pin(&self, key: &Key) -> Option<Entry> {
        let index = self.index.read();
        index.get(key.as_bytes()).copied().inspect(|entry| self.space.lock().pin(entry.extent))
    }

    /// The header in a slot, if the slot is that of this very record.
    fn header_in(&self, bytes: &SlotBytes, key: &Key, entry: Entry) -> Option<Header> {
        let slot = Slot::decode(bytes, self.id)?;
        let expected = (*key, entry.extent.blocks().start, entry.extent.len);
        ((slot.key, slot.start, slot.len) == expected).then_some(slot.header)
    }
}
