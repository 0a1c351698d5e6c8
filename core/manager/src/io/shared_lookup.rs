//! Asks shared tiers for the chunks that a lookup lacks, and enters their answers in the index.
//!
//! Keys go out in batches, all of a batch at once. The first is small, since most prompts are new
//! where the local tiers end.

use std::{ops::Range, sync::Arc};

use futures_util::future::join_all;
use kvrack_backend::{ErrorKind, Key, MAX_PAYLOAD};
use kvrack_chunk::{Chain, Meta, offset, shared_key};
use kvrack_index::TierSet;
use tokio::time::{Instant, timeout_at};

use crate::{
    expiry,
    hub::Hub,
    outage,
    state::State,
    tier::{Access, Outcome, Tier},
};

/// The keys in each batch. The last figure repeats.
const BATCHES: [usize; 4] = [4, 128, 256, 512];

pub(crate) struct SharedLookup<'a> {
    hub: &'a Arc<Hub>,
    chain: &'a Chain,
    shared: TierSet,
    start: Instant,
    batches: usize,
}

/// The numbers of some groups of a chain, each with its ranks.
type Groups = [(u8, u16)];

impl<'a> SharedLookup<'a> {
    /// `None` if there is no tier to ask.
    pub(crate) fn begin(hub: &'a Arc<Hub>, chain: &'a Chain) -> Option<Self> {
        let shared = hub.tiers_where(Tier::is_shared);
        (!shared.is_empty()).then(|| {
            expiry::expire_all(&mut hub.state.lock());
            Self { hub, chain, shared, start: Instant::now(), batches: 0 }
        })
    }

    /// For a claim: as far into `range` as the chunks have no gap.
    pub(crate) async fn of_part(mut self, range: Range<usize>) {
        self.forward(range, &[(0, 1)]).await;
    }

    /// For a lookup. Full attention bounds the prefix, and windows then matter only near its end.
    pub(crate) async fn of_prefix(mut self) {
        let (mut full, mut windowed, mut widest) = (Vec::new(), Vec::new(), 0);
        for (number, group) in self.chain.groups().into_iter().enumerate() {
            let kind = if group.window.is_some() { &mut windowed } else { &mut full };
            kind.push((number as u8, group.ranks));
            widest = widest.max(group.window.unwrap_or(0));
        }
        let bound = self.forward(0..self.chain.len(), &full).await;
        let mut asked_from = bound;
        while !windowed.is_empty() && self.can_ask() {
            let hit = {
                let state = self.hub.state.lock();
                state.index.peek(self.chain, state.readable()).0
            };
            // No longer prefix has a window that reaches further back.
            let floor = (hit + 1).saturating_sub(widest);
            if hit >= bound || asked_from <= floor {
                break;
            }
            let batch = self.batch((floor..asked_from).rev(), &windowed);
            asked_from = batch.last().map_or(floor, |(chunk, _)| *chunk);
            self.ask(batch).await;
        }
    }

    /// Asks from the start of `range` until a chunk is nowhere, and gives that chunk.
    async fn forward(&mut self, mut range: Range<usize>, groups: &Groups) -> usize {
        while self.can_ask() {
            let batch = self.batch(range.clone(), groups);
            let Some(&(last, _)) = batch.last() else { break };
            if let Some((gap, _)) = self.ask(batch).await.first() {
                return *gap;
            }
            range.start = last + 1;
        }
        range.end
    }

    fn can_ask(&self) -> bool {
        let state = self.hub.state.lock();
        self.shared.iter().any(|tier| self.is_open(&state, tier))
    }

    /// A tier that has just been too slow for one lookup does not hold up the next.
    fn is_open(&self, state: &State, tier: usize) -> bool {
        !state.is_closed
            && state.readable().contains(tier)
            && state.traffic[tier].shared.late_lookups == 0
            && Instant::now() < self.deadline(tier)
    }

    fn deadline(&self, tier: usize) -> Instant {
        self.start + self.hub.tiers[tier].lookup_timeout
    }

    /// What the index lacks of the next `chunks`, each with its position.
    fn batch(
        &mut self,
        chunks: impl Iterator<Item = usize>,
        groups: &Groups,
    ) -> Vec<(usize, Meta)> {
        let (state, mut batch) = (self.hub.state.lock(), Vec::new());
        let size = BATCHES[self.batches.min(BATCHES.len() - 1)];
        self.batches += 1;
        for chunk in chunks {
            if batch.len() >= size {
                break;
            }
            for (&(group, _), rank) in
                groups.iter().flat_map(|it| (0..it.1).map(move |rank| (it, rank)))
            {
                let key = offset(self.chain.keys()[chunk], group, rank);
                if is_lacking(&state, &key) {
                    batch.push((chunk, Meta::of_rank(self.chain, chunk, group, rank)));
                }
            }
        }
        batch
    }

    /// Asks each tier in turn for what is still lacking, and gives what none of them has.
    async fn ask(&self, mut batch: Vec<(usize, Meta)>) -> Vec<(usize, Meta)> {
        for tier in self.shared.iter() {
            let metas: Vec<_> = {
                let state = self.hub.state.lock();
                let metas =
                    batch.iter().map(|(_, meta)| meta).filter(|_| self.is_open(&state, tier));
                metas
                    .filter(|meta| {
                        state.traffic[tier]
                            .shared
                            .is_worth_asking(&meta.key, state.index.now().real)
                    })
                    .cloned()
                    .collect()
            };
            // Tasks, so that a late answer still counts for the tier, and for the next lookup.
            let calls = metas.chunks(self.hub.tiers[tier].max_batch());
            let calls = calls.map(|batch| {
                ask_tier(self.hub.clone(), tier, batch.to_vec(), Some(self.deadline(tier)))
            });
            let calls = join_all(calls.map(|call| self.hub.runtime.spawn(call)));
            let _ = timeout_at(self.deadline(tier), calls).await;
            let state = self.hub.state.lock();
            batch.retain(|(_, meta)| is_lacking(&state, &meta.key));
        }
        batch
    }
}

fn is_lacking(state: &State, key: &Key) -> bool {
    !state.index.entries().get(key).confirmed().meets(state.readable())
}

/// Asks a tier for these ranks, and enters those that it has. A lookup waits until the `deadline`.
pub(super) async fn ask_tier(
    hub: Arc<Hub>,
    tier: usize,
    metas: Vec<Meta>,
    deadline: Option<Instant>,
) {
    if metas.is_empty() {
        return;
    }
    let asked_at = hub.state.lock().stamps.latest();
    let keys = metas.iter().map(|meta| shared_key(meta.key, meta.owner)).collect();
    let mut call = Box::pin(hub.tiers[tier].contains(keys));
    let on_time = match deadline {
        Some(deadline) => timeout_at(deadline, &mut call).await,
        None => Ok((&mut call).await),
    };
    let Outcome { result: answers, overdue, .. } = match on_time {
        Ok(outcome) => outcome,
        Err(_) => {
            hub.state.lock().traffic[tier].shared.late_lookups += 1;
            let outcome = call.await;
            hub.state.lock().traffic[tier].shared.late_lookups -= 1;
            outcome
        }
    };
    let longest = MAX_PAYLOAD.min(hub.pool.capacity() as usize);
    let mut state = hub.state.lock();
    outage::judge(&mut state, tier, Access::Lookup, &answers, overdue.is_some());
    for (meta, answer) in metas.into_iter().zip(answers) {
        match answer {
            // A clear may have removed it since.
            _ if state.marks.voids(meta.owner, asked_at) => {}
            Ok(Some(len @ 1..)) if len <= longest => {
                _ = state.enter(tier, &Meta { len, ..meta }, None)
            }
            Ok(Some(0)) => state.found_damaged(tier, meta.key),
            Err(error) if error.kind() == ErrorKind::Damaged => state.found_damaged(tier, meta.key),
            _ => {}
        }
    }
}
