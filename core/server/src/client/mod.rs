//! A [`Manager`] whose cache is a server's. While the server is gone, lookups miss and stores are
//! dropped.

mod connection;
mod dial;
mod exchange;
mod follower;
mod grant;
mod link;
mod orders;
mod transfer;
mod unflushed;

use std::{ops::Range, path::Path, sync::Arc, time::Duration};

use kvrack_backend::{Completion, Error, Result, Segment, async_trait, show_size};
use kvrack_manager::{
    Chain, Config, Explanation, Manager, PinStatus, Resized, Scope, Status, Verified, Wait,
    service::{self, Claim, Cleared, Fields, Generation, Leased, Owner, Service, Storing},
};

pub(crate) use self::dial::reach;
use self::{
    connection::{Answer, unexpected},
    exchange::{Exchange, PROMPT},
    link::Link,
    transfer::{ClientPut, Lease},
};
pub use self::{
    follower::Follower,
    orders::{reload, upgrade},
};
use crate::{
    Report,
    digest::digest,
    protocol::{NO_EXCHANGE, Reply, Request, millis},
};

/// How long a flush, a clear or a step of a verify may take on a server that still answers pings.
const LONG: Duration = Duration::from_secs(3600);

/// Joins the server at `socket`, or says why it cannot.
///
/// If the server goes away later, lookups miss and stores are dropped until one is there again.
/// [`close`](Manager::close) ends only this client. It needs a tokio runtime with I/O and timers.
pub async fn connect(socket: impl AsRef<Path>) -> Result<Manager> {
    Ok(service::manager(Client::new(socket.as_ref()).await?))
}

/// Joins the server that runs the tiers of `config` at its socket, if there is one.
pub async fn connect_if_serving(config: &Config) -> Option<Manager> {
    let client = Client::new(&config.server.socket).await.ok()?;
    let is_same = client.0.current().ok()??.welcome.config_digest == digest(config);
    is_same.then(|| service::manager(client))
}

/// The state of the server at `socket`, and of its clients.
pub async fn inspect(socket: impl AsRef<Path>) -> Result<Report> {
    Client::new(socket.as_ref()).await?.report().await
}

/// Asks the server at `socket` to flush and exit, which it does only if an engine has started it.
pub(crate) async fn ask_to_give_way(socket: &Path) -> Result<()> {
    Client::new(socket).await?.order(Request::GiveWay {}, PROMPT).await
}

struct Client(Arc<Link>);

impl Client {
    async fn new(socket: &Path) -> Result<Self> {
        Link::new(socket).await.map(Self)
    }

    async fn open(&self, request: &Request) -> Result<Exchange> {
        Exchange::open(self.0.connection().await?, request, None)
    }

    /// Asks about `chain` what a server answers from memory. Any failure is `None`.
    async fn ask(&self, request: Request, chain: &Chain) -> Option<(Answer, Exchange)> {
        let connection = self.0.connection().await.ok()?;
        let mut exchange = Exchange::open(connection, &request, Some(chain)).ok()?;
        Some((exchange.answer(PROMPT).await.ok()?, exchange))
    }

    async fn lease(&self, request: Request, chain: &Chain) -> Box<dyn Leased> {
        match self.ask(request, chain).await {
            Some((Answer::Reply(Reply::Leased { chunks, sources }), exchange)) if chunks > 0 => {
                Box::new(Lease { exchange: Some(exchange), chunks, sources })
            }
            _ => Box::<Lease>::default(),
        }
    }

    async fn order(&self, request: Request, limit: Duration) -> Result<()> {
        self.open(&request).await?.answer(limit).await.map(drop)
    }

    /// Asks what an operator asks, for which a server may have to read its tiers.
    async fn control(&self, request: Request, chain: Option<&Chain>) -> Result<Reply> {
        let mut exchange = Exchange::open(self.0.connection().await?, &request, chain)?;
        match exchange.answer(LONG).await? {
            Answer::Reply(reply) => Ok(reply),
            _ => Err(unexpected()),
        }
    }

    async fn report(&self) -> Result<Report> {
        match self.open(&Request::Status {}).await?.answer(LONG).await? {
            Answer::Reply(Reply::Status(report)) => Ok(*report),
            _ => Err(unexpected()),
        }
    }
}

fn node_of(chain: &Chain) -> Option<u32> {
    chain.node().or_else(kvrack_memory::current_node)
}

impl Drop for Client {
    fn drop(&mut self) {
        self.0.close();
    }
}

#[async_trait]
impl Service for Client {
    async fn lookup(&self, chain: &Chain) -> Box<dyn Leased> {
        self.lease(Request::Lookup { node: node_of(chain) }, chain).await
    }

    async fn claim(&self, part: &Chain, chunks: Range<usize>, claim: Claim) -> Box<dyn Leased> {
        let Claim { is_use, is_uncounted, skips_shared_tiers } = claim;
        let node = node_of(part);
        self.lease(Request::Claim { chunks, is_use, is_uncounted, skips_shared_tiers, node }, part)
            .await
    }

    fn store(
        &self,
        part: &Chain,
        chunks: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>> {
        // The server's other reasons to refuse come back from `finish`.
        if let Some(pool) = self.0.current()?.and_then(|connection| connection.pool_bytes())
            && chunk_bytes as u64 > pool
        {
            return Err(Error::input(format!(
                "a chunk of {chunk_bytes} bytes does not fit the pool of {}; raise the server's \
                 pool.staging",
                show_size(pool)
            )));
        }
        let request = Request::Store { chunks, chunk_bytes, wait, node: node_of(part) };
        Ok(Box::new(ClientPut::new(self.0.clone(), request, part.clone())))
    }

    async fn flush(&self) -> Result<()> {
        let connection = self.0.connection().await?;
        let epoch = connection.welcome.epoch;
        let flush = async {
            Exchange::open(connection, &Request::Flush {}, None)?.answer(LONG).await.map(drop)
        };
        self.0.unflushed.settle(epoch, flush).await
    }

    async fn clear(&self, scope: Scope, shared: bool) -> Result<Cleared> {
        match self.open(&Request::Clear { scope, shared }).await?.answer(LONG).await? {
            Answer::Reply(Reply::Done { chunks, notes }) => {
                Ok(Cleared { chunks: chunks.unwrap_or(0), notes })
            }
            _ => Err(unexpected()),
        }
    }

    async fn resize(&self, tier: &str, capacity: u64, max_wait: Duration) -> Result<Resized> {
        let request =
            Request::Resize { tier: tier.into(), capacity, patience_ms: millis(max_wait) };
        match self.open(&request).await?.answer(max_wait.saturating_add(LONG)).await? {
            Answer::Reply(Reply::Resized(resized)) => Ok(resized),
            _ => Err(unexpected()),
        }
    }

    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>> {
        let mut exchange = self.open(&Request::Verify {}).await?;
        loop {
            match exchange.answer(LONG).await? {
                Answer::Reply(Reply::Progress { done, total }) => progress(done, total),
                Answer::Reply(Reply::Verified { tiers }) => return Ok(tiers),
                _ => return Err(unexpected()),
            }
        }
    }

    async fn pin(&self, chain: &Chain, time: Option<Duration>) -> Result<PinStatus> {
        match self.control(Request::Pin { for_ms: time.map(millis) }, Some(chain)).await? {
            Reply::Pinned(pin) => Ok(pin),
            _ => Err(unexpected()),
        }
    }

    async fn unpin(&self, id: &str) -> Result<bool> {
        match self.control(Request::Unpin { id: id.into() }, None).await? {
            Reply::Unpinned { was_pinned } => Ok(was_pinned),
            _ => Err(unexpected()),
        }
    }

    async fn prefetch(&self, chain: &Chain) -> Result<usize> {
        match self.control(Request::Prefetch {}, Some(chain)).await? {
            Reply::Prefetched { chunks } => Ok(chunks),
            _ => Err(unexpected()),
        }
    }

    async fn explain(&self, chain: &Chain) -> Result<Explanation> {
        match self.control(Request::Explain {}, Some(chain)).await? {
            Reply::Explained(explanation) => Ok(explanation),
            _ => Err(unexpected()),
        }
    }

    async fn namespaces(&self, model: &str) -> Result<Vec<Fields>> {
        match self.control(Request::Namespaces { model: model.into() }, None).await? {
            Reply::Namespaces { fields } => Ok(fields),
            _ => Err(unexpected()),
        }
    }

    async fn status(&self) -> Result<Status> {
        Ok(self.report().await?.status)
    }

    async fn generation(&self, chain: &Chain) -> Option<Generation> {
        let (answer, exchange) = self.ask(Request::Generation {}, &chain.prefix(0)).await?;
        let Answer::Reply(Reply::Generation { cleared }) = answer else { return None };
        Some(Generation { epoch: exchange.connection.welcome.epoch, cleared })
    }

    fn complete(&self, request: Completion) {
        let Completion { key, prompt_tokens, output_tokens, .. } = request;
        if let Ok(Some(connection)) = self.0.current() {
            let request = Request::Completed { prompt_tokens, output_tokens };
            let _ = connection.outbox.send_with(NO_EXCHANGE, &request, key.as_bytes(), None);
        }
    }

    fn count_loaded(&self, owner: Option<Owner>, tokens: u64) {
        if let Ok(Some(connection)) = self.0.current() {
            connection.outbox.send(NO_EXCHANGE, &Request::Loaded { tokens, owner });
        }
    }

    async fn segments(&self, chunk_bytes: usize) -> Vec<Segment> {
        let Ok(mut exchange) = self.open(&Request::Segments { chunk_bytes }).await else {
            return Vec::new();
        };
        // An older server refuses, and sends each segment with the first grant in it.
        let _ = exchange.answer(LONG).await;
        exchange.connection.segments()
    }

    async fn close(&self) -> Result<()> {
        // Once this is answered, the server has seen every commit.
        if let Ok(Some(_)) = self.0.current() {
            let _ = self.order(Request::Ping {}, PROMPT).await;
        }
        self.0.close();
        Ok(())
    }
}
