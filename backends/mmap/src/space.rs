//! The blobs, and which of their bytes are taken. All of it blocks.
//!
//! Only pages take space: each is reserved when it is placed, and punched out when it is freed. So
//! fragments cost addresses and no capacity, and a page that fits the capacity always gets a place.

use std::{collections::BTreeMap, io, mem, ops::Range, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Footprint, Header, Result};
use kvrack_collections::FreeSpace;

use crate::{
    blob::{self, BLOCK, Blob, BlobId},
    folder::Folder,
    head::page_len,
    index::{Geometry, Index, Listed},
    page::Page,
};

/// Beside the head, it allows for the file system's map of the blocks, the folder and the index.
pub(crate) const FOOTPRINT: Footprint =
    Footprint { block: BLOCK, per_block: 32, per_record: BLOCK + 1024, fixed: 64 << 10 };

pub(crate) const LARGEST_BLOB: u64 = 64 << 30;
/// Each blob takes a file descriptor, so they are long enough for this many to hold the capacity.
const BLOBS_WHEN_FULL: u64 = 64;

pub(crate) struct Space {
    /// `None` where the blobs are anonymous.
    pub(crate) folder: Option<Arc<Folder>>,
    /// The capacity without its fixed part.
    room: u64,
    /// The footprints of all pages, with those being written and those removed but in use.
    used: u64,
    blob_size: u64,
    blobs: BTreeMap<u16, Tally>,
    /// By [`addresses`].
    free: FreeSpace,
    /// Pages that hold no record any more, and may still be in use.
    pub(crate) retired: Vec<Arc<Page>>,
    written_index: Option<Index>,
}

struct Tally {
    blob: Arc<Blob>,
    records: u32,
    /// With those being written and those removed but in use.
    pages: u32,
    /// Free addresses that no page may have, as the blob is cut.
    withheld: Vec<Range<u64>>,
    is_dirty: bool,
}

impl Space {
    pub(crate) fn new(folder: Option<Arc<Folder>>, room: u64, blob_size: u64) -> Self {
        let (blobs, free, retired) = Default::default();
        Self { folder, room, used: 0, blob_size, blobs, free, retired, written_index: None }
    }

    pub(crate) fn add(&mut self, blob: Arc<Blob>) {
        if blob.len > 0 {
            self.free.free(addresses(&blob, &(0..blob.len)));
        }
        let tally = Tally { blob, records: 0, pages: 0, withheld: Vec::new(), is_dirty: true };
        self.blobs.insert(tally.blob.id.number, tally);
    }

    /// Counts a page whose bytes are free.
    pub(crate) fn take(&mut self, page: &Page) {
        self.free.take(addresses(&page.blob, &page.bytes()));
        self.used += FOOTPRINT.of(page.len);
        self.blobs.entry(page.blob.id.number).and_modify(|tally| tally.pages += 1);
    }

    /// A page for a payload of `len` bytes, with its space reserved.
    pub(crate) fn place(&mut self, len: usize, header: Header) -> Result<Arc<Page>> {
        self.check_room(FOOTPRINT.of(len), self.room)?;
        let bytes = page_len(len);
        let (blob, start) = match self.find_free(bytes) {
            Some(found) => found,
            None => (self.new_blob(bytes).map_err(|it| self.failed("making a blob", it))?, 0),
        };
        let page = Arc::new(Page { blob, start, len, header, claim: Arc::default() });
        self.take(&page);
        if let Err(error) = page.blob.reserve(&page.bytes()) {
            self.retired.push(page);
            return Err(self.failed("reserving a page", error));
        }
        Ok(page)
    }

    fn find_free(&mut self, bytes: u64) -> Option<(Arc<Blob>, u64)> {
        loop {
            let address = self.free.allocate(bytes)?;
            let tally = self.blobs.get_mut(&((address >> 48) as u16))?;
            // Where that cannot be told, reserving the page fails.
            if !tally.blob.is_cut().unwrap_or(false) {
                return Some((tally.blob.clone(), address & ((1 << 48) - 1)));
            }
            tally.withheld.push(address..address + bytes);
        }
    }

    /// Notes that a page has begun or ceased to hold a record.
    pub(crate) fn count(&mut self, page: &Page, change: i32) {
        if let Some(tally) = self.blobs.get_mut(&page.blob.id.number) {
            (tally.records, tally.is_dirty) = (tally.records.saturating_add_signed(change), true);
        }
    }

    /// Gives back the retired pages that are no longer in use, and the blobs that this empties.
    /// One that cannot be punched out waits for the next sweep.
    pub(crate) fn sweep(&mut self) {
        let _ = self.try_sweep();
    }

    /// As [`sweep`](Self::sweep), and fails if a page that no one uses has had to stay.
    pub(crate) fn try_sweep(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for page in mem::take(&mut self.retired) {
            let punched = (!page.is_in_use()).then(|| page.blob.punch(&page.bytes()));
            if !matches!(punched, Some(Ok(()))) {
                result = result.and(punched.unwrap_or(Ok(())));
                self.retired.push(page);
                continue;
            }
            self.free.free(addresses(&page.blob, &page.bytes()));
            self.used -= FOOTPRINT.of(page.len);
            self.blobs.entry(page.blob.id.number).and_modify(|tally| {
                // The punch is durable only after the next flush.
                (tally.pages, tally.is_dirty) = (tally.pages - 1, true);
            });
            self.delete_if_empty(&page.blob);
        }
        result
    }

    pub(crate) fn delete_if_empty(&mut self, blob: &Blob) {
        let Some(tally) = self.blobs.get_mut(&blob.id.number).filter(|it| it.pages == 0) else {
            return;
        };
        tally.withheld.drain(..).for_each(|range| self.free.free(range));
        if blob.len > 0 {
            self.free.take(addresses(blob, &(0..blob.len)));
        }
        self.blobs.remove(&blob.id.number);
        // The index goes first, or a crash would make the blob look lost.
        self.update_index();
        if let Some(folder) = &self.folder {
            // What stays behind is all holes, and is deleted at the next start.
            let _ = folder.delete(&folder.blob_name(blob.id.number));
        }
    }

    pub(crate) fn resize(&mut self, room: u64) -> Result<()> {
        if let Some(folder) = self.folder.as_ref().filter(|_| room > self.room) {
            folder.locked.check_fits_memory(room + FOOTPRINT.fixed)?;
        }
        self.check_room(0, room)?;
        self.room = room;
        self.update_index();
        Ok(())
    }

    /// The blobs that have changed since the last call.
    pub(crate) fn take_dirty(&mut self) -> Vec<Arc<Blob>> {
        let dirty = |it: &mut Tally| mem::take(&mut it.is_dirty).then(|| it.blob.clone());
        self.blobs.values_mut().filter_map(dirty).collect()
    }

    /// No record depends on the index, so a failure only waits for the next update.
    pub(crate) fn update_index(&mut self) {
        let Some(folder) = &self.folder else { return };
        let list = |Tally { blob, records, .. }: &Tally| Listed {
            file: folder.blob_name(blob.id.number),
            bytes: blob.len,
            pages: *records,
        };
        let geometry = Geometry {
            block_bytes: BLOCK,
            blob_bytes: self.blob_len(),
            capacity_bytes: self.room + FOOTPRINT.fixed,
        };
        let index = folder.index(geometry, self.blobs.values().map(list).collect());
        if self.written_index.as_ref() != Some(&index) {
            match folder.write_index(&index) {
                Ok(()) => self.written_index = Some(index),
                Err(error) => tracing::warn!("{}", folder.failed("writing the index", error)),
            }
        }
    }

    pub(crate) fn failed(&self, doing: &str, error: io::Error) -> Error {
        match &self.folder {
            Some(folder) => folder.failed(doing, error),
            None => Error::from(error).context(doing).context("anonymous memory"),
        }
    }

    fn check_room(&mut self, more: u64, room: u64) -> Result<()> {
        self.sweep();
        if self.used + more <= room {
            return Ok(());
        }
        let lent: u64 = self.retired.iter().map(|page| FOOTPRINT.of(page.len)).sum();
        let message = format!(
            "{} bytes do not fit in {room}; {lent} of them are removed and still lent",
            self.used + more
        );
        Err(Error::new(ErrorKind::Full, message))
    }

    fn blob_len(&self) -> u64 {
        let len = self.blob_size.min(self.room).max(self.room / BLOBS_WHEN_FULL);
        len.min(LARGEST_BLOB).min(blob::longest_file()) / BLOCK * BLOCK
    }

    fn new_blob(&mut self, first_page: u64) -> io::Result<Arc<Blob>> {
        let number = (0..u16::MAX).find(|number| !self.blobs.contains_key(number));
        let number = number.ok_or(io::ErrorKind::StorageFull)?;
        let id = BlobId { store: self.folder.as_ref().map_or(0, |it| it.store), number };
        let create = |file| Blob::create(id, file, self.blob_len().max(first_page), first_page);
        let blob = Arc::new(match &self.folder {
            None => create(blob::anonymous_file()?)?,
            Some(folder) => {
                let name = folder.blob_name(number);
                create(folder.create(&name)?).inspect_err(|_| drop(folder.delete(&name)))?
            }
        });
        self.add(blob.clone());
        self.update_index();
        Ok(blob)
    }
}

/// Blobs lie so far apart that no free range spans two.
fn addresses(blob: &Blob, bytes: &Range<u64>) -> Range<u64> {
    let base = u64::from(blob.id.number) << 48;
    base + bytes.start..base + bytes.end
}
