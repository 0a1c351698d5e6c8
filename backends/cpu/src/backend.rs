//! A map from keys to buffers.

use std::{mem, sync::Arc};

use kvrack_backend::{
    ALIGNMENT, Backend, Buffer, Capability, Cursor, Description, Factory, Footprint, Found, Header,
    Info, Key, Listing, Page, Read, Record, Result, Settings, Storage, async_trait,
};
use kvrack_collections::KeyMap;
use kvrack_lock::RwLock;

const PAGE: usize = 4096;

/// The backend type `cpu`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuFactory;

#[async_trait]
impl Factory for CpuFactory {
    fn name(&self) -> &str {
        "cpu"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(Storage::Pool, settings.options()?.finish()?))
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        self.describe(settings)?;
        Ok(Arc::new(CpuBackend::default()))
    }
}

#[derive(Default)]
struct CpuBackend {
    /// The manager gives this tier empty headers, which then take only a word.
    records: RwLock<KeyMap<(Option<Box<Header>>, Buffer)>>,
}

#[async_trait]
impl Backend for CpuBackend {
    fn info(&self) -> Info {
        let mut info = Info::new(Storage::Pool);
        info.footprint = Footprint { block: ALIGNMENT as u64, ..Footprint::EXACT };
        info.resizable = true;
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let put = |Record { key, header, payload }| {
            let (header, payload) =
                ((header != Header::default()).then(|| header.into()), payload.keep()?);
            self.records.write().insert(*key.as_bytes(), (header, payload));
            Ok(())
        };
        records.into_iter().map(put).collect()
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let get = |read: Read| {
            let record = self.records.read().get(read.key.as_bytes()).cloned();
            record
                .map(|(header, payload)| read.fill(*header.unwrap_or_default(), payload.bytes()?))
                .transpose()
        };
        reads.into_iter().map(get).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let records = self.records.read();
        keys.iter()
            .map(|key| Ok(records.get(key.as_bytes()).map(|(_, payload)| payload.len())))
            .collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let remove = |key: &Key| {
            self.records.write().remove(key.as_bytes());
            Ok(())
        };
        keys.iter().map(remove).collect()
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let records = self.records.read();
        let mut rest = records.iter_from(cursor.position().try_into().unwrap_or(u32::MAX));
        let listings = (rest.by_ref().take(PAGE))
            .map(|(_, key, (header, payload))| Listing {
                key: Key::new(*key),
                header: header.as_deref().cloned().unwrap_or_default(),
                len: payload.len(),
            })
            .collect();
        Ok(Page { listings, next: rest.next().map(|(id, ..)| Cursor::at(id.into())) })
    }

    /// It holds nothing but its records, and the manager keeps those within the capacity.
    async fn resize(&self, _capacity: u64) -> Result<()> {
        Ok(())
    }

    async fn close(&self) -> Result<()> {
        drop(mem::take(&mut *self.records.write()));
        Ok(())
    }

    fn peek(&self, key: &Key) -> Option<Buffer> {
        self.records.read().get(key.as_bytes()).map(|(_, payload)| payload.clone())
    }
}
