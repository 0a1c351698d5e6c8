//! A plugin's instance as a [`Backend`].
#![allow(unsafe_code)]

use std::sync::Arc;

use kvrack_abi::{self as abi, Bytes, Item, Span};
use kvrack_backend::{
    Backend, Cursor, Found, Hint, Info, Key, KeyFilter, Listing, Page, Purged, Read, Record,
    Result, Segment, async_trait,
};

use crate::{
    answer::{Answer, wrong},
    calls::{self, Lent, Request},
    extension::not_offered,
    instance::Instance,
    span, threads,
};

pub(crate) struct PluginBackend {
    instance: Arc<Instance>,
    /// As it was at the start, so that the limits hold whatever the plugin says later.
    info: Info,
}

impl PluginBackend {
    pub(crate) fn new(instance: Instance) -> Result<Self> {
        Ok(Self { info: instance.info()?, instance: Arc::new(instance) })
    }

    /// A call that has no payloads.
    async fn ask(&self, op: u32, keys: &[Key], cursor: Cursor) -> Result<Answer> {
        let items = keys.iter().map(|key| item(key, Span::NONE)).collect();
        let request = Request { op, items, cursor, ..Request::default() };
        // SAFETY: there are no spans.
        Ok(unsafe { calls::submit(&self.instance, request, Lent::default()) }.await?.0)
    }

    /// A call that only succeeds or fails for each key.
    async fn tell(&self, op: u32, keys: &[Key]) -> Vec<Result<()>> {
        each(self.ask(op, keys, Cursor::default()).await, keys.len(), drop)
    }
}

#[async_trait]
impl Backend for PluginBackend {
    fn info(&self) -> Info {
        let mut info = self.info.clone();
        match self.instance.info() {
            Ok(now) => info.notices = now.notices,
            Err(error) => info.notices.push(error.to_string()),
        }
        info
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let count = records.len();
        let items = records.iter().map(|it| item(&it.key, span::of_source(&it.payload))).collect();
        let (headers, sources) = records.into_iter().map(|it| (it.header, it.payload)).unzip();
        let request = Request { op: abi::OP_PUT, items, headers, ..Request::default() };
        let lent = Lent { sources, targets: Vec::new() };
        // SAFETY: the spans are those of the sources.
        let completion = unsafe { calls::submit(&self.instance, request, lent) }.await;
        each(completion.map(|(answer, _)| answer), count, drop)
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let count = reads.len();
        let items = reads.iter().map(|it| item(&it.key, span::of_target(&it.into))).collect();
        let request = Request { op: abi::OP_GET, items, ..Request::default() };
        let targets = reads.into_iter().map(|read| read.into).collect();
        let lent = Lent { sources: Vec::new(), targets };
        // SAFETY: the spans are those of the targets.
        let (answer, buffers) = match unsafe { calls::submit(&self.instance, request, lent) }.await
        {
            Ok(completion) => completion,
            Err(error) => return (0..count).map(|_| Err(error.clone())).collect(),
        };
        let results = answer.outcomes.into_iter().zip(buffers).map(|(outcome, buffer)| {
            let Some(Listing { header, len, .. }) = outcome? else { return Ok(None) };
            let room = buffer.len();
            if len > room {
                return Err(wrong(format_args!("reported {len} bytes in a buffer of {room}")));
            }
            Ok(Some(Found { header, buffer, len }))
        });
        results.collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let answer = self.ask(abi::OP_CONTAINS, &keys, Cursor::default()).await;
        each(answer, keys.len(), |listing| listing.map(|it| it.len))
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        if !self.info.gives_headers {
            return vec![Err(not_offered(abi::EXTENSION_HEADERS)); keys.len()];
        }
        let answer = self.ask(abi::OP_HEADERS, &keys, Cursor::default()).await;
        // A plugin gives a key only in a scan.
        let with_key = |(outcome, key): (Result<Option<Listing>>, Key)| {
            Ok(outcome?.map(|listing| Listing { key, ..listing }))
        };
        each(answer, keys.len(), |listing| listing).into_iter().zip(keys).map(with_key).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.tell(abi::OP_REMOVE, &keys).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let Answer { outcomes, next } = self.ask(abi::OP_SCAN, &[], cursor).await?;
        let listings = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(Page { listings, next })
    }

    async fn flush(&self) -> Result<()> {
        self.ask(abi::OP_FLUSH, &[], Cursor::default()).await.map(drop)
    }

    async fn wipe(&self) -> Result<()> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.wipe()).await
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        if self.info.expiry.is_none() {
            return vec![Ok(()); keys.len()];
        }
        self.tell(abi::OP_TOUCH, &keys).await
    }

    async fn purge(&self, filter: KeyFilter, cursor: Cursor) -> Result<Purged> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.purge(filter, &cursor)).await
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.register(segment)).await
    }

    async fn unregister(&self, segment: u64) -> Result<()> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.unregister(segment)).await
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.resize(capacity)).await
    }

    async fn borrow(&self, keys: Vec<Key>) -> Vec<Result<Option<Record>>> {
        let (instance, count) = (self.instance.clone(), keys.len());
        let loans = threads::elsewhere(move || instance.borrow(&keys)).await;
        loans.unwrap_or_else(|error| vec![Err(error); count])
    }

    async fn hint(&self, keys: Vec<Key>, hint: Hint) -> Result<()> {
        let instance = self.instance.clone();
        threads::elsewhere(move || instance.hint(&keys, hint)).await
    }

    fn dropped(&self, at_most: usize) -> Vec<Key> {
        self.instance.dropped(at_most)
    }

    fn metrics(&self) -> Vec<(String, f64)> {
        self.instance.metrics()
    }

    async fn close(&self) -> Result<()> {
        self.ask(abi::OP_CLOSE, &[], Cursor::default()).await.map(drop)
    }
}

/// What `read` makes of each of `count` items. The failure of a call is that of all its items.
fn each<T>(answer: Result<Answer>, count: usize, read: fn(Option<Listing>) -> T) -> Vec<Result<T>> {
    let outcomes = answer.map_or_else(|error| vec![Err(error); count], |answer| answer.outcomes);
    outcomes.into_iter().map(|outcome| outcome.map(read)).collect()
}

fn item(key: &Key, payload: Span) -> Item {
    Item { key: *key.as_bytes(), header: Bytes::EMPTY, payload }
}
