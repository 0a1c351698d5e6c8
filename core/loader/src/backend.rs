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
    calls::{self, Lent, Waiting},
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

    fn submit_put(&self, records: &[Record]) -> Waiting<'_> {
        let item = |Record { key, header, payload }: &Record| Item {
            key: *key.as_bytes(),
            header: Bytes::new(header.as_bytes()),
            payload: span::of_source(payload),
        };
        let items: Vec<_> = records.iter().map(item).collect();
        let sources = records.iter().map(|record| record.payload.clone()).collect();
        let lent = Lent { sources, targets: Vec::new() };
        // SAFETY: the headers outlive this function, and the spans are those lent.
        unsafe { calls::submit(&self.instance, abi::OP_PUT, &items, &[], lent) }
    }

    fn submit_get(&self, reads: Vec<Read>) -> Waiting<'_> {
        let item =
            |Read { key, into }: &Read| Item { payload: span::of_target(into), ..key_only(key) };
        let items: Vec<_> = reads.iter().map(item).collect();
        let targets = reads.into_iter().map(|read| read.into).collect();
        let lent = Lent { sources: Vec::new(), targets };
        // SAFETY: there are no headers, and the spans are those of the targets.
        unsafe { calls::submit(&self.instance, abi::OP_GET, &items, &[], lent) }
    }

    /// A call that has no payloads.
    async fn ask(&self, op: u32, keys: &[Key], cursor: &[u8]) -> Result<Answer> {
        let waiting = {
            let items: Vec<_> = keys.iter().map(key_only).collect();
            // SAFETY: there are neither headers nor spans.
            unsafe { calls::submit(&self.instance, op, &items, cursor, Lent::default()) }
        };
        Ok(waiting.await?.0)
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
        let waiting = self.submit_put(&records);
        drop(records);
        let completion = waiting.await;
        each(completion.map(|(answer, _)| answer), count).map(|result| result.map(drop)).collect()
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let count = reads.len();
        let (answer, buffers) = match self.submit_get(reads).await {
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
        each(self.ask(abi::OP_CONTAINS, &keys, &[]).await, keys.len()).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        let answer = self.ask(abi::OP_REMOVE, &keys, &[]).await;
        each(answer, keys.len()).map(|result| result.map(drop)).collect()
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        let Answer { outcomes, next } = self.ask(abi::OP_SCAN, &[], &cursor.0).await?;
        let listings = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        Ok(Page { listings, next })
    }

    async fn flush(&self) -> Result<()> {
        self.ask(abi::OP_FLUSH, &[], &[]).await.map(drop)
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        if self.info.expiry.is_none() {
            return vec![Ok(()); keys.len()];
        }
        let answer = self.ask(abi::OP_TOUCH, &keys, &[]).await;
        each(answer, keys.len()).map(|result| result.map(drop)).collect()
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
        self.ask(abi::OP_CLOSE, &[], &[]).await.map(drop)
    }
}

/// The length of each of `count` items, unless it is absent. The failure of a call is that of all its items.
fn each(answer: Result<Answer>, count: usize) -> impl Iterator<Item = Result<Option<usize>>> {
    let outcomes = answer.map_or_else(|error| vec![Err(error); count], |answer| answer.outcomes);
    outcomes.into_iter().map(|outcome| Ok(outcome?.map(|listing| listing.len)))
}

fn key_only(key: &Key) -> Item {
    Item { key: *key.as_bytes(), header: Bytes::EMPTY, payload: Span::NONE }
}
