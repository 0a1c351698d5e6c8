//! The way in: reserve a pool buffer, let the caller fill it, and offer it to the tiers.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use kvrack_backend::{BufferMut, Error, Result, Storage, async_trait, show_size};
use tokio::time::{Instant, timeout_at};

use super::room::{self, Need};
use crate::{
    Chain, Slot, Wait,
    chunk::{Chunk, Stamp},
    hub::{Hub, closed},
    service::{Staging, Storing},
    state::{State, TierSet},
};

/// Where one chunk goes.
#[derive(Clone, Copy, Debug)]
struct Route {
    index: usize,
    /// The tiers that should have it.
    wanted: TierSet,
    /// Those of them that can take it.
    takers: TierSet,
    /// The tiers whose queues had room, for it or for what it pushes out of a faster tier.
    open: TierSet,
}

enum Next {
    Write(Route),
    Congested,
    End,
}

pub(super) struct Store {
    hub: Arc<Hub>,
    chain: Chain,
    rest: Range<usize>,
    len: usize,
    wait: Wait,
    stamp: Stamp,
    accepted: usize,
    /// For the slots that are out, in order.
    routes: VecDeque<Route>,
    staging: Option<Arc<dyn Staging>>,
}

impl Store {
    pub(super) fn begin(
        hub: &Arc<Hub>,
        chain: &Chain,
        range: Range<usize>,
        len: usize,
        wait: Wait,
    ) -> Result<Self> {
        check_fits(hub, len)?;
        let mut state = hub.state.lock();
        if state.closed {
            return Err(closed());
        }
        state.expire_all();
        state.index.extend(chain, range.end);
        let (hub, chain, stamp) = (hub.clone(), chain.clone(), state.stamps.next());
        Ok(Self {
            hub,
            chain,
            rest: range,
            len,
            wait,
            stamp,
            accepted: 0,
            routes: VecDeque::new(),
            staging: None,
        })
    }

    fn slot(&mut self, route: Route, buffer: BufferMut) -> Slot {
        self.rest.start += 1;
        self.routes.push_back(route);
        Slot { index: route.index, buffer, store: self.stamp }
    }

    /// Device memory for a chunk, if every tier that takes it can do so from there.
    fn staged(&self, route: Route) -> Option<BufferMut> {
        let staging = self.staging.as_ref()?;
        let is_direct =
            route.takers.iter().all(|tier| self.hub.tiers[tier].info.takes_device_buffers);
        is_direct.then(|| staging.reserve(self.len))?
    }

    fn is_void(&self, state: &State) -> bool {
        state.closed || state.marks.voids(self.chain.namespace().owner, self.stamp)
    }

    /// Moves on to the first chunk that some tier lacks and can take.
    fn advance(&mut self, patient: bool) -> Next {
        let hub = self.hub.clone();
        let mut state = hub.state.lock();
        let fitting = hub.tiers_where(|tier| tier.fits(self.len)) & state.ready;
        let open = state.uncongested(self.len);
        let congested = fitting - open;
        // A queue that only late calls hold up may stay full for ever.
        let draining: TierSet =
            congested.iter().filter(|tier| !state.lanes[*tier].queue.is_idle()).collect();
        let writable = hub.tiers_where(|tier| !tier.read_only);
        let persistent = hub.tiers_where(|tier| tier.info.storage == Storage::Persistent);
        while let Some(index) = self.rest.clone().next().filter(|_| !self.is_void(&state)) {
            let key = self.chain.keys()[index];
            let holders = state.index.holders(&key);
            holders.iter().for_each(|tier| state.index.stored_again(tier, &key));
            // A faster tier can wait until the chunk is loaded, unless it alone would keep it.
            let fastest = (holders & state.ready).fastest();
            let urgent = if (holders & persistent).is_empty() { persistent } else { TierSet::NONE };
            let offered = writable & state.offered(fitting, |tier| state.has_come_back(tier, &key));
            let wanted = offered - holders - (TierSet::above(fastest.unwrap_or(0)) - urgent);
            let takers = (wanted & fitting) - congested;
            let reached = takers.iter().fold(wanted, |all, tier| all | state.heirs(tier));
            if patient && !(reached & draining).is_empty() {
                return Next::Congested;
            } else if !takers.is_empty() {
                return Next::Write(Route { index, wanted, takers, open });
            } else if fastest.is_none() {
                break;
            }
            wanted.iter().for_each(|tier| state.lanes[tier].totals.dropped_writes += 1);
            state.saw(&[key], self.len);
            self.accepted += 1;
            self.rest.start += 1;
        }
        self.drop_rest(&mut state);
        Next::End
    }

    fn drop_rest(&mut self, state: &mut State) {
        state.saw(&self.chain.keys()[self.rest.clone()], self.len);
        state.totals.dropped_chunks += self.rest.len() as u64;
        self.rest.start = self.rest.end;
    }
}

#[async_trait]
impl Storing for Store {
    async fn next(&mut self) -> Option<Slot> {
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
        if let Some(buffer) = self.staged(route) {
            return Some(self.slot(route, buffer));
        }
        let Some(buffer) = room::reserve(&hub, self.len, Need::Store(self.wait)).await else {
            self.drop_rest(&mut hub.state.lock());
            return None;
        };
        Some(self.slot(route, buffer))
    }

    fn try_next(&mut self) -> Option<Slot> {
        if (self.routes.len() * self.len) as u64 >= self.hub.window {
            return None;
        }
        let Next::Write(route) = self.advance(self.wait == Wait::ForRoom) else { return None };
        let buffer = self.staged(route).or_else(|| self.hub.pool.reserve(self.len).ok())?;
        Some(self.slot(route, buffer))
    }

    fn stage(&mut self, staging: Arc<dyn Staging>) {
        self.staging = Some(staging);
    }

    fn commit(&mut self, slot: Slot) {
        let Slot { index, buffer, store } = slot;
        let is_ours = store == self.stamp && buffer.len() == self.len;
        let at = self.routes.iter().position(|route| is_ours && route.index == index);
        let mut state = self.hub.state.lock();
        let route = at.and_then(|at| self.routes.remove(at));
        let takers = route.map_or(TierSet::NONE, |route| route.takers & state.ready);
        let Some(route) = route.filter(|_| !takers.is_empty() && !self.is_void(&state)) else {
            state.totals.dropped_chunks += 1;
            return;
        };
        let chunk =
            Chunk::new(&self.chain, route.index, self.stamp, buffer.seal(), self.staging.clone());
        let mut kept = false;
        for tier in route.wanted.iter() {
            if takers.contains(tier) && !state.lanes[tier].queue.is_stuck(&chunk.meta.key) {
                let admitted = state.admit(tier, &chunk, route.open);
                state.lanes[tier].totals.direct_chunks +=
                    u64::from(admitted && chunk.is_on_device());
                kept |= admitted;
            } else {
                state.lanes[tier].totals.dropped_writes += 1;
                // Otherwise its heir is among those that are wanted.
                if route.takers.contains(tier) {
                    state.hand_down(tier, &chunk, route.open);
                }
            }
        }
        state.saw(&[chunk.meta.key], self.len);
        state.totals.stored_chunks += 1;
        self.accepted += usize::from(kept || !state.index.holders(&chunk.meta.key).is_empty());
    }

    async fn finish(&mut self) -> Result<usize> {
        Ok(self.accepted)
    }
}

fn check_fits(hub: &Hub, len: usize) -> Result<()> {
    let pool = hub.pool.capacity();
    let problem = if len as u64 > pool {
        format!("does not fit the pool of {}; raise pool.staging", show_size(pool))
    } else if hub.tiers_where(|tier| tier.read_only || tier.fits(len)).is_empty() {
        "fits no tier; raise a tier's capacity".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::input(format!("a chunk of {len} bytes {problem}")))
}
