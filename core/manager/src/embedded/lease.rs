//! A hold on chunks in the index.

use std::{ops::Range, sync::Arc};

use super::load::Load;
use crate::{
    Chain,
    chunk::Stamp,
    hub::Hub,
    service::{Leased, Loading},
    state::{LeaseId, State, TierSet},
    tier::renew,
};

/// What was asked for, and when.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) hub: Arc<Hub>,
    pub(super) chain: Chain,
    /// A clear after this voids it. A chunk that it copies from memory to a tier has this stamp.
    pub(super) stamp: Stamp,
}

pub(super) struct Lease {
    request: Request,
    id: Option<LeaseId>,
    chunks: usize,
}

impl Lease {
    pub(super) fn look_up(hub: &Arc<Hub>, chain: &Chain) -> Self {
        Self::take(hub, chain, |state| {
            let (id, chunks) = state.index.lookup(chain, state.ready);
            state.totals.looked_up_chunks += chain.len() as u64;
            state.totals.hit_chunks += chunks as u64;
            state.totals.looked_up_tokens += (chain.len() * chain.namespace.chunk_tokens()) as u64;
            state.totals.hit_tokens += (chunks * chain.namespace.chunk_tokens()) as u64;
            id.into_iter().for_each(|id| renew(hub, state, id));
            (id, chunks)
        })
    }

    pub(super) fn claim(hub: &Arc<Hub>, part: &Chain, range: Range<usize>, is_use: bool) -> Self {
        Self::take(hub, part, |state| {
            let keys = part.keys().get(range.clone()).unwrap_or_default();
            let (id, count) = state.index.claim(keys, state.ready);
            if let Some(id) = id.filter(|_| is_use) {
                state.index.touch(part, range.start..range.start + count);
                renew(hub, state, id);
            }
            (id, range.start.min(part.len()) + count)
        })
    }

    fn take(
        hub: &Arc<Hub>,
        chain: &Chain,
        lease: impl FnOnce(&mut State) -> (Option<LeaseId>, usize),
    ) -> Self {
        let mut state = hub.state.lock();
        state.drop_all_overdue();
        let (id, chunks) = if state.closed { (None, 0) } else { lease(&mut state) };
        let request =
            Request { hub: hub.clone(), chain: chain.clone(), stamp: state.stamps.next() };
        Self { request, id, chunks }
    }

    fn begin(&self, range: Range<usize>, lenders: TierSet) -> Box<dyn Loading> {
        let range = range.start..range.end.min(self.chunks);
        let range = if self.request.chain.check_part(&range).is_ok() { range } else { 0..0 };
        Box::new(Load::new(self.request.clone(), range, lenders))
    }
}

impl Leased for Lease {
    fn chunks(&self) -> usize {
        self.chunks
    }

    fn load(&self, range: Range<usize>) -> Box<dyn Loading> {
        self.begin(range, TierSet::NONE)
    }

    fn borrow(&self, range: Range<usize>) -> Box<dyn Loading> {
        self.begin(range, self.request.hub.tiers_where(|tier| tier.info.lends_records))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.request.hub.state.lock().index.release(id);
            self.request.hub.released.notify_waiters();
        }
    }
}
