//! Asks shared tiers for the chunks that a lookup lacks, and enters their answers in the index.
//!
//! Keys go out in batches, all of a batch at once. The first is small, since most prompts are new
//! where the local tiers end.
//!
//! A record may have one of several names, after a change of key or of compression. A prompt's
//! chunks mostly have the same, so the others are tried only where a run under one name ends.

use std::{ops::Range, sync::Arc};

use futures_util::future::join_all;
use kvrack_backend::{ErrorKind, Key};
use kvrack_chunk::{Chain, Meta, offset};
use kvrack_index::TierSet;
use tokio::time::{Instant, timeout_at};

use super::{sampling, upload::ask};
use crate::{
    expiry,
    hub::Hub,
    outage,
    state::State,
    tier::{Access, Head, Outcome, Question, Tier},
};

/// The keys in each batch. The last figure repeats.
const BATCHES: [usize; 4] = [4, 128, 256, 512];

/// A lookup of more keys than fill this many calls [samples](sampling) the ranks.
const CALLS_IN_FULL: usize = 4;

pub(crate) struct SharedLookup<'a> {
    hub: &'a Arc<Hub>,
    chain: &'a Chain,
    shared: TierSet,
    start: Instant,
    batches: usize,
    /// By tier, the name to try first.
    names: [u8; TierSet::MAX],
}

/// The numbers of some groups of a chain, each with its ranks.
type Groups = [(u8, u16)];

impl<'a> SharedLookup<'a> {
    /// `None` if there is no tier to ask.
    pub(crate) fn begin(hub: &'a Arc<Hub>, chain: &'a Chain) -> Option<Self> {
        let shared = hub.tiers_where(Tier::is_shared);
        (!shared.is_empty()).then(|| {
            expiry::expire_all(&mut hub.state.lock());
            Self { hub, chain, shared, start: Instant::now(), batches: 0, names: [0; TierSet::MAX] }
        })
    }

    /// For a claim: as far into `range` as the chunks have no gap.
    pub(crate) async fn of_part(mut self, range: Range<usize>) {
        self.forward(range, &[(0, 1)], false).await;
    }

    /// For a lookup. Full attention bounds the prefix, and windows then matter only near its end.
    pub(crate) async fn of_prefix(mut self) {
        let (mut full, mut windowed, mut widest) = (Vec::new(), Vec::new(), 0);
        for (number, group) in self.chain.groups().into_iter().enumerate() {
            let kind = if group.window.is_some() { &mut windowed } else { &mut full };
            kind.push((number as u8, group.ranks));
            widest = widest.max(group.window.unwrap_or(0));
        }
        let mut bound = self.chain.len();
        let ranks: usize = full.iter().map(|(_, ranks)| usize::from(*ranks)).sum();
        let call = self.shared.iter().map(|tier| self.hub.tiers[tier].max_batch()).min();
        if ranks > full.len() && bound * ranks > CALLS_IN_FULL * call.unwrap_or(0) {
            bound = self.forward(0..bound, &full, true).await;
        }
        let bound = self.forward(0..bound, &full, false).await;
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
            let batch = self.batch((floor..asked_from).rev(), &windowed, false);
            asked_from = batch.last().map_or(floor, |(chunk, _)| *chunk);
            self.ask(batch, true).await;
        }
    }

    /// Asks from the start of `range` until a chunk is nowhere, and gives that chunk.
    async fn forward(&mut self, mut range: Range<usize>, groups: &Groups, samples: bool) -> usize {
        while self.can_ask() && !range.is_empty() {
            let batch = self.batch(range.clone(), groups, samples);
            let end = batch.last().map_or(range.end, |(last, _)| last + 1);
            let gap = self.ask(batch, false).await.first().map(|(gap, _)| *gap);
            if samples {
                let found = range.start..gap.unwrap_or(end);
                sampling::infer(self.hub, self.chain, groups, found);
            }
            if let Some(gap) = gap {
                return gap;
            }
            range.start = end;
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
            && state.responsive().contains(tier)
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
        samples: bool,
    ) -> Vec<(usize, Meta)> {
        let (state, mut batch) = (self.hub.state.lock(), Vec::new());
        let size = BATCHES[self.batches.min(BATCHES.len() - 1)];
        self.batches += 1;
        for chunk in chunks {
            if batch.len() >= size {
                break;
            }
            let ranks_of = |&(group, ranks): &(u8, u16)| {
                let sample = sampling::rank_of(chunk, ranks);
                (if samples { sample..sample + 1 } else { 0..ranks }).map(move |rank| (group, rank))
            };
            for (group, rank) in groups.iter().flat_map(ranks_of) {
                let key = offset(self.chain.keys()[chunk], group, rank);
                if is_lacking(&state, &key) {
                    batch.push((chunk, Meta::of_rank(self.chain, chunk, group, rank)));
                }
            }
        }
        batch
    }

    /// Asks each tier in turn for what is still lacking, and gives what none of them has. Only in a
    /// batch that `has_gaps` does anything matter after the first such chunk.
    async fn ask(&mut self, mut batch: Vec<(usize, Meta)>, has_gaps: bool) -> Vec<(usize, Meta)> {
        for tier in self.shared.iter() {
            let codec = &self.hub.tiers[tier].codec;
            let mut is_asked = vec![false; codec.names().into()];
            // Without a codec, a further round trip for other names would mostly be in vain.
            let is_mixed =
                |state: &State| !codec.is_plain() || state.traffic[tier].shared.has_other_names;
            while let Some((_, first)) = batch.first().cloned() {
                let (mut questions, asks_all) =
                    (Vec::new(), has_gaps && is_mixed(&self.hub.state.lock()));
                for (name, is_asked) in (0..).zip(&mut is_asked).filter(|(_, is_asked)| !**is_asked)
                {
                    *is_asked = asks_all || name == self.names[tier];
                    let asked = if *is_asked { &batch[..] } else { &batch[..1] };
                    questions.extend(asked.iter().map(|(_, meta)| (meta.clone(), name)));
                }
                self.ask_one(tier, questions).await;
                let state = self.hub.state.lock();
                batch.retain(|(_, meta)| is_lacking(&state, &meta.key));
                if is_lacking(&state, &first.key) || !is_mixed(&state) || !is_asked.contains(&false)
                {
                    break;
                }
                self.names[tier] = state.stored(tier, &first.key).name;
            }
        }
        batch
    }

    async fn ask_one(&self, tier: usize, mut questions: Vec<(Meta, u8)>) {
        {
            let state = self.hub.state.lock();
            let (view, now) = (&state.traffic[tier].shared, state.index.now().real);
            let is_open = self.is_open(&state, tier);
            questions.retain(|(meta, _)| is_open && view.is_worth_asking(&meta.key, now));
        }
        // Tasks, so that a late answer still counts for the tier, and for the next lookup.
        let calls = questions.chunks(self.hub.tiers[tier].max_batch());
        let calls = calls
            .map(|it| ask_tier(self.hub.clone(), tier, it.to_vec(), Some(self.deadline(tier))));
        let calls = join_all(calls.map(|call| self.hub.runtime.spawn(call)));
        let _ = timeout_at(self.deadline(tier), calls).await;
    }
}

fn is_lacking(state: &State, key: &Key) -> bool {
    !state.index.entries().get(key).confirmed().meets(state.responsive())
}

/// Asks a tier for these ranks, each under one name, and enters those that it has. A lookup waits
/// until the `deadline`.
pub(super) async fn ask_tier(
    hub: Arc<Hub>,
    tier: usize,
    metas: Vec<(Meta, u8)>,
    deadline: Option<Instant>,
) {
    if metas.is_empty() {
        return;
    }
    let marks = hub.marks();
    let question = |(meta, name): &(Meta, u8)| Question {
        meta: meta.clone(),
        name: *name,
        needs_generation: marks.limits_shared(meta.owner),
    };
    let mut call = Box::pin(ask(&hub, tier, metas.iter().map(question).collect()));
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
    let mut state = hub.state.lock();
    outage::judge(&mut state, tier, Access::Lookup, &answers, overdue.is_some());
    for ((meta, name), answer) in metas.into_iter().zip(answers) {
        let is_admitted = |generation| match generation {
            Some(generation) => state.marks.admits_shared(meta.owner, generation),
            // A clear may have come since the question.
            None => !state.marks.limits_shared(meta.owner),
        };
        match answer {
            _ if state.is_being_cleared(meta.owner) => {}
            Ok(Some(Head { len, stored, generation })) if is_admitted(generation) => {
                state.traffic[tier].shared.has_other_names |= name > 0;
                state.enter(tier, &Meta { len, ..meta }, stored, None);
            }
            // Damage under another name must not hide the record that this host would write.
            Err(error) if error.kind() == ErrorKind::Damaged && name == 0 => {
                state.found_damaged(tier, meta.key);
            }
            _ => {}
        }
    }
}
