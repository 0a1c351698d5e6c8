//! One tier with no payloads, for `kvrack plan`. Its policy gets the calls that the index makes
//! when each request is looked up, loaded, and then stored from its first miss on.

use std::{collections::BTreeMap, time::Duration};

use kvrack_backend::{Candidate, ChunkId, Completion, EvictionPolicy, Key, Parent, Reason};

/// A trace does not say when a reply has ended, so replies take this long for each token.
pub const TOKEN_TIME: Duration = Duration::from_millis(30);

/// The names of the built-in policies.
pub fn policies() -> Vec<String> {
    super::built_in().into_iter().map(|(name, _)| name).collect()
}

/// A tier of chunks of one size. A chunk goes by its number, which is its place among the keys.
pub struct Simulation<'a> {
    policy: Box<dyn EvictionPolicy>,
    capacity: usize,
    keys: &'a [Key],
    now: Duration,
    /// By number.
    ids: Vec<Option<ChunkId>>,
    /// By id.
    numbers: Vec<Option<u32>>,
    free: Vec<ChunkId>,
    /// The requests that are being answered, by the time of their end and their last chunk.
    running: BTreeMap<(Duration, u32), Completion>,
    /// For one request, and kept so that none allocates.
    prompt: Vec<Key>,
    held: Vec<ChunkId>,
}

impl<'a> Simulation<'a> {
    /// An empty tier, unless no built-in policy has this name.
    pub fn new(policy: &str, capacity: usize, keys: &'a [Key]) -> Option<Self> {
        let (_, make) = super::built_in().into_iter().find(|(name, _)| name == policy)?;
        Some(Self {
            policy: make(),
            capacity,
            keys,
            now: Duration::ZERO,
            ids: vec![None; keys.len()],
            numbers: Vec::new(),
            free: Vec::new(),
            running: BTreeMap::new(),
            prompt: Vec::new(),
            held: Vec::new(),
        })
    }

    /// Serves a request for the chunks with these numbers, and says how many of them hit.
    ///
    /// # Panics
    ///
    /// If a number has no key.
    pub fn serve(&mut self, chunks: &[u32], at: Duration) -> usize {
        self.now = self.now.max(at);
        let now = self.now;
        while let Some(ended) = self.running.first_entry().filter(|it| it.key().0 <= now) {
            let ((end, _), completion) = ended.remove_entry();
            self.policy.complete(&completion, end);
        }
        self.prompt.clear();
        self.prompt.extend(chunks.iter().map(|chunk| self.keys[*chunk as usize]));
        self.held.clear();
        self.held.extend(chunks.iter().map_while(|chunk| self.ids[*chunk as usize]));
        let hits = self.held.len();
        self.policy.look_up(&self.prompt, now);
        if hits > 0 {
            self.policy.touch(&self.held, now);
        }
        if hits < chunks.len() {
            self.store(chunks, hits, now);
        }
        hits
    }

    /// Gives the lengths of the request that was just served, whose `last` chunk has this number.
    pub fn answer(&mut self, last: u32, prompt_tokens: u32, output_tokens: u32) {
        let completion = Completion::new(self.keys[last as usize], prompt_tokens, output_tokens);
        self.running
            .insert((self.now.saturating_add(TOKEN_TIME * output_tokens), last), completion);
    }

    fn store(&mut self, chunks: &[u32], hits: usize, now: Duration) {
        self.policy.store(&self.prompt, now);
        self.held.extend(chunks[hits..].iter().filter_map(|chunk| self.ids[*chunk as usize]));
        if !self.held.is_empty() {
            self.policy.extend(&self.held, now);
        }
        for (depth, &chunk) in chunks.iter().enumerate().skip(hits) {
            if self.ids[chunk as usize].is_none() {
                let parent = chunks[..depth].last().map_or(Parent::None, |parent| {
                    self.ids[*parent as usize].map_or(Parent::Absent, Parent::Held)
                });
                self.admit(chunk, parent, now);
            }
            // What follows a chunk that was turned away is of no use.
            if self.ids[chunk as usize].is_none() {
                break;
            }
        }
    }

    /// As the manager admits one. The lookup's lease has ended, so any chunk can go, the new one too.
    fn admit(&mut self, chunk: u32, parent: Parent, now: Duration) {
        let id = self.free.pop().unwrap_or_else(|| {
            self.numbers.push(None);
            ChunkId(self.numbers.len() as u32 - 1)
        });
        (self.ids[chunk as usize], self.numbers[id.0 as usize]) = (Some(id), Some(chunk));
        self.policy.insert(&Candidate::new(id, self.keys[chunk as usize], parent, 1), now);
        if self.numbers.len() - self.free.len() <= self.capacity {
            return;
        }
        let is_held = |id: ChunkId| self.numbers.get(id.0 as usize).is_some_and(Option::is_some);
        let victim = self.policy.victim(&is_held, now).filter(|it| is_held(*it)).unwrap_or(id);
        self.policy.remove(victim, Reason::Evicted, now);
        if let Some(number) = self.numbers[victim.0 as usize].take() {
            self.ids[number as usize] = None;
        }
        self.free.push(victim);
    }
}
