//! The way in: reserve a pool buffer, let the caller fill it, and offer it to every tier.

use std::{fmt, ops::Range, sync::Arc};

use kvrack_backend::{BufferMut, Error, MAX_PAYLOAD, Result, Storage, show_size};
use tokio::time::{Instant, timeout_at};

use crate::{
    Chain,
    chunk::{Chunk, Stamp},
    hub::{Hub, closed},
    room::{self, Need},
    state::{State, TierSet},
};

/// What a store does when tiers are behind with their writes, or the pool is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wait {
    /// It waits, for each chunk at most as long as the longest timeout of a tier.
    ForRoom,
    /// It drops what has no room, and counts it. This is for engines.
    Never,
}

/// The memory for one chunk, to be filled and then [committed](Store::commit).
#[derive(Debug)]
pub struct Slot {
    /// The chunk's position in its chain.
    pub index: usize,
    /// What it holds at first is arbitrary.
    pub buffer: BufferMut,
    route: Route,
}

/// Where one chunk goes.
#[derive(Clone, Copy, Debug)]
struct Route {
    store: Stamp,
    index: usize,
    /// The tiers that should have it.
    wanted: TierSet,
    /// Those of them that can take it.
    takers: TierSet,
}

enum Next {
    Write(Route),
    Congested,
    End,
}

/// Stores a range of a chain, one chunk after another. Nothing is visible before its commit, so a
/// store can be dropped at any point.
pub struct Store {
    hub: Arc<Hub>,
    chain: Chain,
    rest: Range<usize>,
    len: usize,
    wait: Wait,
    stamp: Stamp,
    accepted: usize,
    slots_out: u64,
}

impl Store {
    pub(crate) fn begin(
        hub: &Arc<Hub>,
        chain: &Chain,
        range: Range<usize>,
        len: usize,
        wait: Wait,
    ) -> Result<Self> {
        check_len(hub, len)?;
        let Some(so_far) = chain.keys().get(..range.end).filter(|_| range.start <= range.end)
        else {
            let message = format!("chunks {range:?} are not within a chain of {}", chain.len());
            return Err(Error::input(message));
        };
        let mut state = hub.state.lock();
        if state.closed {
            return Err(closed());
        }
        state.index.extend(so_far);
        let (hub, chain, stamp) = (hub.clone(), chain.clone(), state.stamps.next());
        Ok(Self { hub, chain, rest: range, len, wait, stamp, accepted: 0, slots_out: 0 })
    }

    /// Goes on, in the same store, with chunks of another length that has been checked.
    pub(crate) fn go_on(&mut self, range: Range<usize>, len: usize) {
        (self.rest, self.len) = (range, len);
    }

    /// The next chunk that has to be stored, passing over those that are cached. `None` is the end
    /// of the range, or a lack of room, which drops the rest. Commit other slots before calling it.
    pub async fn next(&mut self) -> Option<Slot> {
        let hub = self.hub.clone();
        let deadline = Instant::now() + hub.patience();
        let mut patient = self.wait == Wait::ForRoom;
        let route = loop {
            let progress = hub.progress.notified();
            match self.advance(patient) {
                Next::Write(route) => break route,
                Next::Congested => patient = timeout_at(deadline, progress).await.is_ok(),
                Next::End => return None,
            }
        };
        let Some(buffer) = room::reserve(&hub, self.len, Need::Store(self.wait)).await else {
            self.drop_rest(&mut hub.state.lock());
            return None;
        };
        Some(self.slot(route, buffer))
    }

    /// As [`next`](Self::next), if that needs no wait, so that several chunks can be filled at once.
    pub fn try_next(&mut self) -> Option<Slot> {
        if self.slots_out * self.len as u64 >= self.hub.window {
            return None;
        }
        let Next::Write(route) = self.advance(self.wait == Wait::ForRoom) else { return None };
        let buffer = self.hub.pool.reserve(self.len).ok()?;
        Some(self.slot(route, buffer))
    }

    /// Publishes a filled slot of this store. Commit them in order.
    pub fn commit(&mut self, slot: Slot) {
        let Slot { buffer, route, .. } = slot;
        self.slots_out = self.slots_out.saturating_sub(1);
        let mut state = self.hub.state.lock();
        let genuine = route.store == self.stamp && buffer.len() == self.len;
        let takers = route.takers & state.ready;
        if !genuine || takers.is_empty() || self.is_void(&state) {
            state.totals.dropped_chunks += 1;
            return;
        }
        let chunk = Chunk::new(&self.chain, route.index, self.stamp, buffer.seal());
        let mut kept = false;
        for tier in route.wanted.iter() {
            if takers.contains(tier) && !state.lanes[tier].queue.is_stuck(&chunk.meta.key) {
                kept |= state.admit(tier, &chunk);
            } else {
                state.lanes[tier].totals.dropped_writes += 1;
            }
        }
        state.totals.stored_chunks += 1;
        self.accepted += usize::from(kept || !state.index.holders(&chunk.meta.key).is_empty());
    }

    /// How many chunks of the range a tier has taken, or had already.
    pub fn accepted(&self) -> usize {
        self.accepted
    }

    fn slot(&mut self, route: Route, buffer: BufferMut) -> Slot {
        self.rest.start += 1;
        self.slots_out += 1;
        Slot { index: route.index, buffer, route }
    }

    fn is_void(&self, state: &State) -> bool {
        state.closed || state.marks.voids(self.chain.namespace.owner, self.stamp)
    }

    /// Moves on to the first chunk that some tier lacks and can take.
    fn advance(&mut self, patient: bool) -> Next {
        let hub = self.hub.clone();
        let mut state = hub.state.lock();
        let fitting = hub.tiers_where(|tier| tier.fits(self.len)) & state.ready;
        let congested: TierSet =
            fitting.iter().filter(|tier| hub.is_congested(&state, *tier, self.len)).collect();
        // A queue that only late calls hold up may stay full for ever.
        let draining: TierSet =
            congested.iter().filter(|tier| !state.lanes[*tier].queue.is_idle()).collect();
        let persistent = hub.tiers_where(|tier| tier.info.storage == Storage::Persistent);
        while let Some(index) = self.rest.clone().next().filter(|_| !self.is_void(&state)) {
            let holders = state.index.holders(&self.chain.keys()[index]);
            // A faster tier can wait until the chunk is loaded, unless it alone would keep it.
            let fastest = (holders & state.ready).fastest();
            let urgent = if (holders & persistent).is_empty() { persistent } else { TierSet::NONE };
            let wanted =
                hub.all_tiers() - holders - (TierSet::above(fastest.unwrap_or(0)) - urgent);
            let takers = (wanted & fitting) - congested;
            if patient && !(wanted & draining).is_empty() {
                return Next::Congested;
            } else if !takers.is_empty() {
                return Next::Write(Route { store: self.stamp, index, wanted, takers });
            } else if fastest.is_none() {
                break;
            }
            wanted.iter().for_each(|tier| state.lanes[tier].totals.dropped_writes += 1);
            self.accepted += 1;
            self.rest.start += 1;
        }
        self.drop_rest(&mut state);
        Next::End
    }

    fn drop_rest(&mut self, state: &mut State) {
        state.totals.dropped_chunks += self.rest.len() as u64;
        self.rest.start = self.rest.end;
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({} accepted, chunks {:?} to go)", self.accepted, self.rest)
    }
}

/// Refuses a length that could never be stored.
pub(crate) fn check_len(hub: &Hub, len: usize) -> Result<()> {
    let pool = hub.pool.usage().capacity;
    let problem = if len == 0 {
        "is empty".into()
    } else if len > MAX_PAYLOAD {
        "is over the limit of 1 GiB; use fewer tokens in a chunk".into()
    } else if len as u64 > pool {
        format!("does not fit the pool of {}; raise pool.staging", show_size(pool))
    } else if hub.tiers_where(|tier| tier.fits(len)).is_empty() {
        "fits no tier; raise a tier's capacity".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::input(format!("a chunk of {len} bytes {problem}")))
}
