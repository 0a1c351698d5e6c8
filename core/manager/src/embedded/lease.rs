//! A hold on chunks in the index.

use std::{ops::Range, sync::Arc};

use kvrack_backend::Key;

use super::load::Load;
use crate::{
    Chain,
    chunk::Stamp,
    hub::Hub,
    identity::offset,
    service::{Claim, Leased, Loading, Source},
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
    /// What each chunk that is loaded adds to the count of loaded tokens.
    pub(super) counted_tokens: u64,
}

pub(super) struct Lease {
    request: Request,
    id: Option<LeaseId>,
    chunks: usize,
}

impl Lease {
    pub(super) fn look_up(hub: &Arc<Hub>, chain: &Chain) -> Self {
        Self::take(hub, chain, true, |state| {
            let (id, chunks) = state.index.lookup(chain, state.ready);
            state.totals.looked_up_chunks += chain.len() as u64;
            state.totals.hit_chunks += chunks as u64;
            state.totals.looked_up_tokens +=
                (chain.len() * chain.namespace().chunk_tokens()) as u64;
            state.totals.hit_tokens += (chunks * chain.namespace().chunk_tokens()) as u64;
            id.into_iter().for_each(|id| renew(hub, state, id));
            (id, chunks)
        })
    }

    pub(super) fn claim(hub: &Arc<Hub>, part: &Chain, range: Range<usize>, claim: Claim) -> Self {
        Self::take(hub, part, !claim.is_uncounted, |state| {
            let keys = part.keys().get(range.clone()).unwrap_or_default();
            let (id, count) = state.index.claim(keys, state.ready);
            if let Some(id) = id.filter(|_| claim.is_use) {
                state.index.touch(part, range.start..range.start + count);
                renew(hub, state, id);
            }
            (id, range.start.min(part.len()) + count)
        })
    }

    fn take(
        hub: &Arc<Hub>,
        chain: &Chain,
        is_counted: bool,
        lease: impl FnOnce(&mut State) -> (Option<LeaseId>, usize),
    ) -> Self {
        let mut state = hub.state.lock();
        state.drop_all_overdue();
        let (id, chunks) = if state.closed { (None, 0) } else { lease(&mut state) };
        let is_counted = is_counted && chain.stands_for_its_tokens();
        let request = Request {
            hub: hub.clone(),
            chain: chain.clone(),
            stamp: state.stamps.next(),
            counted_tokens: if is_counted { chain.namespace().chunk_tokens() as u64 } else { 0 },
        };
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

    /// A chunk of several layer groups comes from the slowest tier that one of them needs.
    fn sources(&self) -> Vec<Source> {
        let Request { hub, chain, .. } = &self.request;
        let (groups, state) = (chain.groups().len(), hub.state.lock());
        let tier_of = |key: &Key| {
            let holders = (0..groups).filter_map(|at| state.index.find(&offset(*key, at as u8, 0)));
            holders.filter_map(|(tiers, _)| (tiers & state.ready).fastest()).max()
        };
        let mut tiers: Vec<_> = chain.keys()[..self.chunks].iter().map(tier_of).collect();
        drop(state);
        // A sliding window needs no early chunk, so those count with the next that it does need.
        for at in (1..tiers.len()).rev() {
            tiers[at - 1] = tiers[at - 1].or(tiers[at]);
        }
        let mut end = 0;
        let source = |run: &[Option<usize>]| {
            end += run.len();
            let tier = &hub.tiers[run[0]?];
            Some(Source {
                tier: tier.name.to_string(),
                is_ram: tier.keeps_pool_buffers(),
                is_shared: tier.is_shared(),
                chunks: end - run.len()..end,
            })
        };
        tiers.chunk_by(|a, b| a == b).filter_map(source).collect()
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
