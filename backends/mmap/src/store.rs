//! Records as pages. All but the look-ups block.

use std::{
    io,
    sync::{Arc, Weak},
};

use kvrack_backend::{Cursor, Error, Key, Listing, MAX_PAYLOAD, Record, Result};
use kvrack_collections::KeyMap;
use kvrack_lock::{Mutex, RwLock};

use crate::{claims, page::Page, space::Space};

const LISTINGS: usize = 4096;

/// The locks are taken in the order of the fields.
pub(crate) struct BlobStore {
    /// A flush must not return while an earlier one is still syncing what it found dirty.
    flushing: Mutex<()>,
    /// Shared by whoever has a page for the time of a call, so that a wipe can wait for them.
    reading: RwLock<()>,
    writer: Mutex<Writer>,
    /// Never held across a system call.
    pages: RwLock<KeyMap<Arc<Page>>>,
}

/// Heads are written under one lock, so that the files and the map agree on each key's record.
struct Writer {
    space: Space,
    last_sequence: u64,
    /// Why no flush can vouch for the files any more. Linux reports a failed write-back only once.
    broken: Option<Error>,
    /// The retired pages that were still lent at a wipe. A watcher runs while there is one.
    unwiped: Vec<Weak<Page>>,
}

impl Writer {
    fn retire(&mut self, page: Arc<Page>) -> Result<()> {
        let erased = page.erase().map_err(|error| self.fail_for_good("erasing a page", error));
        self.space.count(&page, -1);
        self.space.retired.push(page);
        erased
    }

    fn fail_for_good(&mut self, doing: &str, error: io::Error) -> Error {
        let error = self.space.failed(doing, error);
        self.broken = Some(error.clone().context("no flush can work until the tier is reopened"));
        error
    }
}

impl BlobStore {
    pub(crate) fn new(space: Space, pages: KeyMap<Arc<Page>>, last_sequence: u64) -> Self {
        let writer = Writer { space, last_sequence, broken: None, unwiped: Vec::new() };
        Self {
            flushing: Mutex::default(),
            reading: RwLock::default(),
            writer: writer.into(),
            pages: RwLock::new(pages),
        }
    }

    /// What `work` makes of a key's page. Only a loan may keep the page after that.
    pub(crate) fn with_page<T>(&self, key: Key, work: impl FnOnce(Arc<Page>) -> T) -> Option<T> {
        let _reading = self.reading.read();
        let page = self.pages.read().get(key.as_bytes()).cloned();
        page.map(work)
    }

    pub(crate) fn len_of(&self, key: &Key) -> Option<usize> {
        self.pages.read().get(key.as_bytes()).map(|page| page.len)
    }

    pub(crate) fn put(&self, Record { key, header, payload }: Record) -> Result<()> {
        let (payload, len) = (payload.bytes()?, payload.len());
        if !(1..=MAX_PAYLOAD).contains(&len) {
            return Err(Error::input(format!("a payload has 1 to {MAX_PAYLOAD} bytes, not {len}")));
        }
        let page = self.writer.lock().space.place(len, header)?;
        let written = page.write_payload(payload);

        let mut writer = self.writer.lock();
        writer.last_sequence = writer.last_sequence.saturating_add(1);
        if let Err(error) = written.and_then(|()| page.commit(key, writer.last_sequence)) {
            writer.space.retired.push(page);
            return Err(writer.space.failed("writing a page", error));
        }
        writer.space.count(&page, 1);
        let (_, replaced) = self.pages.write().insert(*key.as_bytes(), page);
        replaced.map_or(Ok(()), |page| writer.retire(page))
    }

    pub(crate) fn remove(&self, key: &Key) -> Result<()> {
        let mut writer = self.writer.lock();
        let removed = self.pages.write().remove(key.as_bytes());
        removed.map_or(Ok(()), |page| writer.retire(page))
    }

    /// Gives back the space of removed records that no one reads any more.
    pub(crate) fn sweep(&self) {
        self.writer.lock().space.sweep();
    }

    pub(crate) fn scan(&self, cursor: &Cursor) -> kvrack_backend::Page {
        let pages = self.pages.read();
        let mut rest = pages.iter_from(cursor.position().try_into().unwrap_or(u32::MAX));
        let list = |(_, key, page): (_, &[u8; 32], &Arc<Page>)| Listing {
            key: Key::new(*key),
            header: page.header.clone(),
            len: page.len,
        };
        let listings = rest.by_ref().take(LISTINGS).map(list).collect();
        kvrack_backend::Page { listings, next: rest.next().map(|(id, ..)| Cursor::at(id.into())) }
    }

    pub(crate) fn resize(&self, room: u64) -> Result<()> {
        self.writer.lock().space.resize(room)
    }

    /// Punches out, durably, each removed page that is not lent. For the rest, `watch` must start
    /// something that calls [`erase_returned`](Self::erase_returned).
    pub(crate) fn wipe(&self, watch: impl FnOnce() -> io::Result<()>) -> Result<()> {
        drop(self.reading.write());
        let mut writer = self.writer.lock();
        let Writer { space, unwiped, .. } = &mut *writer;
        space.try_sweep().map_err(|error| space.failed("punching out a removed page", error))?;
        if !space.retired.is_empty() {
            if unwiped.is_empty() {
                watch().map_err(|error| space.failed("starting a thread for a wipe", error))?;
            }
            *unwiped = space.retired.iter().map(Arc::downgrade).collect();
        }
        drop(writer);
        self.flush()
    }

    /// Goes on with a wipe whose pages were lent, and says whether some still are.
    pub(crate) fn erase_returned(&self) -> bool {
        let mut writer = self.writer.lock();
        writer.space.sweep();
        let before = writer.unwiped.len();
        writer.unwiped.retain(|page| page.strong_count() > 0);
        let left = writer.unwiped.len();
        drop(writer);
        if left < before
            && let Err(error) = self.flush()
        {
            tracing::warn!("{}", error.context("erasing pages that were lent during a clear"));
        }
        left > 0
    }

    pub(crate) fn flush(&self) -> Result<()> {
        let _alone = self.flushing.lock();
        let (folder, dirty) = {
            let space = &mut self.writer.lock().space;
            space.sweep();
            space.update_index();
            let Some(folder) = space.folder.clone() else { return Ok(()) };
            (folder, space.take_dirty())
        };
        let blobs = dirty.iter().map(|blob| blob.file.sync_data());
        let synced = blobs.fold(Ok(()), io::Result::and).and(folder.locked.sync());
        let mut writer = self.writer.lock();
        synced.map_err(|error| writer.fail_for_good("syncing", error))?;
        writer.broken.clone().map_or(Ok(()), Err)
    }
}

impl Drop for BlobStore {
    fn drop(&mut self) {
        let space = &self.writer.get_mut().space;
        let Some(folder) = &space.folder else { return };
        let pages = self.pages.read();
        let pages = pages.iter_from(0).map(|(.., page)| page).chain(&space.retired);
        let lent = pages.filter(|page| page.is_in_use()).map(|page| page.as_lent());
        claims::hold(&folder.locked, lent.collect());
    }
}
