//! Answers one client's requests, and keeps what its open exchanges hold.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock},
    task::{Context, Waker},
    time::Duration,
};

use kvrack_backend::{Completion, Error, ErrorKind, Key, Result};
use kvrack_manager::{
    Lease,
    service::{self, Claim, Feed, Source, decode},
};
use tokio::{
    sync::Mutex,
    task::{JoinHandle, coop::unconstrained},
};

use super::{
    Host,
    account::{Account, Memory},
    saved::SavedConnection,
    transfer::Transfer,
};
use crate::protocol::{Message, Outbox, Reply, Request};

/// A verify reports about this many times.
const PROGRESS_STEPS: u64 = 1000;

/// What the work for a client needs.
pub(super) struct Client {
    pub(super) host: Arc<Host>,
    pub(super) number: u64,
    pub(super) account: Arc<Account>,
    pub(super) outbox: Arc<Outbox>,
}

pub(super) struct Exchanges {
    client: Arc<Client>,
    leases: HashMap<u64, Arc<OnceLock<Arc<Lease>>>>,
    /// The lock is fair, so the requests to one transfer take effect in the order that they came.
    transfers: HashMap<u64, Arc<Mutex<Transfer>>>,
    feeds: HashMap<u64, Arc<Mutex<Feed>>>,
    /// The feeds that were open on an earlier manager, whose events this one does not continue.
    ended_feeds: Vec<u64>,
    /// The work that had to wait, for an exchange's end to cancel.
    tasks: HashMap<u64, Vec<Task>>,
    /// The same for work that goes on whether or not the client stays to hear of it.
    lasting: Vec<Task>,
    /// What the request that is being handled has started, and whether that is lasting.
    started: Option<(JoinHandle<()>, bool)>,
    requests: u64,
}

/// A request that has had to wait. If the session is paused meanwhile, it is made again.
struct Task {
    work: JoinHandle<()>,
    /// Its place among the session's requests.
    turn: u64,
    frame: Vec<u8>,
}

impl Exchanges {
    pub(super) fn new(client: Arc<Client>) -> Self {
        let (leases, transfers, feeds, ended_feeds) = Default::default();
        let (tasks, lasting, started, requests) = Default::default();
        Self { client, leases, transfers, feeds, ended_feeds, tasks, lasting, started, requests }
    }

    /// Stops all work, and gives what is open. The caller holds [`Host::stores`], so no request that
    /// has begun to change a store is among those that it stops.
    pub(super) async fn save(mut self) -> SavedConnection {
        let tasks = self.tasks.drain().flat_map(|(_, tasks)| tasks);
        let mut tasks: Vec<_> = tasks.chain(self.lasting.drain(..)).collect();
        tasks.sort_unstable_by_key(|task| task.turn);
        tasks.iter().rev().for_each(|task| task.work.abort());
        let mut saved = SavedConnection::default();
        for Task { work, frame, .. } in tasks {
            // A task answers in its last poll, so one that was cancelled has not.
            if work.await.is_err_and(|error| error.is_cancelled()) {
                saved.unread.extend(frame);
            }
        }
        for (id, transfer) in &self.transfers {
            // The commits that wait for this lock come first.
            saved.transfers.extend(transfer.lock().await.save().map(|it| (*id, it)));
        }
        let leases = self.leases.iter().filter_map(|(id, place)| Some((*id, place.get()?)));
        saved.leases.extend(leases.filter_map(|(id, it)| Some((id, service::save_lease(it)?))));
        saved.feeds.extend(self.feeds.keys().chain(&self.ended_feeds));
        saved
    }

    /// Undoes [`save`](Self::save), but for the requests that have to be made again.
    pub(super) fn resume(client: Arc<Client>, saved: &mut SavedConnection) -> Self {
        let mut exchanges = Self::new(client.clone());
        exchanges.ended_feeds.append(&mut saved.feeds);
        let Some(manager) = service::of(&client.host.manager).restart() else { return exchanges };
        for (id, lease) in &saved.leases {
            let lease = service::resume_lease(manager, lease).ok();
            exchanges.leases.extend(lease.map(|it| (*id, Arc::new(Arc::new(it).into()))));
        }
        for (id, transfer) in saved.transfers.drain(..) {
            exchanges.open(id, Transfer::resume(manager, transfer));
        }
        exchanges
    }

    /// Never waits, so no request is held up by an earlier one.
    pub(super) fn handle(&mut self, message: Message<Request>) {
        let (id, (request, frame, tail)) = (message.id, message.into_parts());
        if let Err(error) = request.and_then(|it| self.try_handle(id, it, &frame[tail..])) {
            self.client.outbox.send(id, &Reply::from(error));
        }
        if let Some((work, is_lasting)) = self.started.take() {
            self.requests += 1;
            let tasks =
                if is_lasting { &mut self.lasting } else { self.tasks.entry(id).or_default() };
            tasks.retain(|task| !task.work.is_finished());
            tasks.push(Task { work, turn: self.requests, frame });
        }
    }

    pub(super) fn pause_idle_loads(&self) {
        let unlocked = self.transfers.values().filter_map(|transfer| transfer.try_lock().ok());
        unlocked.for_each(|mut transfer| transfer.pause_if_idle());
    }

    fn try_handle(&mut self, id: u64, request: Request, tail: &[u8]) -> Result<()> {
        let client = self.client.clone();
        let (manager, max_wait) = (client.host.manager.clone(), client.host.max_wait);
        let done = |()| Reply::DONE;
        match request {
            Request::Ping {} => client.outbox.send(id, &Reply::DONE),
            Request::Lookup { node } => {
                let chain = decode(tail)?.near(node);
                client.host.recorder.iter().for_each(|recorder| recorder.note(&chain));
                self.lease(id, async move {
                    let lease = manager.lookup(&chain).await;
                    (service::sources(&lease), lease)
                });
            }
            Request::Claim { chunks, is_use, is_uncounted, skips_shared_tiers, node } => {
                let (part, claim) =
                    (decode(tail)?.near(node), Claim { is_use, is_uncounted, skips_shared_tiers });
                self.lease(id, async move {
                    (Vec::new(), service::claim(&manager, &part, chunks, claim).await)
                });
            }
            Request::Load { lease, chunks } => self.open(id, self.load(lease, chunks)),
            Request::Store { chunks, chunk_bytes, wait, node } => {
                let begin = |part| manager.store(&part, chunks.clone(), chunk_bytes, wait);
                let store = decode(tail).map(|part| part.near(node)).and_then(begin);
                self.open(
                    id,
                    store.map(|it| Transfer::store(it, chunks, chunk_bytes, wait, max_wait)),
                );
            }
            Request::Next { ahead, in_flight } => {
                self.answer(id, next(client, self.transfer(id)?, ahead, in_flight));
            }
            Request::Segments { chunk_bytes } => self.answer(id, async move {
                client.host.pool.grow_ahead(chunk_bytes).await;
                client.account.send_segments(&client.host.pool, &client.outbox);
                Ok(Reply::DONE)
            }),
            Request::Commit { grant } => self.commit(id, grant),
            Request::Release { grant } => drop(client.account.take_back(grant)),
            Request::Finish {} => {
                let transfer = self.transfer(id)?;
                self.answer(id, async move {
                    Ok(Reply::Accepted { chunks: transfer.lock().await.finish().await? })
                });
            }
            Request::Flush {} => {
                let flush = async move { client.host.flush(&client.account).await.map(done) };
                self.answer_with_stores(id, flush);
            }
            Request::Clear { scope, shared } => {
                // It must reach the disk, whether or not the client stays to hear of it.
                let clear = async move {
                    let cleared = service::of(&manager).clear(scope, shared).await;
                    let service::Cleared { chunks, notes } = cleared
                        .inspect_err(|error| tracing::warn!("a clear has failed: {error}"))?;
                    Ok(Reply::Done { chunks: Some(chunks), notes })
                };
                let clear = with_stores(client.host.clone(), clear);
                self.started = start(reply(client, id, clear)).map(|work| (work, true));
            }
            Request::Resize { tier, capacity, patience_ms } => {
                self.answer_with_stores(id, async move {
                    let resized =
                        manager.resize(&tier, capacity, Duration::from_millis(patience_ms));
                    let resized = resized.await?;
                    // The client's next store must find the new capacity.
                    client.account.follow_pool(&client.host.pool, &client.outbox);
                    Ok(Reply::Resized(resized))
                })
            }
            Request::Verify {} => self.answer_with_stores(id, verify(client, id)),
            Request::Pin { for_ms } => {
                let (chain, time) = (decode(tail)?, for_ms.map(Duration::from_millis));
                self.answer_with_stores(id, async move {
                    manager.pin(&chain, time).await.map(Reply::Pinned)
                });
            }
            Request::Unpin { id: pin } => self.answer_with_stores(id, async move {
                Ok(Reply::Unpinned { was_pinned: service::of(&manager).unpin(&pin).await? })
            }),
            Request::Prefetch {} => {
                let chain = decode(tail)?;
                self.answer_with_stores(id, async move {
                    Ok(Reply::Prefetched { chunks: manager.prefetch(&chain).await? })
                });
            }
            Request::Explain {} => {
                let chain = decode(tail)?;
                self.answer_with_stores(id, async move {
                    manager.explain(&chain).await.map(Reply::Explained)
                });
            }
            Request::Namespaces { model } => self.answer(id, async move {
                Ok(Reply::Namespaces { fields: service::of(&manager).namespaces(&model).await? })
            }),
            Request::Status {} => self.answer(id, async move {
                Ok(Reply::Status(client.host.report(Some(client.number)).await?.into()))
            }),
            Request::Events { snapshot } => {
                let feed = self.feed(id, snapshot)?;
                self.answer(id, async move {
                    let mut feed = feed.lock().await;
                    client.outbox.room().await;
                    Ok(Reply::Events { events: feed.next().await? })
                });
            }
            Request::Generation {} => {
                let chain = decode(tail)?;
                self.answer(id, async move {
                    let generation = service::of(&manager).generation(&chain).await;
                    Ok(generation
                        .map_or(Reply::DONE, |it| Reply::Generation { cleared: it.cleared }))
                });
            }
            Request::GiveWay {} if client.host.about.started_by_engine => {
                client.outbox.send(id, &Reply::DONE);
                client.host.displaced.notify_one();
            }
            Request::GiveWay {} => {
                return Err(Error::input("only a server that an engine has started gives way"));
            }
            Request::Loaded { tokens, owner } => service::of(&manager).count_loaded(owner, tokens),
            Request::Completed { prompt_tokens, output_tokens } => {
                let key = tail.try_into().map_err(|_| Error::input("a key has 32 bytes"))?;
                let request = Completion::new(Key::new(key), prompt_tokens, output_tokens);
                service::of(&manager).complete(request);
            }
            Request::End {} => self.end(id),
            Request::Describe { fields } => {
                client.account.describe(&fields);
                service::of(&manager).describe(&fields);
            }
            Request::Unmapped { segment } => client.account.forget_segment(segment),
            Request::Hello { .. } | Request::Goodbye {} => {
                return Err(Error::input("a greeting came in the middle of a session"));
            }
        }
        Ok(())
    }

    fn answer(&mut self, id: u64, work: impl Future<Output = Result<Reply>> + Send + 'static) {
        self.started = start(reply(self.client.clone(), id, work)).map(|work| (work, false));
    }

    fn answer_with_stores(
        &mut self,
        id: u64,
        work: impl Future<Output = Result<Reply>> + Send + 'static,
    ) {
        self.answer(id, with_stores(self.client.host.clone(), work));
    }

    fn lease(
        &mut self,
        id: u64,
        lease: impl Future<Output = (Vec<Source>, Lease)> + Send + 'static,
    ) {
        let place = Arc::new(OnceLock::new());
        self.leases.insert(id, place.clone());
        self.count_leases();
        self.answer(id, async move {
            let (sources, lease) = lease.await;
            Ok(Reply::Leased { chunks: place.get_or_init(|| lease.into()).chunks(), sources })
        });
    }

    fn load(&self, lease: u64, chunks: Range<usize>) -> Result<Transfer> {
        let held = self.leases.get(&lease).and_then(|place| place.get());
        let lease = held.ok_or_else(|| Error::input(format!("there is no lease {lease}")))?;
        Ok(Transfer::load(lease.clone(), chunks, self.client.host.max_wait))
    }

    fn open(&mut self, id: u64, transfer: Result<Transfer>) {
        self.transfers.insert(id, Arc::new(transfer.unwrap_or_else(Transfer::refused).into()));
    }

    fn transfer(&self, id: u64) -> Result<Arc<Mutex<Transfer>>> {
        let transfer = self.transfers.get(&id).cloned();
        transfer.ok_or_else(|| Error::input(format!("there is no load or store {id}")))
    }

    fn feed(&mut self, id: u64, snapshot: bool) -> Result<Arc<Mutex<Feed>>> {
        if let Some(feed) = self.feeds.get(&id) {
            return Ok(feed.clone());
        } else if self.ended_feeds.contains(&id) {
            let message = "the server has been reloaded or replaced; follow its events again";
            return Err(Error::new(ErrorKind::Io, message));
        }
        let feed = service::of(&self.client.host.manager).follow(snapshot);
        let feed = feed.ok_or_else(|| Error::input("this server has no events"))?;
        Ok(self.feeds.entry(id).or_insert(Arc::new(feed.into())).clone())
    }

    fn commit(&self, id: u64, grant: u64) {
        if let (Some(Memory::Slot(slot)), Ok(transfer)) =
            (self.client.account.take_back(grant), self.transfer(id))
        {
            start(async move { transfer.lock().await.commit(slot) });
        }
    }

    fn end(&mut self, id: u64) {
        self.tasks.remove(&id).iter().flatten().for_each(|task| task.work.abort());
        self.ended_feeds.retain(|feed| *feed != id);
        self.transfers.remove(&id);
        self.feeds.remove(&id);
        if self.leases.remove(&id).is_some() {
            self.count_leases();
        }
    }

    fn count_leases(&self) {
        self.client.account.update(|status| status.leases = self.leases.len() as u64);
    }
}

impl Drop for Exchanges {
    fn drop(&mut self) {
        self.tasks.values().flatten().for_each(|task| task.work.abort());
    }
}

/// Does `work` here and now, up to its first wait, and the rest in a task. Most requests never
/// wait, and so cost no hop to another thread and keep their order.
fn start(work: impl Future<Output = ()> + Send + 'static) -> Option<JoinHandle<()>> {
    let mut work = Box::pin(work);
    let first =
        std::pin::pin!(unconstrained(&mut work)).poll(&mut Context::from_waker(Waker::noop()));
    first.is_pending().then(|| tokio::spawn(work))
}

/// Does `work` once no reload or take-over has the stores closed, and keeps the next one waiting.
async fn with_stores<T>(host: Arc<Host>, work: impl Future<Output = T>) -> T {
    let _open = host.stores.read().await;
    work.await
}

async fn reply(client: Arc<Client>, id: u64, work: impl Future<Output = Result<Reply>>) {
    let reply = work.await.unwrap_or_else(Reply::from);
    client.outbox.send(id, &reply);
}

async fn next(
    client: Arc<Client>,
    transfer: Arc<Mutex<Transfer>>,
    ahead: bool,
    in_flight: usize,
) -> Result<Reply> {
    let Client { host, account, outbox, .. } = &*client;
    let mut transfer = transfer.lock().await;
    let batch = transfer.batch(&account.budget, ahead, in_flight).await;
    let (wanted, batch) = (batch.len(), batch.into_iter());
    let grants: Vec<_> = batch.map_while(|each| account.grant(each, &host.pool, outbox)).collect();
    if grants.len() < wanted {
        transfer.abandon();
    }
    Ok(Reply::Granted { grants, last: transfer.is_over() })
}

async fn verify(client: Arc<Client>, id: u64) -> Result<Reply> {
    let (outbox, mut due) = (&client.outbox, 0);
    let progress = |done, total| {
        if done >= due || done == total {
            due = done + total / PROGRESS_STEPS;
            outbox.send(id, &Reply::Progress { done, total });
        }
    };
    Ok(Reply::Verified { tiers: client.host.manager.verify(progress).await? })
}
