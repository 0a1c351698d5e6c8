//! The way out: chunks in order, read ahead through a bounded window, and promoted as they pass.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

use kvrack_backend::{Buffer, BufferMut, Change, Key, Read, Reason, async_trait};

use super::{
    lease::Request,
    room::{self, Need},
};
use crate::{
    chunk::Chunk,
    hub::Hub,
    service::Loading,
    state::{State, TierSet},
    tier::{CALL_BYTES, Flight, fly},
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
}

#[async_trait]
impl Loading for Load {
    async fn next(&mut self) -> Option<Buffer> {
        let payload = self.fetch_first().await;
        if payload.is_none() {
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
}

impl Load {
    pub(super) fn new(request: Request, rest: Range<usize>) -> Self {
        let (failed, full) = (TierSet::NONE, TierSet::NONE);
        Self { request, rest, window: VecDeque::new(), window_bytes: 0, failed, full }
    }

    /// The first chunk of the window and its tier, if it is there and sound.
    fn arrived(&self) -> Option<(usize, Arc<Chunk>)> {
        match &self.window.front()?.0 {
            Source::Flight(flight) => Some((flight.tier, flight.chunk.get()?.clone()?)),
            Source::Memory { tier, payload } => {
                let Request { chain, stamp, .. } = &self.request;
                Some((*tier, Chunk::new(chain, self.rest.start, *stamp, payload.clone())))
            }
        }
    }

    async fn fetch_first(&mut self) -> Option<Buffer> {
        let mut spare = None;
        while !self.rest.is_empty() {
            let obstacle = self.fill_window(spare.take());
            let Some((source, _)) = self.window.front() else {
                // Only the first chunk waits for memory, so loads cannot starve one another.
                let Some(Obstacle::NoBuffer(len)) = obstacle else { return None };
                spare = Some(room::reserve(&self.request.hub, len, Need::Load).await?);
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
        for tier in ((holders & state.ready) - failed).iter() {
            if let Some(chunk) = state.unwritten(&key) {
                return Ok((Source::Memory { tier, payload: chunk.payload.clone() }, len));
            }
            if hub.tiers[tier].keeps_pool_buffers() {
                match hub.tiers[tier].backend.lend(&key) {
                    Some(payload) => return Ok((Source::Memory { tier, payload }, len)),
                    None => state.discard(tier, key, Reason::Missing),
                };
                continue;
            }
            if let Some(flight) = state.lanes[tier].flights.get(&key) {
                return Ok((Source::Flight(flight.clone()), len));
            }
            let may_read = is_first || state.lanes[tier].reading < hub.window;
            let into = (spare.take().filter(|buffer| buffer.len() == len))
                .or_else(|| may_read.then(|| hub.pool.reserve(len).ok())?)
                .ok_or(Obstacle::NoBuffer(len))?;
            let (read, flight) = Flight::book(state, tier, Read { key, into });
            batch.add(read, flight.clone());
            return Ok((Source::Flight(flight), len));
        }
        Err(Obstacle::Gone)
    }

    /// Counts the hit, and offers the chunk to the faster tiers. Doing that here, in the chain's
    /// order, lets each of them see a parent before its child.
    fn deliver(&mut self, from: usize, chunk: &Arc<Chunk>) -> Option<Buffer> {
        let (hub, key, len) = (&self.request.hub, chunk.meta.key, chunk.meta.len);
        let mut state = hub.state.lock();
        if state.closed || state.marks.voids(self.request.chain.namespace.owner, self.request.stamp)
        {
            return None;
        }
        state.lanes[from].totals.hit_chunks += 1;
        state.lanes[from].totals.hit_bytes += len as u64;
        state.emit(Change::Hit, from, key, len);
        for tier in ((TierSet::above(from) & state.ready) - self.full).iter() {
            let stuck = state.lanes[tier].queue.is_stuck(&key);
            let open = hub.tiers[tier].fits(len) && !stuck && !hub.is_congested(&state, tier, len);
            if open && !state.admit(tier, chunk) {
                self.full.insert(tier);
            }
        }
        drop(state);
        self.window_bytes -= self.window.pop_front().map_or(0, |(_, len)| len as u64);
        self.rest.start += 1;
        self.failed = TierSet::NONE;
        Some(chunk.payload.clone())
    }
}

/// Neighbouring reads from one tier. They start when it is full, and when it drops.
struct Batch<'a> {
    hub: &'a Arc<Hub>,
    reads: Vec<(Read, Arc<Flight>)>,
    bytes: usize,
}

impl<'a> Batch<'a> {
    fn new(hub: &'a Arc<Hub>) -> Self {
        Self { hub, reads: Vec::new(), bytes: 0 }
    }

    fn add(&mut self, read: Read, flight: Arc<Flight>) {
        if self.tier() != Some(flight.tier)
            || self.bytes >= CALL_BYTES
            || self.reads.len() >= self.hub.tiers[flight.tier].max_batch()
        {
            self.start();
        }
        self.bytes += read.into.len();
        self.reads.push((read, flight));
    }

    fn tier(&self) -> Option<usize> {
        self.reads.first().map(|(_, flight)| flight.tier)
    }

    fn start(&mut self) {
        if let Some(tier) = self.tier() {
            self.bytes = 0;
            self.hub.runtime.spawn(fly(self.hub.clone(), tier, mem::take(&mut self.reads)));
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.start();
    }
}
