//! A store and an engine as a [`Backend`].

use std::sync::Arc;

use kvrack_backend::{
    ALIGNMENT, Backend, Cursor, Error, ErrorKind, Found, Info, Key, Page, Read, Record, Result,
    Segment, Storage, async_trait,
};
use tokio::sync::{OwnedRwLockReadGuard, RwLock};

use crate::{
    Config, IoEngine,
    parts::{Entered, Parts, io_ended},
    payloads,
    recovery::recover,
    resize::Resizer,
    store::ExtentStore,
    task::{blocking, to_the_end},
    wipe::Wiper,
};

/// Opens the store in the config's folders, or creates it. The backend's notices start with
/// `notices`, which are the engine's.
pub async fn open(
    config: Config,
    engine: Box<dyn IoEngine>,
    notices: Vec<String>,
) -> Result<Arc<dyn Backend>> {
    let mut info = Info::new(Storage::Persistent);
    info.alignment = ALIGNMENT;
    info.resizable = true;
    info.notices = notices;
    let (store, mut info) =
        blocking(move || recover(config, &mut info).map(|store| (store, info))).await?;
    info.store_id = Some(format!("{:016x}", store.id));
    let parts = Parts {
        engine,
        store: Arc::new(store),
        resizer: Resizer::default(),
        wiper: Wiper::default(),
    };
    if let Err(error) = parts.attach().await {
        let _ = blocking(move || parts.close()).await;
        return Err(error);
    }
    parts.engine.describe(&mut info);
    Ok(Arc::new(StoreBackend { info, parts: Arc::new(RwLock::new(Some(parts))) }))
}

struct StoreBackend {
    info: Info,
    /// Each call holds a read lock to its end, so `close` waits for them all.
    parts: Arc<RwLock<Option<Parts>>>,
}

impl Parts {
    async fn attach(&self) -> Result<()> {
        for files in &self.store.folders {
            self.engine.attach(files.folder.path(), &files.data.0).await?;
        }
        Ok(())
    }

    fn close(self) -> Result<()> {
        drop(self.engine);
        self.store.close()
    }
}

impl StoreBackend {
    async fn enter(&self) -> Result<Entered> {
        OwnedRwLockReadGuard::try_map(self.parts.clone().read_owned().await, Option::as_ref)
            .map(Arc::new)
            .map_err(|_| Error::new(ErrorKind::Closed, "the store is closed"))
    }

    async fn transfer<F>(&self, start: impl FnOnce(Entered) -> F) -> Result<F::Output>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        let parts = self.enter().await?;
        let work = start(parts.clone());
        Ok(to_the_end(async move {
            let output = work.await;
            io_ended(&parts);
            output
        })
        .await)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&ExtentStore) -> T + Send + 'static,
    ) -> Result<T> {
        let parts = self.enter().await?;
        Ok(blocking(move || {
            let output = work(&parts.store);
            io_ended(&parts);
            output
        })
        .await)
    }
}

#[async_trait]
impl Backend for StoreBackend {
    fn info(&self) -> Info {
        self.info.clone()
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let count = records.len();
        let results = self.transfer(|it| async move { payloads::put(&it, records).await }).await;
        results.unwrap_or_else(|error| fail_all(count, &error))
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let count = reads.len();
        let answers = self.transfer(|it| async move { payloads::get(&it, reads).await }).await;
        answers.unwrap_or_else(|error| fail_all(count, &error))
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        match self.enter().await {
            Ok(parts) => {
                let (index, fingerprints) = (parts.store.index.read(), &parts.store.fingerprints);
                let len =
                    |key: &Key| Some(index.get(&fingerprints.of(key))?.extent.len.get() as usize);
                keys.iter().map(len).map(Ok).collect()
            }
            Err(error) => fail_all(keys.len(), &error),
        }
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let count = keys.len();
        let removed = self.blocking(move |store| store.remove(&keys)).await;
        removed.unwrap_or_else(|error| fail_all(count, &error))
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.blocking(move |store| store.scan(&cursor)).await?
    }

    async fn flush(&self) -> Result<()> {
        self.blocking(ExtentStore::flush).await?
    }

    async fn wipe(&self) -> Result<()> {
        let it = self.enter().await?;
        to_the_end(async move { it.wiper.wipe(&it.store).await }).await
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        let it = self.enter().await?;
        to_the_end(async move { it.resizer.resize(&it.store, capacity).await }).await
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        self.enter().await?.engine.register(segment).await
    }

    async fn unregister(&self, segment: u64) -> Result<()> {
        self.enter().await?.engine.unregister(segment).await
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        let parts = self.parts.try_read().ok();
        let stores = parts.iter().flat_map(|parts| parts.iter().map(|it| &it.store));
        let count = |store: &Arc<ExtentStore>| {
            let out_of_use = (0..store.folders.len()).filter(|folder| !store.is_in_use(*folder));
            ("failed_folders".to_owned(), (out_of_use.count() + store.left_out.len()) as f64)
        };
        stores.filter(|store| store.folders.len() + store.left_out.len() > 1).map(count).collect()
    }

    async fn close(&self) -> Result<()> {
        let mut parts = self.parts.clone().write_owned().await;
        blocking(move || parts.take().map_or(Ok(()), Parts::close)).await
    }
}

fn fail_all<T>(count: usize, error: &Error) -> Vec<Result<T>> {
    (0..count).map(|_| Err(error.clone())).collect()
}
