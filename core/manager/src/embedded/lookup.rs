//! Lookups and claims, and the lease that keeps what they found.

use std::{mem, ops::Range, sync::Arc};

use kvrack_backend::Key;
use kvrack_chunk::{Chain, encode, offset};
use kvrack_index::{LeaseId, RankId, TierSet};

use super::load::{ChainLoad, Request};
use crate::{
    activity::Tokens,
    expiry,
    hub::Hub,
    io::{self, SharedLookup},
    saved::SavedLease,
    service::{Claim, Leased, Loading, Source},
    state::State,
};

pub(super) struct ChainLease {
    request: Request,
    id: Option<LeaseId>,
    chunks: usize,
    /// The ranks that a slower tier lacks and that RAM cannot give it. A load does, and so the rest
    /// are copied only when the lease ends.
    unread: Vec<Key>,
}

impl ChainLease {
    pub(super) async fn look_up(hub: &Arc<Hub>, chain: &Chain) -> Self {
        if let Some(shared) = SharedLookup::begin(hub, chain) {
            shared.of_prefix().await;
        }
        let claim = Claim { is_use: true, ..Claim::default() };
        Self::take(hub, chain, claim, |state| {
            state.hear(chain, chain.len(), true);
            let (chunks, id) = state.index.look_up(chain, state.responsive() - state.draining);
            let (totals, tokens) = (&mut state.totals, chain.namespace().chunk_tokens());
            totals.looked_up_chunks += chain.len() as u64;
            totals.hit_chunks += chunks as u64;
            totals.looked_up_tokens += (chain.len() * tokens) as u64;
            totals.hit_tokens += (chunks * tokens) as u64;
            let (looked_up, hit) = ((chain.len() * tokens) as u64, (chunks * tokens) as u64);
            state.activity.add(chain.namespace().owner, Tokens { looked_up, hit, loaded: 0 });
            (chunks, id)
        })
    }

    /// What a lookup would find. It leases nothing, and counts as no lookup and no use.
    pub(super) async fn peek(hub: &Arc<Hub>, chain: &Chain) -> Self {
        if let Some(shared) = SharedLookup::begin(hub, chain) {
            shared.of_prefix().await;
        }
        Self::take(hub, chain, Claim::default(), |state| {
            (state.index.peek(chain, state.responsive()).0, None)
        })
    }

    pub(super) async fn claim(
        hub: &Arc<Hub>,
        part: &Chain,
        range: Range<usize>,
        claim: Claim,
    ) -> Self {
        if !claim.skips_shared_tiers
            && let Some(shared) = SharedLookup::begin(hub, part)
        {
            shared.of_part(range.clone()).await;
        }
        Self::take(hub, part, claim, |state| {
            let keys = part.keys().get(range.clone()).unwrap_or_default();
            let (count, id) = state.index.claim(keys, state.responsive());
            if claim.is_use && count > 0 {
                state.index.touch(part, range.start..range.start + count);
            }
            (range.start.min(part.len()) + count, id)
        })
    }

    pub(super) fn resume(hub: &Arc<Hub>, chain: &Chain, saved: &SavedLease) -> Self {
        let claim = Claim { is_uncounted: !saved.is_counted, ..Claim::default() };
        Self::take(hub, chain, claim, |state| {
            let keys = saved.leased.iter().copied().map(Key::new);
            let keys: Vec<_> = keys.filter(|key| state.holders(key).meets(state.ram())).collect();
            (saved.chunks.min(chain.len()), state.index.claim(&keys, state.ram()).1)
        })
    }

    fn take(
        hub: &Arc<Hub>,
        chain: &Chain,
        claim: Claim,
        lease: impl FnOnce(&mut State) -> (usize, Option<LeaseId>),
    ) -> Self {
        let (mut state, mut unread) = (hub.state.lock(), Vec::new());
        // An answer of a shared tier that the lookup has just relied on must last until it is leased.
        expiry::expire_each(&mut state, hub.tiers_where(|tier| !tier.is_shared()));
        let (chunks, id) = if state.is_closed { (0, None) } else { lease(&mut state) };
        if let Some(id) = id.filter(|_| claim.is_use) {
            let used = state.index.leased(id).to_vec();
            unread = state.repair(&used);
            io::renew(hub, &mut state, &used);
            io::report_use(&state, chain, &used);
        }
        let is_counted = !claim.is_uncounted && chain.stands_for_its_tokens();
        let request = Request {
            hub: hub.clone(),
            chain: chain.clone(),
            origin: state.next_origin(),
            counted_tokens: if is_counted { chain.namespace().chunk_tokens() as u64 } else { 0 },
            is_prefetch: false,
        };
        Self { request, id, chunks, unread }
    }

    /// A load of chunks of one part, whose only purpose is to promote them.
    pub(super) fn prefetch(&self, range: Range<usize>) -> Box<dyn Loading> {
        let chain = self.request.chain.clone().for_handover();
        let request = Request { chain, is_prefetch: true, ..self.request.clone() };
        Box::new(ChainLoad::new(request, range, TierSet::NONE))
    }

    fn begin(&self, range: Range<usize>, lenders: TierSet) -> Box<dyn Loading> {
        let range = range.start..range.end.min(self.chunks);
        let range = if self.request.chain.check_part(&range).is_ok() { range } else { 0..0 };
        Box::new(ChainLoad::new(self.request.clone(), range, lenders))
    }
}

impl Leased for ChainLease {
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
            let holders = (0..groups).map(|at| state.holders(&offset(*key, at as u8, 0)));
            holders.filter_map(|tiers| (tiers & state.readable()).fastest()).max()
        };
        let tier_of_id = |&chunk| {
            let rank = state.index.entries().rank(RankId { chunk, rank: chain.shard().rank });
            (rank.holders() & state.readable()).fastest()
        };
        let mut tiers: Vec<_> = match self.id.map(|id| state.index.leased(id)) {
            Some(ids) if groups == 1 && ids.len() == self.chunks => {
                ids.iter().map(tier_of_id).collect()
            }
            _ => chain.keys()[..self.chunks].iter().map(tier_of).collect(),
        };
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
                is_ram: tier.is_ram(),
                is_shared: tier.is_shared(),
                chunks: end - run.len()..end,
            })
        };
        tiers.chunk_by(|a, b| a == b).filter_map(source).collect()
    }

    fn save(&self) -> Option<SavedLease> {
        let Request { hub, chain, counted_tokens, .. } = &self.request;
        let state = hub.state.lock();
        let entries = state.index.entries();
        let key_in_ram = |chunk: &_| {
            let mut ranks = entries.rank_ids(*chunk);
            entries.key(ranks.find(|id| entries.rank(*id).holders().meets(state.ram()))?)
        };
        let ids = self.id.iter().flat_map(|id| state.index.leased(*id));
        let leased = ids.filter_map(key_in_ram).map(|key| *key.as_bytes()).collect();
        let is_counted = *counted_tokens > 0;
        Some(SavedLease { chain: encode(chain), chunks: self.chunks, is_counted, leased })
    }

    fn borrow(&self, range: Range<usize>) -> Box<dyn Loading> {
        self.begin(range, self.request.hub.tiers_where(|tier| tier.info.lends_records))
    }
}

impl Drop for ChainLease {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        let hub = &self.request.hub;
        let mut state = hub.state.lock();
        state.index.release(id);
        self.unread.retain(|key| !state.lacking(key).is_empty());
        drop(state);
        hub.released.notify_waiters();
        io::copy_down(hub, mem::take(&mut self.unread));
    }
}
