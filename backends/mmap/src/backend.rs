//! A store as a [`Backend`]. Whatever may wait for the disk runs on a thread that may block.

use std::sync::Arc;

use kvrack_backend::{
    Backend, Capability, Cursor, Description, Error, ErrorKind, Factory, Found, Hint, Info, Key,
    Page, Read, Record, Result, Settings, async_trait,
};
use kvrack_collections::KeyMap;
use kvrack_store::{blocking, no_capacity};
use tokio::sync::RwLock;

use crate::{
    config::{Config, room_in},
    recovery::recover,
    space::{FOOTPRINT, Space},
    store::BlobStore,
    watcher,
};

/// A loan may read its whole page from the disk, and a batch of them has one deadline.
const FILE_BATCH: usize = 64;

/// The backend type `mmap`.
#[derive(Clone, Copy, Debug, Default)]
pub struct MmapFactory;

#[async_trait]
impl Factory for MmapFactory {
    fn name(&self) -> &str {
        "mmap"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize, Capability::Lending, Capability::Wipe]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let config = Config::read(settings)?;
        let room = room_in(settings.capacity.ok_or_else(no_capacity)?)?;
        let mut info = Info::new(config.description.storage);
        (info.footprint, info.resizable, info.lends_records) = (FOOTPRINT, true, true);
        let open = move || {
            let store = match &config.folder {
                Some(path) => {
                    info.max_batch = FILE_BATCH;
                    recover(path, &config, room, &mut info)?
                }
                None => {
                    BlobStore::new(Space::new(None, room, config.blob_size), KeyMap::default(), 0)
                }
            };
            Result::<_>::Ok(MmapBackend { info, store: Arc::new(RwLock::new(Some(store))) })
        };
        Ok(Arc::new(blocking(open).await?))
    }
}

struct MmapBackend {
    info: Info,
    /// Each call holds a read lock until its work has ended, so `close` waits for them all.
    store: Arc<RwLock<Option<BlobStore>>>,
}

impl MmapBackend {
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&BlobStore) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone().read_owned().await;
        blocking(move || work(store.as_ref().ok_or_else(closed)?)).await
    }

    async fn each<I: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<I>,
        work: fn(&BlobStore, I) -> Result<T>,
        finish: fn(&BlobStore),
    ) -> Vec<Result<T>> {
        let count = items.len();
        let answers = self.run(move |store| {
            let answers = items.into_iter().map(|item| work(store, item)).collect();
            finish(store);
            Ok(answers)
        });
        answers.await.unwrap_or_else(|error| (0..count).map(|_| Err(error.clone())).collect())
    }
}

#[async_trait]
impl Backend for MmapBackend {
    fn info(&self) -> Info {
        self.info.clone()
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        self.each(records, BlobStore::put, BlobStore::sweep).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let get =
            |store: &BlobStore, it: Read| store.with_page(it.key, |page| page.read(it)).transpose();
        self.each(reads, get, |_| ()).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let store = self.store.read().await;
        keys.iter().map(|key| Ok(store.as_ref().ok_or_else(closed)?.len_of(key))).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.each(keys, |store, key| store.remove(&key), BlobStore::sweep).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.run(move |store| Ok(store.scan(&cursor))).await
    }

    async fn flush(&self) -> Result<()> {
        self.run(BlobStore::flush).await
    }

    async fn wipe(&self) -> Result<()> {
        let handle = Arc::downgrade(&self.store);
        self.run(move |store| store.wipe(|| watcher::start(handle))).await
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        self.run(move |store| store.resize(room_in(capacity)?)).await
    }

    async fn borrow(&self, keys: Vec<Key>) -> Vec<Result<Option<Record>>> {
        let borrow = |store: &BlobStore, key| {
            let lent = store.with_page(key, |page| {
                Ok(Record { key, header: page.header.clone(), payload: page.lend(&key)? })
            });
            lent.transpose()
        };
        self.each(keys, borrow, |_| ()).await
    }

    async fn hint(&self, keys: Vec<Key>, hint: Hint) -> Result<()> {
        self.run(move |store| {
            // The kernel may refuse advice, as it does for locked memory.
            keys.into_iter().for_each(|key| drop(store.with_page(key, |page| page.hint(hint))));
            Ok(())
        })
        .await
    }

    async fn close(&self) -> Result<()> {
        let mut store = self.store.clone().write_owned().await;
        blocking(move || store.take().map_or(Ok(()), |store| store.flush())).await
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the store is closed")
}
