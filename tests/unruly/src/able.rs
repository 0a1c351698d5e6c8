//! A backend with every extension. Its notices tell what it was asked.

use std::{collections::VecDeque, time::Duration};

use kvrack_lock::Mutex;
use kvrack_sdk::{
    Backend, Cursor, Error, Found, Info, Key, KeyFilter, Listing, Page, Purged, Read, Record,
    Result, Segment, Storage, async_trait,
};

/// A further record pushes the oldest out.
const ROOM: usize = 3;

#[derive(Default)]
pub(crate) struct Able(Mutex<State>);

#[derive(Default)]
struct State {
    records: VecDeque<Record>,
    dropped: Vec<Key>,
    segments: Vec<Segment>,
    asked: Vec<String>,
    registered_puts: u32,
}

impl State {
    fn find(&self, key: &Key) -> Option<&Record> {
        self.records.iter().find(|record| record.key == *key)
    }

    fn put(&mut self, record: Record) -> Result<()> {
        let payload = record.payload.keep()?;
        let address = record.payload.span().addr().get();
        let holds = |it: &Segment| address.wrapping_sub(it.span().addr().get()) < it.span().len();
        self.registered_puts += u32::from(self.segments.iter().any(holds));
        self.records.push_back(Record { payload, ..record });
        let excess = self.records.len().saturating_sub(ROOM);
        self.dropped.extend(self.records.drain(..excess).map(|record| record.key));
        Ok(())
    }
}

#[async_trait]
impl Backend for Able {
    fn info(&self) -> Info {
        let mut info = Info::new(Storage::Memory);
        (info.registers_segments, info.takes_device_buffers) = (true, true);
        (info.expiry, info.drops_records) = (Some(Duration::from_secs(900)), true);
        info.gives_headers = true;
        info.notices = self.0.lock().asked.clone();
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        records.into_iter().map(|record| self.0.lock().put(record)).collect()
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let state = self.0.lock();
        let get = |read: Read| {
            let record = state.find(&read.key);
            record.map(|it| read.fill(it.header.clone(), it.payload.bytes()?)).transpose()
        };
        reads.into_iter().map(get).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        keys.iter().map(|key| Ok(self.0.lock().find(key).map(|it| it.payload.len()))).collect()
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        let list =
            |it: &Record| Listing { key: it.key, header: it.header.clone(), len: it.payload.len() };
        keys.iter().map(|key| Ok(self.0.lock().find(key).map(list))).collect()
    }

    async fn wipe(&self) -> Result<()> {
        self.0.lock().asked.push("wipe".to_owned());
        Ok(())
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.0.lock().records.retain(|record| !keys.contains(&record.key));
        vec![Ok(()); keys.len()]
    }

    async fn scan(&self, _: Cursor) -> Result<Page> {
        Ok(Page::default())
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.0.lock().asked.extend(keys.iter().map(|key| format!("touch {key}")));
        vec![Ok(()); keys.len()]
    }

    /// One record in each step, and the cursor counts the steps.
    async fn purge(&self, filter: KeyFilter, cursor: Cursor) -> Result<Purged> {
        let records = &mut self.0.lock().records;
        let found = records.iter().position(|record| filter.matches(&record.key));
        let next = found.and_then(|at| records.remove(at)).map(|_| cursor.position() + 1);
        Ok(Purged { count: next.is_some().into(), next: next.map(Cursor::at) })
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        let mut state = self.0.lock();
        state.asked.push(format!("register {segment:?} at {}", segment.span().addr()));
        state.segments.push(segment);
        Ok(())
    }

    async fn unregister(&self, segment: u64) -> Result<()> {
        let mut state = self.0.lock();
        let known = state.segments.extract_if(.., |it| it.id() == segment).next();
        known.map(drop).ok_or_else(|| Error::input(format!("no segment {segment}")))
    }

    fn dropped(&self, at_most: usize) -> Vec<Key> {
        let dropped = &mut self.0.lock().dropped;
        dropped.drain(..at_most.min(dropped.len())).collect()
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        let puts = ("registered_puts_total", self.0.lock().registered_puts.into());
        let all = [puts, ("Bad name", 1.0), ("no_number", f64::NAN)];
        all.map(|(name, value)| (name.into(), value)).into()
    }
}
