//! The way out: chunks in order, read ahead through a bounded window, and promoted as they pass.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Change, Key, Read, Reason, async_trait};
use tokio::time::timeout;

use super::{
    lease::Request,
    room::{self, Need},
};
use crate::{
    chunk::Chunk,
    service::{Loading, Staging},
    state::{State, TierSet},
    tier::{Batch, CALL_BYTES, Flight},
};

/// The most chunks in the window, which bounds one hold of the lock.
const MAX_AHEAD: usize = 512;

/// Where a chunk in the window comes from.
enum Source {
    Memory { tier: usize, payload: Buffer },
    Flight(Arc<Flight>),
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

pub(super) struct Load {
    request: Request,
    /// The chunks that have not been given out. The first of them are in the window.
    rest: Range<usize>,
    window: VecDeque<(Source, usize)>,
    window_bytes: u64,
    /// The tiers that have failed to give the first chunk of `rest`.
    failed: TierSet,
    /// The tiers that have turned a chunk away, and so have no use for those after it.
    full: TierSet,
    staging: Option<Arc<dyn Staging>>,
    /// The tiers whose records it takes in place. There are none unless it borrows.
    lenders: TierSet,
}

#[async_trait]
impl Loading for Load {
    async fn next(&mut self) -> Option<Buffer> {
        let payload = self.fetch_first().await;
        if payload.is_none() && !self.rest.is_empty() {
            // They are about to be computed and stored, which a stale entry would prevent.
            let Request { hub, chain, .. } = &self.request;
            hub.state.lock().doubt(&chain.keys()[self.rest.start..]);
            self.rest.start = self.rest.end;
            self.empty_window();
        }
        payload
    }

    fn try_next(&mut self) -> Option<Buffer> {
        self.fill_window(None);
        let (tier, chunk) = self.arrived()?;
        self.deliver(tier, &chunk)
    }

    async fn next_ahead(&mut self, _in_flight: usize) -> Option<Buffer> {
        self.fill_window(None);
        if let (Source::Flight(flight), _) = self.window.front()? {
            flight.chunk.wait().await;
        }
        self.try_next()
    }

    fn stage(&mut self, staging: Arc<dyn Staging>) {
        self.staging = Some(staging);
    }
}

impl Load {
    pub(super) fn new(request: Request, rest: Range<usize>, lenders: TierSet) -> Self {
        let (failed, full) = (TierSet::NONE, TierSet::NONE);
        Self {
            request,
            rest,
            window: VecDeque::new(),
            window_bytes: 0,
            failed,
            full,
            staging: None,
            lenders,
        }
    }

    /// The first chunk of the window and its tier, if it is there and sound.
    fn arrived(&self) -> Option<(usize, Arc<Chunk>)> {
        match &self.window.front()?.0 {
            Source::Flight(flight) => Some((flight.tier, flight.chunk.get()?.clone()?)),
            Source::Memory { tier, payload } => {
                let Request { chain, stamp, .. } = &self.request;
                Some((*tier, Chunk::new(chain, self.rest.start, *stamp, payload.clone(), None)))
            }
        }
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
                        spare = Some(room::reserve(&hub, len, Need::Load).await?)
                    }
                    Obstacle::OnDevice => timeout(hub.patience(), progress).await.ok()?,
                    Obstacle::Gone => return None,
                }
                continue;
            };
            if let Source::Flight(flight) = source
                && flight.chunk.wait().await.is_none()
            {
                self.failed.insert(flight.tier);
                self.empty_window();
                continue;
            }
            let (tier, chunk) = self.arrived()?;
            return self.deliver(tier, &chunk);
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
        let (mut state, mut batch) = (hub.state.lock(), Batch::new(hub));
        state.drop_all_overdue();
        for key in &self.request.chain.keys()[unplanned] {
            if self.window_bytes >= hub.window || self.window.len() >= MAX_AHEAD {
                break;
            }
            match self.locate(&mut state, *key, &mut spare, &mut batch) {
                Ok((source, len)) => {
                    self.window_bytes += len as u64;
                    self.window.push_back((source, len));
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
        spare: &mut Option<BufferMut>,
        batch: &mut Batch<'_>,
    ) -> Result<(Source, usize), Obstacle> {
        let (hub, is_first) = (&self.request.hub, self.window.is_empty());
        let failed = if is_first { self.failed } else { TierSet::NONE };
        let (holders, len) = state.index.find(&key).ok_or(Obstacle::Gone)?;
        let usable = (holders & state.ready) - failed;
        // A loan needs no copy, so it comes before even a faster tier.
        for tier in (usable & self.lenders).iter().chain((usable - self.lenders).iter()) {
            if let Some(chunk) = state.unwritten(&key) {
                let source = Source::Memory { tier, payload: chunk.payload.clone() };
                return if chunk.is_on_device() {
                    Err(Obstacle::OnDevice)
                } else {
                    Ok((source, len))
                };
            }
            if hub.tiers[tier].keeps_pool_buffers() {
                match hub.tiers[tier].backend.peek(&key) {
                    Some(payload) => return Ok((Source::Memory { tier, payload }, len)),
                    None => state.discard(tier, key, Reason::Missing),
                };
                continue;
            }
            let can_join = |flight: &&Arc<Flight>| match (&flight.staging, &self.staging) {
                (Some(theirs), ours) => ours.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, theirs)),
                (None, _) => !flight.is_loan || self.lenders.contains(tier),
            };
            if let Some(flight) = state.lanes[tier].flights.get(&key).filter(can_join) {
                return Ok((Source::Flight(flight.clone()), len));
            }
            if self.lenders.contains(tier) {
                return Ok((Source::Flight(batch.borrow(state, tier, key, len)), len));
            }
            let may_read = is_first || state.lanes[tier].reading < hub.window;
            let staging = self
                .staging
                .as_ref()
                .filter(|_| may_read && self.is_direct(state, tier, &key, len));
            let (into, staging) = match staging.and_then(|staging| staging.reserve(len)) {
                Some(into) => (Some(into), staging.cloned()),
                // Staging comes back as the chunks before this one are used.
                None if staging.is_some() && !is_first => (None, None),
                None => {
                    let spare = spare.take().filter(|buffer| buffer.len() == len);
                    (spare.or_else(|| may_read.then(|| hub.pool.reserve(len).ok())?), None)
                }
            };
            let into = into.ok_or(Obstacle::NoBuffer(len))?;
            let flight = batch.read(state, tier, Read { key, into }, staging);
            return Ok((Source::Flight(flight), len));
        }
        Err(Obstacle::Gone)
    }

    /// Whether a read can pass the pool by: no other tier would take the chunk from there.
    fn is_direct(&self, state: &State, tier: usize, key: &Key, len: usize) -> bool {
        let tiers = &self.request.hub.tiers;
        let takers = || self.faster(state, tier) | (self.slower(state, tier, key) & state.ready);
        tiers[tier].info.takes_device_buffers && takers().iter().all(|it| !tiers[it].fits(len))
    }

    fn faster(&self, state: &State, than: usize) -> TierSet {
        (TierSet::above(than) & state.ready) - self.full
    }

    fn slower(&self, state: &State, than: usize, key: &Key) -> TierSet {
        state.awaiting_reuse(than, key) - self.full
    }

    /// Offers a chunk to the faster tiers, and to the slower ones that write on reuse. Doing that on
    /// delivery, in the chain's order, lets each of them see a parent before its child. Gives those
    /// that turned it away.
    fn spread(&self, state: &mut State, from: usize, chunk: &Arc<Chunk>) -> TierSet {
        let (faster, slower) =
            (self.faster(state, from), self.slower(state, from, &chunk.meta.key));
        if (faster | slower).is_empty() || chunk.is_on_device() {
            return TierSet::NONE;
        }
        let open = state.uncongested(chunk.meta.len);
        // A promotion is not worth the loss of a chunk that could not be handed down.
        let is_able = |tier: &usize| {
            state.can_take(*tier, &chunk.meta)
                && ((state.heirs(*tier) & state.ready) - open).is_empty()
        };
        let able = (faster & open).iter().filter(is_able).collect();
        let takers = (able & state.offered(able, |_| true)) | slower;
        takers.iter().filter(|tier| state.offer(*tier, chunk, open) == Some(false)).collect()
    }

    /// Counts the hit, and gives the chunk out.
    fn deliver(&mut self, from: usize, chunk: &Arc<Chunk>) -> Option<Buffer> {
        let (hub, key, len) = (&self.request.hub, chunk.meta.key, chunk.meta.len);
        let mut state = hub.state.lock();
        if state.closed
            || state.marks.voids(self.request.chain.namespace().owner, self.request.stamp)
        {
            return None;
        }
        state.totals.loaded_tokens =
            state.totals.loaded_tokens.saturating_add(self.request.counted_tokens);
        state.lanes[from].totals.hit_chunks += 1;
        state.lanes[from].totals.hit_bytes += len as u64;
        state.emit(Change::Hit, from, key, len);
        state.lanes[from].totals.direct_chunks += u64::from(chunk.is_on_device());
        if !self.lenders.contains(from) {
            self.full = self.full | self.spread(&mut state, from, chunk);
        }
        drop(state);
        self.window_bytes -= self.window.pop_front().map_or(0, |(_, len)| len as u64);
        self.rest.start += 1;
        self.failed = TierSet::NONE;
        Some(chunk.payload.clone())
    }
}
