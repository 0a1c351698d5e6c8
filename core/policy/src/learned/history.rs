//! The latest requests, cut into visits, whether or not their chunks are still cached.

use kvrack_backend::{Completion, Key};

use super::{
    age::span_of,
    margin::Margin,
    shadow::Shadow,
    table::{Entry, Table, VISIT_BITS},
    visit::{Level, Part, Turn, Visit, level},
    window::Window,
};

/// What is remembered for each chunk that the tier holds.
const ENTRIES_A_CHUNK: usize = 16;
const VISITS_A_CHUNK: usize = 4;
/// A smaller tier remembers as much as one of this size.
const FEWEST_CHUNKS: usize = 1024;
const MOST_VISITS: usize = 1 << (VISIT_BITS - 1);

pub(super) fn fingerprint_of(key: &Key) -> u32 {
    key.as_bytes().first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes))
}

#[derive(Default)]
pub(super) struct History {
    table: Table,
    /// The latest is last.
    pub(super) visits: Window<Visit>,
    /// The number of the latest visit. Numbers wrap around.
    latest: u32,
    /// The fingerprint and the visit of each chunk of the latest request, which spares a look at the table.
    pub(super) request: Vec<(u32, u32)>,
    /// The size of tier that it has room for.
    pub(super) chunks: usize,
    /// How many visits have been reused.
    pub(super) reuses: u64,
    pub(super) shadow: Shadow,
    pub(super) margin: Margin,
}

impl History {
    /// While a tier fills, little more than its own chunks needs remembering.
    pub(super) fn fit(&mut self, chunks: usize) {
        if self.table.len() < chunks * 2 {
            self.table.grow_to(chunks * 4);
        }
        self.table.grow_a_step(self.latest);
        self.chunks = self.chunks.max(chunks);
    }

    /// The tier is full with this many chunks. Growing seldom leaves the heap few holes.
    pub(super) fn fill(&mut self, chunks: usize) {
        let entries = chunks.max(FEWEST_CHUNKS) * ENTRIES_A_CHUNK;
        if self.table.len() < entries - entries / 4 {
            self.chunks = self.chunks.max(chunks).max(FEWEST_CHUNKS);
            self.table.grow_to(entries);
        }
    }

    /// The number of a chunk's last visit.
    pub(super) fn number_of(&self, fingerprint: u32) -> Option<u32> {
        Some(self.table.get(fingerprint, self.latest)).filter(|it| it.uses > 0).map(|it| it.visit)
    }

    pub(super) fn visit(&self, number: u32) -> Option<&Visit> {
        self.visits.get(self.position(number)?)
    }

    /// How many visits have come since.
    pub(super) fn behind(&self, number: u32) -> u32 {
        self.latest.wrapping_sub(number)
    }

    /// A number for what is older, by this `much`, than any visit.
    pub(super) fn before_all(&self, much: u32) -> u32 {
        self.latest.wrapping_sub(MOST_VISITS as u32).wrapping_sub(much)
    }

    pub(super) fn add(
        &mut self,
        keys: &[Key],
        now: u64,
        is_lookup: bool,
        random: &mut fastrand::Rng,
    ) {
        let mut entries: Vec<_> =
            keys.iter().map(|key| self.table.get(fingerprint_of(key), self.latest)).collect();
        self.request.clear();
        self.request.shrink_to(4 * keys.len().max(1024));
        self.compare_with_lru(&entries);
        self.note_reuses(&entries, now);
        let turn = self.turn(&mut entries, now);
        // A chunk was used no less often than those after it, though it may have been forgotten.
        for at in (1..entries.len()).rev() {
            entries[at - 1].uses = entries[at - 1].uses.max(entries[at].uses);
        }
        let shared = entries.iter().rposition(|entry| entry.forks > 1).map_or(0, |at| at + 1);
        let turn =
            Turn { shared: level(shared), len: keys.len().try_into().unwrap_or(u16::MAX), ..turn };
        let kind = |at: usize| match (at < shared, at + 1 == keys.len(), entries[at].uses) {
            (true, _, uses) => (Part::Shared, (uses + 1).ilog2()),
            (_, false, 0) => (Part::New, 0),
            (_, false, _) => (Part::Old, 0),
            (_, true, 0) => (Part::NewEnd, 0),
            (_, true, _) => (Part::OldEnd, 0),
        };
        let mut start = 0;
        while start < entries.len() {
            let of_run @ (part, _) = kind(start);
            let end =
                (start..entries.len()).find(|at| kind(*at) != of_run).unwrap_or(entries.len());
            let (run, last) = (&entries[start..end], &entries[end - 1]);
            let visit = Visit {
                at: now,
                is_lookup,
                probe: run[random.usize(..run.len())].fingerprint,
                reused: None,
                part,
                len: level(run.len()),
                gap: self.last_visit(last).map_or(0, |it| span_of(now - it.at) as Level + 1),
                uses: level(last.uses.into()),
                turn: if part == Part::Shared { Turn::default() } else { turn },
            };
            self.push(visit, run);
            start = end;
        }
    }

    /// Counts the unknown keys at the end of `keys` as part of the lookup that they follow, as the
    /// chunks that a request generates are. It is false if there are none, or no such lookup.
    pub(super) fn continue_request(&mut self, keys: &[Key]) -> bool {
        let entry = |key| self.table.get(fingerprint_of(key), self.latest);
        let Some(deepest) = keys.iter().rposition(|key| entry(key).uses > 0) else { return false };
        let (last, generated) = (entry(&keys[deepest]), &keys[deepest + 1..]);
        let is_end = |it: &Visit| it.is_lookup && matches!(it.part, Part::NewEnd | Part::OldEnd);
        if generated.is_empty() || !self.visit(last.visit).is_some_and(is_end) {
            return false;
        }
        for key in generated {
            self.table.set(
                Entry { fingerprint: fingerprint_of(key), uses: 1, forks: 0, ..last },
                self.latest,
            );
        }
        self.shadow.add(self.behind(last.visit), generated.len());
        true
    }

    /// Gives the lengths of a request to its visits, unless a later one has used its last chunk.
    pub(super) fn complete(&mut self, request: &Completion, now: u64) -> Option<()> {
        let last = self.position(self.number_of(fingerprint_of(&request.key))?)?;
        let &Visit { at, mut turn, part, .. } = self.visits.get(last)?;
        if !matches!(part, Part::NewEnd | Part::OldEnd) || turn.reply.is_known() {
            return None;
        }
        turn.complete(request, now - at);
        for position in (0..=last).rev() {
            match self.visits.get_mut(position) {
                Some(visit) if visit.at == at && visit.part != Part::Shared => visit.turn = turn,
                _ => break,
            }
        }
        Some(())
    }

    /// Notes whether the policy has given a chunk up, and gives the number of its last visit.
    pub(super) fn set_evicted(&mut self, fingerprint: u32, is_evicted: bool) -> Option<u32> {
        let entry = Some(self.table.get(fingerprint, self.latest)).filter(|it| it.uses > 0)?;
        if entry.is_evicted != is_evicted {
            self.table.set(Entry { is_evicted, ..entry }, self.latest);
        }
        Some(entry.visit)
    }

    fn compare_with_lru(&mut self, entries: &[Entry]) {
        let known = || entries.iter().take_while(|entry| entry.uses > 0);
        let ours = known().take_while(|entry| !entry.is_evicted).count() as f32;
        let theirs: f32 = known().map(|it| self.shadow.share_of(self.behind(it.visit))).sum();
        let lead = if self.shadow.is_full() { ours - theirs } else { (ours - theirs).min(0.0) };
        let replaced = (entries.len() as f32 - theirs) / self.chunks.max(FEWEST_CHUNKS) as f32;
        self.margin.count(lead, replaced);
    }

    fn note_reuses(&mut self, entries: &[Entry], now: u64) {
        for entry in entries.iter().filter(|entry| entry.uses > 0) {
            self.shadow.take_one(self.behind(entry.visit));
            let visit = self.position(entry.visit).and_then(|at| self.visits.get_mut(at));
            if let Some(visit) =
                visit.filter(|it| it.probe == entry.fingerprint && it.reused.is_none())
            {
                visit.reused = Some(span_of(now - visit.at) as u8);
                self.reuses += 1;
            }
        }
    }

    /// A request is the next turn of the one that last used its deepest known chunk, unless another
    /// has gone on from there already.
    fn turn(&self, entries: &mut [Entry], now: u64) -> Turn {
        let (len, deepest) = (entries.len(), entries.iter().rposition(|entry| entry.uses > 0));
        let Some(deepest) = deepest else { return Turn::default() };
        let (entry, is_repeat) = (&mut entries[deepest], deepest + 1 == len);
        let before = self.last_visit(entry).filter(|_| entry.forks == 0 || is_repeat);
        entry.forks += u8::from(!is_repeat);
        before.map_or(Turn::default(), |it| it.turn.next(now - it.at, deepest + 1, len))
    }

    fn push(&mut self, visit: Visit, run: &[Entry]) {
        self.visits.push(visit, self.most_visits());
        self.shadow.push(run.len(), self.most_visits());
        self.latest = self.latest.wrapping_add(1);
        self.request.extend(run.iter().map(|entry| (entry.fingerprint, self.latest)));
        for entry in run {
            self.table
                .set(Entry { visit: self.latest, uses: entry.uses + 1, ..*entry }, self.latest);
        }
    }

    fn last_visit(&self, entry: &Entry) -> Option<&Visit> {
        self.visit(entry.visit).filter(|_| entry.uses > 0)
    }

    fn position(&self, number: u32) -> Option<usize> {
        self.visits.len().checked_sub(self.behind(number) as usize + 1)
    }

    fn most_visits(&self) -> usize {
        (self.chunks * VISITS_A_CHUNK).min(MOST_VISITS)
    }
}
