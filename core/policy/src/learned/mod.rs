//! `learned`: gives up the end of the prompt that promises the fewest hits for the time it is held.
//!
//! `history` cuts each request into visits, and sees when they are reused. `model` learns from those
//! how the chance of a reuse changes with age. `forest` has the chunks that can go. It evicts as
//! `lru` does unless another chunk looks worse by a `margin`, which depends on how it has fared.

mod age;
mod forecast;
mod forest;
mod history;
mod margin;
mod model;
mod network;
mod odds;
mod saved;
mod shadow;
mod table;
#[cfg(test)]
mod tests;
mod visit;
mod window;

use std::{cmp::Reverse, mem, time::Duration};

use kvrack_backend::{Candidate, ChunkId, Completion, EvictionPolicy, Key, Parent, Reason};

pub(crate) use self::forecast::Forecast;
use self::{
    age::{ages_of, span_of},
    forest::{Forest, Node},
    history::{History, fingerprint_of},
    model::Model,
    odds::Outcome,
    saved::Saved,
    visit::{Part, Reply, Visit},
};
use crate::ordered::{Order, Ordered};

/// The least time between requests, in milliseconds. Where the clock stands still, they are one.
const TICK: u64 = 16;
/// For this long at least, a store belongs to the lookup of its chain.
const SAME_REQUEST: Duration = Duration::from_secs(60);
const FEWEST_REUSES: u64 = 32;
/// The visits that it learns from at each request, and at each of the first requests.
const TRAINING_STEPS: u64 = 24;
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
    /// The greatest age that an earlier run has seen, if its model was loaded.
    loaded_age: Option<u64>,
    restored: u32,
    evicted: usize,
    worst: Vec<ChunkId>,
    /// The leaf to go next, if it is no better than the one that was last chosen.
    next: Option<ChunkId>,
    chosen: Option<Score>,
    newest: Option<ChunkId>,
    /// Whether the newest lacks its parent, and so is of no use.
    is_orphan: bool,
    lru: Ordered,
    /// The count of requests at the latest completion.
    completed_at: Option<u64>,
    /// The mean number of ids for a chunk in the latest hits. Each layer group has one of its own.
    ids_a_chunk: f32,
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
            loaded_age: None,
            restored: 0,
            evicted: 0,
            worst: Vec::new(),
            next: None,
            chosen: None,
            newest: None,
            is_orphan: false,
            lru: Ordered::new(Order::Lru),
            completed_at: None,
            ids_a_chunk: 1.0,
        }
    }
}

impl Learned {
    fn request(&mut self, keys: &[Key], now: Duration, is_lookup: bool) {
        if keys.is_empty() {
            return;
        }
        self.end_period(now);
        self.now = (self.now + TICK).max(milliseconds(now));
        self.history.shadow.fit((self.forest.len() as f32 / self.ids_a_chunk) as usize);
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
        let steps =
            if self.requests < FIRST_REQUESTS { FIRST_TRAINING_STEPS } else { TRAINING_STEPS };
        let hears_of_replies =
            self.completed_at.is_some_and(|at| self.requests - at < RECENT as u64);
        for _ in 0..steps {
            // Long runs matter more.
            let Some((one, other)) = self.sample().zip(self.sample()) else { break };
            let mut visit = std::cmp::max_by_key(one, other, |visit| visit.len);
            // The model is asked both before a reply has ended and after. For the first it learns
            // from all visits alike, since those with no known reply are mostly the quickly reused.
            if !hears_of_replies || self.random.bool() {
                visit.turn.reply = Reply::default();
            } else if !visit.turn.reply.is_known() && visit.part != Part::Shared {
                continue;
            }
            // Only spans that have ended count, or a reuse would be seen sooner than its absence.
            let ended = span_of(self.now - visit.at);
            let reused = visit.reused.map(usize::from).filter(|span| *span < ended);
            let (first, spans) = (visit.turn.reply.ended.into(), reused.unwrap_or(ended));
            self.model.learn(&visit, Outcome { first, spans, reused: reused.is_some() });
        }
        self.model.end_request(self.requests);
    }

    fn sample(&mut self) -> Option<Visit> {
        let visits = &self.history.visits;
        let among = if self.random.u8(..4) == 0 { visits.len() } else { visits.len().min(RECENT) };
        visits.get(visits.len() - 1 - self.random.usize(..among)).copied()
    }

    /// The greatest age that the model knows of, once it has seen enough reuse to be asked.
    fn known_age(&self) -> Option<u64> {
        let first = self.history.visits.get(0).filter(|_| self.history.reuses >= FEWEST_REUSES);
        first.map(|visit| self.now - visit.at).max(self.loaded_age)
    }

    fn score(&mut self, id: ChunkId) -> Option<Score> {
        let known_age = self.known_age();
        let (node, history) = (self.forest.node(id)?, &self.history);
        if node.fresh_until <= self.now
            && let Some(oldest) = known_age
        {
            (node.worth, node.fresh_until) = match history.visit(node.visit) {
                None => (0.0, u64::MAX),
                Some(visit) => {
                    let age = self.now - visit.at;
                    let ages = ages_of(span_of(age));
                    let worth = self.model.predict(visit).worth(age, oldest);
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

fn milliseconds(time: Duration) -> u64 {
    time.as_millis().min((u64::MAX / 2).into()) as u64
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

    fn complete(&mut self, request: &Completion, now: Duration) {
        let now = self.now.max(milliseconds(now));
        if self.history.complete(request, now).is_some() {
            self.completed_at = Some(self.requests);
        }
    }

    fn insert(&mut self, chunk: &Candidate, now: Duration) {
        self.lru.insert(chunk, now);
        (self.newest, self.is_orphan) = (Some(chunk.id), chunk.parent == Parent::Absent);
        let visit = self.history.set_evicted(fingerprint_of(&chunk.key), false);
        let visit = visit.filter(|_| !self.is_orphan);
        self.add(chunk, visit.unwrap_or(self.history.before_all(self.restored + 1)));
    }

    fn restore(&mut self, chunk: &Candidate, now: Duration) {
        self.lru.restore(chunk, now);
        self.restored += 1;
        self.add(chunk, self.history.before_all(self.restored));
    }

    fn touch(&mut self, chain: &[ChunkId], now: Duration) {
        self.lru.touch(chain, now);
        self.is_orphan = false;
        let (mut chunks, mut before) = (0, None);
        for (at, id) in chain.iter().enumerate() {
            let Some(node) = self.forest.node(*id) else { continue };
            chunks += usize::from(before.replace(node.fingerprint) != Some(node.fingerprint));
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
        if chunks > 0 {
            self.ids_a_chunk += (chain.len() as f32 / chunks as f32 - self.ids_a_chunk) / 16.0;
        }
    }

    fn victim(&mut self, evictable: &dyn Fn(ChunkId) -> bool, now: Duration) -> Option<ChunkId> {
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
        let ((worth, Reverse(behind)), id) = newest.unwrap_or((score, id));
        if self.history.shadow.share_of(behind) == 0.0 {
            return Some(id);
        }
        let oldest = self.lru.victim(evictable, now);
        // When the tier first fills, no reuse has been seen at the ages at which `lru` still hits.
        let filling_time = self.history.visits.get(0).map_or(0, |first| self.now - first.at);
        let is_early =
            self.evicted < self.forest.len() / 4 && self.loaded_age < Some(2 * filling_time);
        let limit = f32::from_bits(worth) * self.history.margin.ratio();
        let oldest = self.scored_leaf(oldest, evictable);
        Some(
            oldest
                .filter(|((its, _), _)| is_early || f32::from_bits(*its) <= limit)
                .map_or(id, |it| it.1),
        )
    }

    fn remove(&mut self, id: ChunkId, reason: Reason, now: Duration) {
        self.lru.remove(id, reason, now);
        if reason == Reason::Evicted {
            self.evicted += 1;
            // A chunk can hit without its part of a window, and those parts have no parent.
            let is_needed = |node: &&mut Node| node.has_parent() || self.ids_a_chunk < 1.01;
            if let Some(node) = self.forest.node(id).filter(is_needed) {
                self.history.set_evicted(node.fingerprint, true);
            }
        }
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

    fn save(&self) -> Option<Vec<u8>> {
        let (model, requests) = (self.model.clone(), self.requests);
        Some(Saved { model, requests, oldest: self.known_age()? }.encode())
    }

    fn load(&mut self, saved: &[u8]) {
        if let Some(Saved { model, requests, oldest }) = Saved::decode(saved, self.model.clone()) {
            (self.model, self.requests, self.loaded_age) = (model, requests, Some(oldest));
        }
    }
}
