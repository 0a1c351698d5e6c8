//! The way in: reserve a pool buffer, let the caller fill it, and give it to the tiers.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use kvrack_backend::{BufferMut, Error, Result, async_trait, show_size};
use kvrack_chunk::{Chain, Chunk, Meta, Origin, Staging, decode, encode, is_transient};
use kvrack_index::TierSet;
use kvrack_policy::Offer;
use tokio::time::{Instant, timeout_at};

use crate::{
    expiry,
    explanation::MissCause,
    hub::Hub,
    io::{self, Need},
    params::{Slot, Wait},
    saved::SavedStore,
    service::Storing,
    state::State,
    tier::Refusal,
};

/// Where one chunk goes.
#[derive(Clone, Copy)]
struct Route {
    index: usize,
    /// The tiers that should have it.
    wanted: TierSet,
    /// The tiers whose queues had room, for it or for what it pushes out of RAM.
    open: TierSet,
    /// The tiers that should have had it, but for their write budgets.
    declined: TierSet,
}

enum Next {
    Write(Route),
    /// A tier is behind, and the store may wait for it.
    Wait,
    End,
}

pub(super) struct ChainStore {
    hub: Arc<Hub>,
    chain: Chain,
    /// The chunks that have not been given out or passed over.
    rest: Range<usize>,
    len: usize,
    wait: Wait,
    origin: Origin,
    accepted: usize,
    /// For the slots that are out, in order.
    routes: VecDeque<Route>,
    staging: Option<Arc<dyn Staging>>,
}

impl ChainStore {
    pub(super) fn begin(
        hub: &Arc<Hub>,
        chain: &Chain,
        range: Range<usize>,
        len: usize,
        wait: Wait,
    ) -> Result<Self> {
        check_fits(hub, len)?;
        let mut state = hub.state.lock();
        state.check_open()?;
        expiry::expire_all(&mut state);
        state.hear(chain, range.end, false);
        // The new chunks are of use in a tier only after those before them.
        let prompt = state.index.extend(chain, range.end);
        let new =
            chain.keys()[range.clone()].iter().filter_map(|key| state.index.entries().find(key));
        let before = &prompt[..prompt.len().saturating_sub(new.count())];
        let unread = state.repair(before);
        io::renew(hub, &mut state, before);
        io::copy_down(hub, unread);
        if chain.is_handover() {
            state.pin_for_handover(&prompt);
        }
        Ok(Self {
            hub: hub.clone(),
            chain: chain.clone(),
            rest: range,
            len,
            wait,
            origin: state.next_origin(),
            accepted: 0,
            routes: VecDeque::new(),
            staging: None,
        })
    }

    /// Goes on with another manager's store, under its origin. The slots that are out get new routes.
    pub(super) fn resume(hub: &Arc<Hub>, saved: &SavedStore) -> Result<Self> {
        let &SavedStore { len, may_wait, stamp, generation, accepted, .. } = saved;
        let (chain, rest) = (decode(&saved.chain)?, saved.rest.clone());
        chain.check_part(&rest)?;
        let (mut state, origin) = (hub.state.lock(), Origin { stamp, generation });
        let allowed = if is_transient(&chain.namespace().root) { state.ram() } else { state.all() };
        let route = |&index: &usize| {
            let meta = (index < chain.len()).then(|| Meta::of(&chain, index, origin, len))?;
            let (cause, rank) = (state.store_of(&meta.key), state.index.entries().get(&meta.key));
            let wanted = state.wanted(cause, rank, len) & allowed;
            let declined = state.declined(wanted, &meta, Offer::Store);
            let open = state.open_for(&meta.key, len);
            Some(Route { index, wanted: wanted - declined, open, declined })
        };
        let routes = saved.slots.iter().filter_map(route).collect();
        let wait = if may_wait { Wait::ForRoom } else { Wait::Never };
        let hub = hub.clone();
        Ok(Self { hub, chain, rest, len, wait, origin, accepted, routes, staging: None })
    }

    /// Moves on to the first chunk whose bytes some tier needs and can take.
    fn advance(&mut self, may_wait: bool) -> Next {
        let hub = self.hub.clone();
        let mut state = hub.state.lock();
        while !self.rest.is_empty() && !state.is_void(self.chain.namespace().owner, self.origin) {
            let (index, len) = (self.rest.start, self.len);
            let meta = Meta::of(&self.chain, index, self.origin, len);
            let known = state.index.entries().find(&meta.key);
            let rank = known.map(|id| state.index.entries().rank(id)).unwrap_or_default();
            known.into_iter().for_each(|id| state.index.stored_again(id));
            let allowed = if is_transient(&meta.namespace) { state.ram() } else { state.all() };
            let wanted = state.wanted(state.store_of(&meta.key), rank, len) & allowed;
            let declined = state.declined(wanted, &meta, Offer::Store);
            let wanted = wanted - declined;
            let open = state.open_for(&meta.key, len);
            let able = wanted.filter(|tier| {
                state.can_take(tier, &meta)
                    && state.standing_refusal(tier, &meta) != Some(Refusal::Dropped)
            });
            let mut is_accepted = true;
            if let Some(id) = known.filter(|_| rank.holders().meets(state.ram())) {
                state.replicate(id, wanted, open);
            } else if may_wait && (state.reached_by(able) - open).meets(state.writable()) {
                return Next::Wait;
            } else if able.meets(open) {
                // The next chunk may be routed before this one is committed.
                (able & open).iter().for_each(|tier| state.forget_drop(tier, &meta.key));
                return Next::Write(Route { index, wanted, open, declined });
            } else if rank.holders().meets(state.readable()) {
                wanted.iter().for_each(|tier| state.drop_write(tier, &meta, true));
            } else if wanted.is_empty() && !declined.is_empty() {
                is_accepted = false;
            } else {
                self.drop_rest(&mut state, wanted);
                break;
            }
            state.count_declined(declined, &meta.key);
            state.saw(&[meta.key], len);
            self.accepted += usize::from(is_accepted);
            self.rest.start += 1;
        }
        self.drop_rest(&mut state, TierSet::NONE);
        Next::End
    }

    /// The `wanted` tiers then drop the other ranks of these chunks too, and what follows them.
    fn drop_rest(&mut self, state: &mut State, wanted: TierSet) {
        let mut ends = self.rest.clone();
        for index in [ends.next(), ends.next_back()].into_iter().flatten() {
            let meta = Meta::of(&self.chain, index, self.origin, self.len);
            wanted.iter().for_each(|tier| state.drop_write(tier, &meta, false));
        }
        if let Some(first) = self.rest.clone().next().filter(|_| wanted.is_empty()) {
            self.note_drop(state, first);
        }
        state.saw(&self.chain.keys()[self.rest.clone()], self.len);
        state.totals.dropped_chunks += self.rest.len() as u64;
        self.rest.start = self.rest.end;
    }

    fn note_drop(&self, state: &mut State, index: usize) {
        let is_cleared = state.is_cleared(self.chain.namespace().owner, self.origin);
        let cause = if is_cleared { MissCause::Cleared } else { MissCause::Dropped };
        self.chain.keys().get(index).iter().for_each(|key| state.note_departure(key, cause, None));
    }

    /// Device memory for a chunk, if every tier that takes it can do so from there.
    fn staged(&self, route: Route) -> Option<BufferMut> {
        let staging = self.staging.as_ref()?;
        let takers = route.wanted & self.hub.state.lock().writable();
        let mut takers =
            takers.iter().map(|tier| &self.hub.tiers[tier]).filter(|it| it.fits(self.len));
        takers.all(|tier| tier.info.takes_device_buffers).then(|| staging.reserve(self.len))?
    }

    fn node(&self) -> Option<u32> {
        self.chain.node().or_else(kvrack_memory::current_node)
    }

    fn slot(&mut self, route: Route, buffer: BufferMut) -> Slot {
        self.rest.start += 1;
        self.routes.push_back(route);
        Slot { index: route.index, buffer, store: self.origin.stamp }
    }
}

#[async_trait]
impl Storing for ChainStore {
    async fn next(&mut self) -> Option<Slot> {
        let (hub, mut deadline) = (self.hub.clone(), None);
        let mut may_wait = self.wait == Wait::ForRoom;
        let route = loop {
            let progress = hub.progress.notified();
            match self.advance(may_wait) {
                Next::Write(route) => break route,
                Next::End => return None,
                Next::Wait => {
                    let deadline =
                        *deadline.get_or_insert_with(|| Instant::now() + hub.longest_timeout());
                    may_wait = timeout_at(deadline, progress).await.is_ok();
                }
            }
        };
        let buffer = match self.staged(route) {
            Some(buffer) => Some(buffer),
            None => io::reserve_near(&hub, self.len, Need::Store(self.wait), self.node()).await,
        };
        if buffer.is_none() {
            self.drop_rest(&mut hub.state.lock(), route.wanted);
        }
        Some(self.slot(route, buffer?))
    }

    fn try_next(&mut self) -> Option<Slot> {
        if (self.routes.len() * self.len) as u64 >= self.hub.window {
            return None;
        }
        let Next::Write(route) = self.advance(self.wait == Wait::ForRoom) else { return None };
        let buffer = self
            .staged(route)
            .or_else(|| self.hub.pool.reserve_near(self.len, self.node()).ok())?;
        Some(self.slot(route, buffer))
    }

    fn stage(&mut self, staging: Arc<dyn Staging>) {
        self.staging = Some(staging);
    }

    fn save(&self) -> Option<SavedStore> {
        Some(SavedStore {
            chain: encode(&self.chain),
            rest: self.rest.clone(),
            len: self.len,
            may_wait: self.wait == Wait::ForRoom,
            stamp: self.origin.stamp,
            generation: self.origin.generation,
            accepted: self.accepted,
            slots: self.routes.iter().map(|route| route.index).collect(),
        })
    }

    fn commit(&mut self, Slot { index, buffer, store }: Slot) {
        let is_ours = store == self.origin.stamp && buffer.len() == self.len;
        let at = self.routes.iter().position(|route| is_ours && route.index == index);
        let route = at.and_then(|at| self.routes.remove(at));
        let mut state = self.hub.state.lock();
        let Some(Route { wanted, open, declined, .. }) =
            route.filter(|_| !state.is_void(self.chain.namespace().owner, self.origin))
        else {
            state.totals.dropped_chunks += 1;
            self.note_drop(&mut state, index);
            return;
        };
        let chunk =
            Chunk::new(&self.chain, index, self.origin, buffer.seal(), self.staging.clone());
        state.put(&chunk, wanted, open);
        state.count_declined(declined, &chunk.meta.key);
        state.saw(&[chunk.meta.key], self.len);
        state.totals.stored_chunks += 1;
        self.accepted += usize::from(!state.holders(&chunk.meta.key).is_empty());
        drop(state);
        self.hub.note_cached(&chunk.payload);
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
