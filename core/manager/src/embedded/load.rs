//! The way out: chunks in order, read ahead through a bounded window, and promoted as they pass.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Change, Key, Location, Reason, async_trait};
use kvrack_chunk::{Chain, Chunk, Generation, Origin, Staging, Stored, is_transient};
use kvrack_config::WriteMode;
use kvrack_index::{RankState, TierSet};
use kvrack_policy::Offer;
use tokio::time::timeout;

use crate::{
    expiry,
    hub::Hub,
    io::{self, Need, ReadBatch},
    placement::Cause,
    service::Loading,
    state::State,
    tier::{CALL_BYTES, PendingRead, Tier},
};

/// The most chunks in the window, which bounds one hold of the lock.
const MAX_AHEAD: usize = 512;

/// What was asked for, and when.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) hub: Arc<Hub>,
    pub(super) chain: Chain,
    /// A clear after this voids it. A chunk that it copies from memory to a tier has this stamp,
    /// and keeps its own generation.
    pub(super) origin: Origin,
    /// What each chunk that is loaded adds to the count of loaded tokens.
    pub(super) counted_tokens: u64,
    /// Whether nobody wants the bytes yet. Its chunks then count as no hits, and RAM takes them as
    /// it takes those of a handover.
    pub(super) is_prefetch: bool,
}

/// Where a chunk in the window comes from.
enum Source {
    Memory { tier: usize, payload: Buffer, generation: Generation },
    Read(Arc<PendingRead>),
}

/// Why the window cannot take the next chunk.
enum Obstacle {
    /// No tier can serve it.
    Gone,
    /// It has to be read, and has no buffer of this length yet.
    NoBuffer(usize),
    /// It lies in a device's memory until its write has ended.
    OnDevice,
}

pub(super) struct ChainLoad {
    request: Request,
    /// The chunks that have not been given out. The first of them are in the window.
    rest: Range<usize>,
    window: VecDeque<(Source, usize)>,
    window_bytes: u64,
    /// The tiers that have failed to give the first chunk of `rest`.
    failed: TierSet,
    staging: Option<Arc<dyn Staging>>,
    /// The tiers whose records it takes in place. There are none unless it borrows.
    lenders: TierSet,
    /// The NUMA node for what it reads.
    node: Option<u32>,
}

#[async_trait]
impl Loading for ChainLoad {
    async fn next(&mut self) -> Option<Buffer> {
        let payload = self.fetch_first().await;
        if payload.is_none() && !self.rest.is_empty() {
            // The rest is about to be computed and stored. A shared tier may have lost that too,
            // and would not get it if the index went on saying otherwise.
            let Request { hub, chain, .. } = &self.request;
            for tier in hub.tiers_where(Tier::is_shared).iter() {
                let mut state = hub.state.lock();
                chain.keys()[self.rest.start..]
                    .iter()
                    .for_each(|key| expiry::mark_stale(&mut state, tier, key));
            }
            self.rest.start = self.rest.end;
            self.empty_window();
        }
        payload
    }

    fn try_next(&mut self) -> Option<Buffer> {
        self.fill_window(None);
        self.deliver()
    }

    async fn next_ahead(&mut self, _in_flight: usize) -> Option<Buffer> {
        self.fill_window(None);
        if let (Source::Read(read), _) = self.window.front()? {
            io::wait_for(&self.request.hub, read).await;
        }
        self.try_next()
    }

    fn stage(&mut self, staging: Arc<dyn Staging>) {
        self.staging = Some(staging);
    }
}

impl ChainLoad {
    pub(super) fn new(request: Request, rest: Range<usize>, lenders: TierSet) -> Self {
        let (window, window_bytes, failed, staging) = Default::default();
        let node = request.chain.node().or_else(kvrack_memory::current_node);
        Self { request, rest, window, window_bytes, failed, staging, lenders, node }
    }

    async fn fetch_first(&mut self) -> Option<Buffer> {
        let (hub, mut spare) = (self.request.hub.clone(), None);
        while !self.rest.is_empty() {
            let progress = hub.progress.notified();
            let obstacle = self.fill_window(spare.take());
            let Some((source, _)) = self.window.front() else {
                match obstacle? {
                    // Only the first chunk waits for memory, so loads cannot starve one another.
                    Obstacle::NoBuffer(len) => {
                        spare = Some(io::reserve_near(&hub, len, Need::Load, self.node).await?)
                    }
                    Obstacle::OnDevice => timeout(hub.longest_timeout(), progress).await.ok()?,
                    Obstacle::Gone => return None,
                }
                continue;
            };
            if let Source::Read(read) = source
                && io::wait_for(&hub, read).await.is_none()
            {
                self.failed.insert(read.tier);
                self.empty_window();
                continue;
            }
            return self.deliver();
        }
        None
    }

    fn empty_window(&mut self) {
        self.window.clear();
        self.window_bytes = 0;
    }

    /// Starts reads, once the window has room for a batch of them.
    fn fill_window(&mut self, mut spare: Option<BufferMut>) -> Option<Obstacle> {
        let hub = &self.request.hub;
        let unplanned = self.rest.start + self.window.len()..self.rest.end;
        let batch_bytes = (hub.window / 2).min(CALL_BYTES as u64);
        let is_full =
            self.window_bytes + batch_bytes > hub.window || self.window.len() > MAX_AHEAD / 2;
        if is_full || unplanned.is_empty() {
            return None;
        }
        let (mut state, mut batch) = (hub.state.lock(), ReadBatch::new(hub));
        for key in &self.request.chain.keys()[unplanned] {
            if self.window_bytes >= hub.window || self.window.len() >= MAX_AHEAD {
                break;
            }
            let rank = state.index.entries().get(key);
            match self.locate(&mut state, *key, rank, &mut spare, &mut batch) {
                Ok(source) => {
                    self.window_bytes += rank.bytes() as u64;
                    self.window.push_back((source, rank.bytes()));
                }
                Err(obstacle) => return Some(obstacle),
            }
        }
        None
    }

    /// Finds a chunk in memory, joins a read of it, or starts one.
    fn locate(
        &self,
        state: &mut State,
        key: Key,
        rank: RankState,
        spare: &mut Option<BufferMut>,
        batch: &mut ReadBatch<'_>,
    ) -> Result<Source, Obstacle> {
        let (hub, is_first, len) = (&self.request.hub, self.window.is_empty(), rank.bytes());
        let failed = if is_first { self.failed } else { TierSet::NONE };
        let usable = (rank.holders() & state.responsive()) - failed;
        // A record that was compressed under an earlier config has to be decoded in the pool.
        let is_as_stored = |state: &State, tier| state.stored(tier, &key) == Stored::default();
        let lenders = (usable & self.lenders).filter(|tier| is_as_stored(state, tier));
        // A loan needs no copy, so it comes before even a faster tier.
        for tier in lenders.iter().chain((usable - lenders).iter()) {
            if hub.tiers[tier].is_ram() {
                match hub.tiers[tier].backend.peek(&key) {
                    Some(payload) => {
                        let generation = state.generation_in_ram(&key);
                        return Ok(Source::Memory { tier, payload, generation });
                    }
                    None => state.discard(tier, &key, Reason::Missing),
                }
                continue;
            }
            if let Some(chunk) = state.unwritten(&key) {
                let (payload, generation) = (chunk.payload.clone(), chunk.meta.origin.generation);
                let source = Source::Memory { tier, payload, generation };
                return if chunk.is_on_device() { Err(Obstacle::OnDevice) } else { Ok(source) };
            }
            let can_join = |read: &&Arc<PendingRead>| match (&read.staging, &self.staging) {
                (Some(theirs), ours) => ours.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, theirs)),
                (None, _) => !read.is_loan || self.lenders.contains(tier),
            };
            if let Some(read) = state.traffic[tier].reads.pending.get(&key).filter(can_join) {
                return Ok(Source::Read(read.clone()));
            }
            if lenders.contains(tier) {
                return Ok(Source::Read(batch.add(state, tier, key, None, None)));
            }
            let may_read = is_first || state.traffic[tier].reads.bytes < hub.window;
            let staging = self.staging.as_ref().filter(|_| {
                may_read
                    && hub.tiers[tier].info.takes_device_buffers
                    && is_as_stored(state, tier)
                    && !state.promoted_to(tier, rank).meets(state.writable())
            });
            let (into, staging) = match staging.and_then(|staging| staging.reserve(len)) {
                Some(into) => (Some(into), staging.cloned()),
                // Staging comes back as the chunks before this one are used.
                None if staging.is_some() && !is_first => (None, None),
                None => {
                    let spare = spare.take().filter(|buffer| buffer.len() == len);
                    (
                        spare.or_else(|| {
                            may_read.then(|| hub.pool.reserve_near(len, self.node).ok())?
                        }),
                        None,
                    )
                }
            };
            let into = into.ok_or(Obstacle::NoBuffer(len))?;
            return Ok(Source::Read(batch.add(state, tier, key, Some(into), staging)));
        }
        Err(Obstacle::Gone)
    }

    /// Gives out the first chunk of the window if it is there and sound, and counts the hit.
    fn deliver(&mut self) -> Option<Buffer> {
        let Request { hub, chain, origin, counted_tokens, is_prefetch } = &self.request;
        let (from, payload, generation, read) = match &self.window.front()?.0 {
            Source::Memory { tier, payload, generation } => {
                (*tier, payload.clone(), *generation, None)
            }
            Source::Read(read) => {
                let chunk = read.chunk.get()?.clone()?;
                (read.tier, chunk.payload.clone(), chunk.meta.origin.generation, Some(chunk))
            }
        };
        let (key, len) = (chain.keys()[self.rest.start], payload.len());
        let is_on_device = payload.location() != Location::Host;
        let mut state = hub.state.lock();
        if state.is_void(chain.namespace().owner, *origin) {
            return None;
        }
        if !is_prefetch {
            state.count_loaded(Some(chain.namespace().owner), *counted_tokens);
            let totals = &mut state.traffic[from].counters.totals;
            totals.hit_chunks += 1;
            totals.hit_bytes += len as u64;
            totals.direct_chunks += u64::from(is_on_device);
            state.emit(Change::Hit, from, key, len);
        }
        // Doing this on delivery, in the chain's order, lets each tier see a parent before its child.
        let may_stay = !is_on_device && !is_transient(&chain.namespace().root);
        if hub.tiers.len() > 1 && !self.lenders.contains(from) && may_stay {
            let rank = state.index.entries().get(&key);
            let wanted = state.wanted(Cause::Load { from }, rank, len);
            let chunk_of =
                |origin| Chunk::new(chain, self.rest.start, origin, payload.clone(), None);
            let in_memory = Origin { generation, ..*origin };
            if *is_prefetch {
                let ram = (state.ram() - rank.holders()).filter(|tier| hub.tiers[tier].fits(len));
                let chunk = chunk_of(read.map_or(in_memory, |chunk| chunk.meta.origin));
                let open = state.open_for(&key, len);
                state.put(&chunk, wanted | ram, open);
                hub.note_cached(&payload);
            } else if !wanted.is_empty() {
                promote(hub, &mut state, &read.unwrap_or_else(|| chunk_of(in_memory)), wanted);
                hub.note_cached(&payload);
            }
        }
        drop(state);
        self.window_bytes -= self.window.pop_front().map_or(0, |(_, len)| len as u64);
        self.rest.start += 1;
        self.failed = TierSet::NONE;
        Some(payload)
    }
}

/// Gives a loaded chunk to those `wanted` tiers that it costs nothing. A tier that writes on reuse
/// has only this chance, so it gets the chunk or counts a dropped write.
fn promote(hub: &Hub, state: &mut State, chunk: &Arc<Chunk>, wanted: TierSet) {
    let open = state.open_for(&chunk.meta.key, chunk.meta.len);
    let wanted = wanted - state.declined(wanted, &chunk.meta, Offer::Hit);
    let takers = wanted.filter(|tier| {
        // A promotion is not worth the loss of a chunk that RAM could not demote.
        let is_behind = (state.reached_by(TierSet::only(tier)) - open).meets(state.writable());
        hub.tiers[tier].write == WriteMode::OnReuse
            || (state.can_take(tier, &chunk.meta) && !is_behind)
    });
    state.put(chunk, takers, open);
}
