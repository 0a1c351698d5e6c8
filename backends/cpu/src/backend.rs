//! The backend, over records under one lock.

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
    records: RwLock<Records>,
}

#[derive(Default)]
struct Records {
    payloads: KeyMap<Buffer>,
    /// Those that are not empty. The manager gives a linked tier only empty ones.
    headers: KeyMap<Header>,
}

impl Records {
    fn payload(&self, key: &Key) -> Option<&Buffer> {
        self.payloads.get(key.as_bytes())
    }

    fn header(&self, key: &Key) -> Header {
        self.headers.get(key.as_bytes()).cloned().unwrap_or_default()
    }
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
            let payload = payload.keep()?;
            let Records { payloads, headers } = &mut *self.records.write();
            payloads.insert(*key.as_bytes(), payload);
            if header == Header::default() {
                headers.remove(key.as_bytes());
            } else {
                headers.insert(*key.as_bytes(), header);
            }
            Ok(())
        };
        records.into_iter().map(put).collect()
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let get = |read: Read| {
            let records = self.records.read();
            let (header, payload) =
                (records.header(&read.key), records.payload(&read.key).cloned());
            drop(records);
            payload.map(|payload| read.fill(header, payload.bytes()?)).transpose()
        };
        reads.into_iter().map(get).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let records = self.records.read();
        keys.iter().map(|key| Ok(records.payload(key).map(Buffer::len))).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let remove = |key: &Key| {
            let Records { payloads, headers } = &mut *self.records.write();
            payloads.remove(key.as_bytes());
            headers.remove(key.as_bytes());
            Ok(())
        };
        keys.iter().map(remove).collect()
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let records = self.records.read();
        let mut rest = records.payloads.iter_from(cursor.position().try_into().unwrap_or(u32::MAX));
        let listings = (rest.by_ref().take(PAGE))
            .map(|(_, key, payload)| Listing {
                key: Key::new(*key),
                header: records.header(&Key::new(*key)),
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
        self.records.read().payload(key).cloned()
    }
}
