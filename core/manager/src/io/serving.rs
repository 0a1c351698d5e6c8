//! Serves this host's own tiers to its peers.
//!
//! This host's engines come first. What is lent at one time is bounded, and a peer's read never
//! makes room in the pool, evicts or promotes. It is never passed on to a shared tier.

use std::sync::{Arc, Weak};

use kvrack_backend::{
    ChunkId, Header, Key, Read, Record, Result, async_trait,
    peers::{Guard, Holding, Host},
};
use kvrack_chunk::{Chain, Chunk};
use kvrack_index::RankId;
use kvrack_lock::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::{
    erase::mark,
    marks::save_marks,
    reader::read_all,
    repair::{copy_down, renew},
    upload::{encode, spare_buffer},
};
use crate::{
    hub::Hub,
    marks::Marks,
    state::{BATCH, State, closed},
};

/// The unit of a [`Budget`].
const PAGE: usize = 4096;

pub(crate) struct Serving {
    /// The hub owns the tier, which owns this.
    hub: Weak<Hub>,
    tier: usize,
    /// For chunks that are leased in RAM.
    leases: Budget,
    /// For chunks that take a buffer, since they are read or encoded.
    buffers: Budget,
    /// The marks that were last asked for, and the fleet's part of them as JSON.
    clears: Mutex<(Weak<Marks>, Arc<[u8]>)>,
}

/// Bytes that are given out in the order in which they are asked for.
struct Budget {
    pages: u32,
    free: Arc<Semaphore>,
}

/// Keeps a chunk from eviction while a peer reads it.
struct Loan {
    hub: Arc<Hub>,
    chunk: ChunkId,
    _permit: OwnedSemaphorePermit,
}

impl Serving {
    pub(crate) fn new(hub: &Arc<Hub>, tier: usize) -> Self {
        let in_ram: u64 = hub.tiers.iter().filter(|it| it.is_ram()).map(|it| it.capacity()).sum();
        let (leases, buffers) =
            (Budget::new((in_ram / 8).min(8 * hub.window)), Budget::new(hub.window / 2));
        Self { hub: Arc::downgrade(hub), tier, leases, buffers, clears: Mutex::default() }
    }

    /// Waits a moment for the budget, and leases a rank in the tier that is to serve it.
    async fn lease(&self, hub: &Arc<Hub>, key: &Key) -> Option<(Loan, RankId, usize)> {
        let find = |state: &State| {
            let id = state.index.entries().find(key)?;
            Some((id, state.local_copy(id)?.0, state.index.entries().rank(id).bytes()))
        };
        let (_, from, len) = find(&hub.state.lock())?;
        let is_in_place = hub.tiers[from].is_ram() && hub.tiers[self.tier].codec.is_plain();
        let permit = if is_in_place { &self.leases } else { &self.buffers }.take(len);
        let permit = timeout(hub.tiers[self.tier].timeout / 20, permit).await.ok()??;
        let mut state = hub.state.lock();
        // A chunk that RAM has lost meanwhile is asked for again, and then waits for the other budget.
        let (id, from, _) =
            find(&state).filter(|(_, now, _)| !is_in_place || hub.tiers[*now].is_ram())?;
        state.index.add_lease(id.chunk);
        Some((Loan { hub: hub.clone(), chunk: id.chunk, _permit: permit }, id, from))
    }
}

#[async_trait]
impl Host for Serving {
    fn describe(&self, keys: &[Key]) -> Vec<Option<Holding>> {
        let Some(hub) = self.hub.upgrade() else { return vec![None; keys.len()] };
        let mut holdings = Vec::with_capacity(keys.len());
        for batch in keys.chunks(4 * BATCH) {
            let state = hub.state.lock();
            holdings.extend(batch.iter().map(|key| {
                let id = state.index.entries().find(key)?;
                let header = Header::new(&state.local_copy(id)?.1.to_be_bytes()).ok()?;
                Some(Holding { header, len: state.index.entries().rank(id).bytes() })
            }));
        }
        holdings
    }

    async fn lend(&self, key: Key) -> Option<(Record, Guard)> {
        let hub = self.hub.upgrade()?;
        let (loan, id, from) = self.lease(&hub, &key).await?;
        let chunk = fetch(&hub, from, id, key).await?;
        if hub.state.lock().is_void(chunk.meta.owner, chunk.meta.origin) {
            return None;
        }
        Some((encode(hub, self.tier, vec![chunk]).await.ok()?.pop()?, Box::new(loan)))
    }

    fn note_use(&self, chain: &[Key], used: &[Key]) {
        let Some(hub) = self.hub.upgrade() else { return };
        let mut state = hub.state.lock();
        if !state.is_closed {
            let used = state.index.note_use(chain, used);
            let unread = state.repair(&used);
            renew(&hub, &mut state, &used);
            copy_down(&hub, unread);
        }
    }

    fn list(&self, position: u32) -> (Vec<Key>, Option<u32>) {
        let Some(hub) = self.hub.upgrade() else { return (Vec::new(), None) };
        // A tier that is being scanned or is bypassed will serve them later.
        let (own, state) = (hub.tiers_where(|tier| !tier.is_shared()), hub.state.lock());
        let entries = state.index.entries();
        let end = entries.end().min(position.saturating_add(4 * BATCH as u32));
        let ids = (position..end).flat_map(|chunk| {
            entries.rank_ids(ChunkId(chunk)).find(|id| entries.rank(*id).holders().meets(own))
        });
        (ids.filter_map(|id| entries.key(id)).collect(), (end < entries.end()).then_some(end))
    }

    fn clears(&self) -> Arc<[u8]> {
        let marks = self.hub.upgrade().map(|hub| hub.marks());
        let mut known = self.clears.lock();
        if let Some(marks) = marks.filter(|marks| !known.0.ptr_eq(&Arc::downgrade(marks)))
            && let Ok(json) = Marks::of_fleet(marks.fleet.clone()).to_json()
        {
            *known = (Arc::downgrade(&marks), json.into());
        }
        known.1.clone()
    }

    async fn merge_clears(&self, list: &[u8]) -> Result<()> {
        let (hub, theirs) = (self.hub.upgrade().ok_or_else(closed)?, Marks::from_json(list)?);
        let Some(chunks) = mark(&hub, |marks| marks.fleet.merge(&theirs.fleet, true)).await? else {
            return Ok(());
        };
        if chunks > 0 {
            tracing::info!(chunks, "dropped what a peer has cleared");
        }
        if let Err(error) = save_marks(&hub).await {
            tracing::warn!("{error}");
        }
        Ok(())
    }
}

async fn fetch(hub: &Arc<Hub>, from: usize, id: RankId, key: Key) -> Option<Arc<Chunk>> {
    let len = {
        let state = hub.state.lock();
        if hub.tiers[from].is_ram() {
            return state.cached_in(from, id);
        } else if let Some(chunk) = state.traffic[from].queue.unwritten(&key) {
            return Some(chunk.clone()).filter(|chunk| !chunk.is_on_device());
        }
        state.index.entries().rank(id).bytes()
    };
    read_all(hub, from, vec![Read { key, into: spare_buffer(hub, len) }]).await.pop()?.ok()?
}

/// Tells the peers which of their chunks a lookup of `chain` has `used`.
pub(crate) fn report_use(state: &State, chain: &Chain, used: &[ChunkId]) {
    let Some((tier, peers)) =
        state.index.peers.and_then(|it| Some((it, state.tiers[it].backend.peers()?)))
    else {
        return;
    };
    let (entries, rank) = (state.index.entries(), chain.shard().rank);
    let theirs = used.iter().filter(|chunk| entries.holders(**chunk).contains(tier));
    let keys: Vec<_> = theirs.filter_map(|&chunk| entries.key(RankId { chunk, rank })).collect();
    if !keys.is_empty() {
        peers.report_use(chain.keys(), &keys);
    }
}

impl Budget {
    fn new(bytes: u64) -> Self {
        let pages = (bytes / PAGE as u64).clamp(1, u32::MAX.into()) as u32;
        Self { pages, free: Semaphore::new(pages as usize).into() }
    }

    /// A chunk that is larger than the whole budget takes all of it.
    async fn take(&self, len: usize) -> Option<OwnedSemaphorePermit> {
        self.free.clone().acquire_many_owned(self.pages.min(len.div_ceil(PAGE) as u32)).await.ok()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.hub.state.lock().index.end_lease(self.chunk);
        self.hub.released.notify_waiters();
    }
}
