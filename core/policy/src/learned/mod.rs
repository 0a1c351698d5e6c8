//! `learned`: gives up the end of the prompt that promises the fewest hits for the time it is held.
//!
//! `history` cuts each request into visits, and sees when they are reused. `model` learns from those
//! how the chance of a reuse changes with age. `forest` has the chunks that can go. Until it has
//! seen some reuse, and wherever worths are equal, it does about as `lru` does.

mod age;
mod forecast;
mod forest;
mod history;
mod model;
mod network;
mod odds;
mod table;
#[cfg(test)]
mod tests;
mod visit;
mod window;

use std::{cmp::Reverse, mem, time::Duration};

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Key, Parent, Reason};

pub(crate) use self::forecast::Forecast;
use self::{
    age::{ages_of, span_of},
    forest::Forest,
    history::{History, fingerprint_of},
    model::Model,
    odds::Outcome,
};

/// The least time between requests, in milliseconds. Where the clock stands still, they are one.
const TICK: u64 = 16;
/// For this long at least, a store belongs to the lookup of its chain.
const SAME_REQUEST: Duration = Duration::from_secs(60);
const FEWEST_REUSES: u64 = 32;
/// The visits that it learns from at each request, and at each of the first requests.
const TRAINING_STEPS: u64 = 16;
const FIRST_TRAINING_STEPS: u64 = 64;
const FIRST_REQUESTS: u64 = 1000;
/// Three steps in four are from this many of the latest visits, so that a large tier adapts too.
const RECENT: usize = 8192;
/// The leaves that are sampled for one choice, and how many of the worst are kept for the next.
const SAMPLED: usize = 32;
const KEPT: usize = 8;

/// The lowest goes first: by worth, whose bits sort as it does, and then by the time of its visit.
type Score = (u32, Reverse<u32>);

pub(super) struct Learned {
    history: History,
    model: Model,
    forest: Forest,
    random: fastrand::Rng,
    /// It runs ahead of the clock while requests come faster than ticks.
    now: u64,
    /// The clock when the present period of `SAME_REQUEST` began, and `now` at that start and the one before.
    period: (Duration, [u64; 2]),
    requests: u64,
    restored: u32,
    evicted: usize,
    worst: Vec<ChunkId>,
    /// The leaf to go next, if it is no better than the one that was last chosen.
    next: Option<ChunkId>,
    chosen: Option<Score>,
    newest: Option<ChunkId>,
    /// Whether the newest lacks its parent, and so is of no use.
    is_orphan: bool,
}

impl Default for Learned {
    fn default() -> Self {
        // The same requests give the same choices, so that a plan holds for a replay.
        let (mut random, mut history) = (fastrand::Rng::with_seed(1), History::default());
        history.fill(0);
        Self {
            history,
            model: Model::new(&mut random),
            forest: Forest::default(),
            random,
            now: 0,
            period: (Duration::ZERO, [0; 2]),
            requests: 0,
            restored: 0,
            evicted: 0,
            worst: Vec::new(),
            next: None,
            chosen: None,
            newest: None,
            is_orphan: false,
        }
    }
}

impl Learned {
    fn request(&mut self, keys: &[Key], now: Duration, is_lookup: bool) {
        if keys.is_empty() {
            return;
        }
        self.end_period(now);
        self.now = (self.now + TICK).max(now.as_millis().min((u64::MAX / 2).into()) as u64);
        self.history.add(keys, self.now, is_lookup, &mut self.random);
        (self.requests, self.chosen) = (self.requests + 1, None);
        if self.history.reuses > 0 {
            self.learn();
        }
    }

    fn end_period(&mut self, clock: Duration) {
        let (began, [_, start]) = self.period;
        match clock.saturating_sub(began) {
            passed if passed >= 2 * SAME_REQUEST => self.period = (clock, [self.now; 2]),
            passed if passed >= SAME_REQUEST => self.period = (clock, [start, self.now]),
            _ => {}
        }
    }

    fn learn(&mut self) {
        let visits = &self.history.visits;
        let mut sample = || {
            let among =
                if self.random.u8(..4) == 0 { visits.len() } else { visits.len().min(RECENT) };
            visits.get(visits.len() - 1 - self.random.usize(..among))
        };
        for _ in
            0..if self.requests < FIRST_REQUESTS { FIRST_TRAINING_STEPS } else { TRAINING_STEPS }
        {
            // Long runs matter more.
            let Some((one, other)) = sample().zip(sample()) else { break };
            let visit = std::cmp::max_by_key(one, other, |visit| visit.len);
            // Only spans that have ended count, or a reuse would be seen sooner than its absence.
            let ended = span_of(self.now - visit.at);
            let reused = visit.reused.map(usize::from).filter(|span| *span < ended);
            self.model
                .learn(visit, Outcome { spans: reused.unwrap_or(ended), reused: reused.is_some() });
        }
        self.model.end_request(self.requests);
    }

    fn score(&mut self, id: ChunkId) -> Option<Score> {
        let (node, history) = (self.forest.node(id)?, &self.history);
        if node.fresh_until <= self.now && history.reuses >= FEWEST_REUSES {
            (node.worth, node.fresh_until) =
                match history.visit(node.visit).zip(history.visits.get(0)) {
                    None => (0.0, u64::MAX),
                    Some((visit, oldest)) => {
                        let age = self.now - visit.at;
                        let ages = ages_of(span_of(age));
                        let worth = self.model.predict(visit).worth(age, self.now - oldest.at);
                        (worth, self.now + (ages.end - ages.start) / 2)
                    }
                };
        }
        // Until the tier has turned over once, too little is known of old ages to refuse what is new.
        let is_spared = self.evicted < history.chunks
            && history.visit(node.visit).is_some_and(|it| it.at == self.now);
        let worth = if is_spared { f32::INFINITY } else { node.worth };
        Some((worth.to_bits(), Reverse(history.behind(node.visit))))
    }

    /// The worst of those that were bad before and of some more, or else of all that can go.
    fn choose(&mut self, evictable: &dyn Fn(ChunkId) -> bool) -> Option<(Score, ChunkId)> {
        let (mut ids, leaves) = (mem::take(&mut self.worst), &self.forest.leaves);
        let all = || leaves.iter().copied().map(ChunkId);
        let sample = |_| leaves.get(self.random.u32(..leaves.len())).copied().map(ChunkId);
        match leaves.len() as usize <= SAMPLED {
            true => ids = all().collect(),
            false => ids.extend((0..SAMPLED).filter_map(sample)),
        }
        ids.retain(|id| self.forest.is_leaf(*id) && evictable(*id));
        if ids.is_empty() {
            let leaves = self.forest.leaves.iter().copied().map(ChunkId);
            ids.extend(leaves.filter(|id| evictable(*id)).take(SAMPLED));
        }
        if ids.is_empty() {
            ids.extend(self.forest.ids().filter(|id| evictable(*id)).take(SAMPLED));
        }
        // A window's chunks are all leaves, and the last of them are those that a hit needs.
        let mut scored: Vec<_> = (ids.into_iter())
            .filter_map(|id| Some((self.score(id)?, self.forest.node(id)?.serial, id)))
            .collect();
        scored.sort_unstable();
        scored.dedup();
        self.worst = scored.iter().take(KEPT).map(|(.., id)| *id).collect();
        scored.first().map(|(score, _, id)| (*score, *id))
    }

    fn scored_leaf(
        &mut self,
        id: Option<ChunkId>,
        evictable: &dyn Fn(ChunkId) -> bool,
    ) -> Option<(Score, ChunkId)> {
        let id = id.filter(|id| self.forest.is_leaf(*id) && evictable(*id))?;
        Some((self.score(id)?, id))
    }

    fn add(&mut self, chunk: &Candidate, visit: u32) {
        self.forest.insert(chunk.id, chunk.parent, fingerprint_of(&chunk.key), visit);
        self.history.fit(self.forest.len());
    }
}

impl EvictionPolicy for Learned {
    fn look_up(&mut self, keys: &[Key], now: Duration) {
        self.request(keys, now, true);
    }

    fn store(&mut self, keys: &[Key], now: Duration) {
        let last = keys.last().and_then(|key| self.history.number_of(fingerprint_of(key)));
        if last.is_none() && self.history.continue_request(keys) {
            return;
        }
        let seen = last
            .and_then(|number| self.history.visit(number))
            .filter(|visit| visit.is_lookup)
            .map(|visit| visit.at);
        self.end_period(now);
        if seen.is_none_or(|at| at <= self.period.1[0]) {
            self.request(keys, now, false);
        }
    }

    fn insert(&mut self, chunk: &Candidate, _: Duration) {
        (self.newest, self.is_orphan) = (Some(chunk.id), chunk.parent == Parent::Absent);
        let visit =
            (!self.is_orphan).then(|| self.history.number_of(fingerprint_of(&chunk.key))).flatten();
        self.add(chunk, visit.unwrap_or(self.history.before_all(self.restored + 1)));
    }

    fn restore(&mut self, chunk: &Candidate, _: Duration) {
        self.restored += 1;
        self.add(chunk, self.history.before_all(self.restored));
    }

    fn touch(&mut self, chain: &[ChunkId], _: Duration) {
        self.is_orphan = false;
        for (at, id) in chain.iter().enumerate() {
            let Some(node) = self.forest.node(*id) else { continue };
            let latest = self
                .history
                .request
                .get(at)
                .filter(|(fingerprint, _)| *fingerprint == node.fingerprint);
            let visit = latest
                .map(|(_, visit)| *visit)
                .or_else(|| self.history.number_of(node.fingerprint));
            if let Some(visit) = visit.filter(|visit| *visit != node.visit) {
                (node.visit, node.fresh_until) = (visit, 0);
            }
        }
    }

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, _: Duration) -> Option<ChunkId> {
        self.history.fill(self.forest.len());
        if let Some(orphan) = self.newest.filter(|id| self.is_orphan && evictable(*id)) {
            return Some(orphan);
        }
        let next = self.scored_leaf(self.next, evictable);
        let next = next.filter(|(score, _)| Some(*score) <= self.chosen);
        let (score, id) = next.or_else(|| self.choose(evictable))?;
        (self.chosen, self.next) = (Some(score), Some(id));
        // Only once, since a large chunk that was turned away later would have evicted for nothing.
        let newest = self.newest.take();
        let newest = self.scored_leaf(newest, evictable).filter(|(its, _)| *its < score);
        Some(newest.map_or(id, |(_, newest)| newest))
    }

    fn remove(&mut self, id: ChunkId, reason: Reason, _: Duration) {
        self.evicted += usize::from(reason == Reason::Evicted);
        let new_leaf = self.forest.remove(id);
        self.newest.take_if(|newest| *newest == id);
        if self.next == Some(id) {
            self.next = new_leaf;
        }
        if let Some(new_leaf) = new_leaf {
            self.worst.retain(|worst| *worst != id);
            self.worst.truncate(KEPT);
            self.worst.push(new_leaf);
        }
    }
}
