//! The factory, and the backend's calls. Each call has one deadline for all that it sends.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use kvrack_backend::{
    Backend, Capability, Cursor, Description, Factory, Found, Info, Key, KeyFilter, Listing, Page,
    Purged, Read, Record, Result, Settings, Storage, async_trait,
};
use redis::{Cmd, Value, cmd};
use tokio::time::Instant;

use crate::{
    config::Config,
    cursor::Scans,
    format::{Head, Names},
    node::Traffic,
    probe,
    request::{Request, found_head, parse, start_of},
    router::Router,
    window::Window,
};

/// How long after its deadline a write may spend on removing pieces that no head names.
pub(crate) const GRACE: Duration = Duration::from_millis(500);

/// Opens tiers of `type: valkey`.
#[derive(Clone, Copy, Debug, Default)]
pub struct ValkeyFactory;

#[async_trait]
impl Factory for ValkeyFactory {
    fn name(&self) -> &str {
        "valkey"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Expiry, Capability::Purge, Capability::Headers]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(Storage::Shared, Config::read(settings)?.shown))
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Valkey::open(settings).await?))
    }
}

pub(crate) struct Valkey {
    info: Info,
    pub(crate) router: Router,
    pub(crate) names: Names,
    pub(crate) piece_size: usize,
    pub(crate) timeout: Duration,
    /// The expiry in milliseconds.
    pub(crate) lifetime: Option<u64>,
    /// Apart, so that a load never waits for room behind uploads.
    pub(crate) reads: Window,
    pub(crate) writes: Window,
    pub(crate) scans: Scans,
}

impl Valkey {
    async fn open(settings: &Settings) -> Result<Self> {
        let config = Config::read(settings)?;
        let router = Router::new(&config)?;
        let mut info = Info::new(Storage::Shared);
        info.store_id = Some(config.store_id());
        info.gives_headers = true;
        info.expiry = config.expiry;
        info.notices.extend(probe::run(&router, &config, settings.read_only).await?);
        Ok(Self {
            info,
            router,
            names: config.names,
            piece_size: config.piece_size,
            timeout: settings.timeout,
            lifetime: config.expiry.map(|expiry| expiry.as_millis() as u64),
            reads: Window::new(),
            writes: Window::new(),
            scans: Scans::default(),
        })
    }

    /// The head of each record that has all its pieces. Split records cost a second round trip.
    pub(crate) async fn whole(&self, keys: &[Key], deadline: Instant) -> Vec<Result<Option<Head>>> {
        let heads = self.heads(keys, deadline).await;
        // Unlike EXISTS, TOUCH keeps the pieces as recently used as their head.
        let count = |pieces: &[String]| Request::on("TOUCH", pieces);
        let counts = self.on_pieces(keys, &heads, count, deadline).await;
        let check = |(head, count): (Result<Option<Head>>, Result<Option<Value>>)| {
            let count: usize = count?.map_or(Ok(0), parse)?;
            Ok(head?.filter(|head| 1 + count == head.len.div_ceil(head.stride)))
        };
        heads.into_iter().zip(counts).map(check).collect()
    }

    async fn heads(&self, keys: &[Key], deadline: Instant) -> Vec<Result<Option<Head>>> {
        let replies =
            self.on_heads(keys, |name| Request::one(name, start_of(name)), deadline).await;
        let decode = |(key, reply): (&Key, Result<Value>)| match &parse::<Vec<u8>>(reply?)?[..] {
            [] => Ok(None),
            start => Ok(Some(Head::decode(key, start)?.0)),
        };
        keys.iter().zip(replies).map(decode).collect()
    }

    pub(crate) async fn remove_by(&self, keys: &[Key], deadline: Instant) -> Vec<Result<()>> {
        let unlink = |name: &str| cmd("UNLINK").arg(name).clone();
        self.change(keys, unlink, |pieces| Request::on("UNLINK", pieces), deadline).await
    }

    /// Runs `command` on each head, and then a request on the pieces that the head named just then.
    async fn change(
        &self,
        keys: &[Key],
        command: impl Fn(&str) -> Cmd,
        request: impl Fn(&[String]) -> Request,
        deadline: Instant,
    ) -> Vec<Result<()>> {
        let both = |name: &str| Request::transaction(name, [start_of(name), command(name)]);
        let replies = keys.iter().zip(self.on_heads(keys, both, deadline).await);
        let heads: Vec<_> = replies.map(|(key, reply)| Ok(found_head(key, reply?))).collect();
        let pieces = self.on_pieces(keys, &heads, request, deadline + GRACE).await;
        heads.into_iter().zip(pieces).map(|(head, pieces)| head.and(pieces).map(drop)).collect()
    }

    async fn on_heads(
        &self,
        keys: &[Key],
        request: impl Fn(&str) -> Request,
        deadline: Instant,
    ) -> Vec<Result<Value>> {
        let requests: Vec<_> = keys.iter().map(|key| request(&self.names.head(key))).collect();
        self.router.run(Traffic::Quick, &requests, deadline).await
    }

    /// For each record that is split, the reply to a request on its pieces.
    async fn on_pieces(
        &self,
        keys: &[Key],
        heads: &[Result<Option<Head>>],
        request: impl Fn(&[String]) -> Request,
        deadline: Instant,
    ) -> Vec<Result<Option<Value>>> {
        let (mut places, mut requests) = (Vec::new(), Vec::new());
        for (at, (key, head)) in keys.iter().zip(heads).enumerate() {
            if let Ok(Some(head)) = head
                && head.stride < head.len
            {
                places.push(at);
                requests.push(request(&self.names.pieces(key, head)));
            }
        }
        let mut results = vec![Ok(None); keys.len()];
        for (at, reply) in
            places.into_iter().zip(self.router.run(Traffic::Quick, &requests, deadline).await)
        {
            results[at] = reply.map(Some);
        }
        results
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }
}

#[async_trait]
impl Backend for Valkey {
    fn info(&self) -> Info {
        self.info.clone()
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        let deadline = self.deadline();
        join_all(records.into_iter().map(|record| self.write(record, deadline))).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let deadline = self.deadline();
        join_all(reads.into_iter().map(|read| self.read(read, deadline))).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        let heads = self.whole(&keys, self.deadline()).await;
        heads.into_iter().map(|head| Ok(head?.map(|head| head.len))).collect()
    }

    async fn headers(&self, keys: Vec<Key>) -> Vec<Result<Option<Listing>>> {
        let heads = self.whole(&keys, self.deadline()).await;
        let list = |key, Head { header, len, .. }| Listing { key, header, len };
        keys.into_iter().zip(heads).map(|(key, head)| Ok(head?.map(|it| list(key, it)))).collect()
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.remove_by(&keys, self.deadline()).await
    }

    async fn touch(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        if self.lifetime.is_none() {
            // Asking for a record counts as a use of all its pieces.
            return self.contains(keys).await.into_iter().map(|found| found.map(drop)).collect();
        }
        let renew = |pieces: &[String]| {
            Request::transaction(&pieces[0], pieces.iter().map(|piece| self.keep(piece)))
        };
        self.change(&keys, |name| self.keep(name), renew, self.deadline()).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.list(&cursor, self.deadline()).await
    }

    async fn purge(&self, filter: KeyFilter, cursor: Cursor) -> Result<Purged> {
        self.unlink_matches(filter, &cursor, self.deadline()).await
    }

    async fn close(&self) -> Result<()> {
        self.router.close();
        Ok(())
    }
}
