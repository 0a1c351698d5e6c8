//! Decides what each request loads and saves.

use std::{collections::HashMap, mem};

use kvrack_backend::{Error, Result};
use kvrack_manager::{Manager, NamespaceBuilder};
use tokio::runtime::Handle;

use super::{
    Boundary, Geometry, Pins, Plan, Prompt, Report, Supply,
    ledger::{Ledger, Work},
    lookup::{Lookup, Lookups},
    prompt::Sequence,
};

/// The scheduler's side of an engine. Requests are named by the engine's own ids, and a call that
/// names an unknown one does nothing.
pub struct Scheduler {
    lookups: Lookups,
    /// One for each host.
    namespaces: Vec<NamespaceBuilder>,
    geometry: Geometry,
    /// All of the engine's requests. Those that pass the cache by are `None`.
    requests: HashMap<String, Option<Request>>,
    ledger: Ledger,
}

struct Request {
    sequence: Sequence,
    load: bool,
    store: bool,
    lookup: Option<Lookup>,
    /// The tokens that the engine had itself when it last asked for a match.
    computed: usize,
    /// The chunks that are cached, or on their way, as far as is known.
    stored: usize,
    /// The next save waits for more chunks than this, so one that fails is not tried every step.
    offered: usize,
}

impl Scheduler {
    /// `namespace` has all that changes the KV of every request. The geometry is added to it.
    pub fn new(
        manager: Manager,
        runtime: Handle,
        namespace: NamespaceBuilder,
        geometry: Geometry,
    ) -> Result<Self> {
        let lookups = Lookups::new(manager, runtime, &geometry);
        let (namespaces, requests, ledger) = Default::default();
        let mut scheduler = Self { lookups, namespaces, geometry, requests, ledger };
        scheduler.rename(namespace)?;
        Ok(scheduler)
    }

    /// Starts a request's lookup, unless many are queued before it.
    ///
    /// Call it for **every** request, before it is given any block,
    /// with no prompt for one that is to pass the cache by. After an error it does that too.
    /// A request that has no blocks may arrive again, and so start afresh.
    pub fn arrive(&mut self, id: &str, prompt: Option<Prompt>) -> Result<()> {
        self.ledger.set_holding(true);
        self.requests.insert(id.into(), None);
        let Some(Prompt { tokens, salt, adapter, inputs, load, store }) = prompt else {
            return Ok(());
        };
        let build = |it: &NamespaceBuilder| it.clone().salt(&salt).adapter(&adapter).build();
        let namespaces = self.namespaces.iter().map(build).collect::<Result<_>>()?;
        let mut sequence = Sequence::new(namespaces, self.geometry.lookahead, inputs);
        sequence.extend(&tokens);
        let chunks = useful_chunks(&self.geometry, &sequence);
        let chains = sequence.chains(0..chunks)?;
        let is_early = load && chunks > 0 && self.lookups.may_start_early();
        let lookup = is_early.then(|| self.lookups.start(chains));
        let request = Request { sequence, load, store, lookup, computed: 0, stored: 0, offered: 0 };
        self.requests.insert(id.into(), Some(request));
        Ok(())
    }

    /// How many of a request's tokens it has been told, unless the request passes the cache by.
    pub fn tokens(&self, id: &str) -> Option<usize> {
        Some(self.requests.get(id)?.as_ref()?.sequence.tokens())
    }

    /// Adds tokens that were generated and accepted. They are needed only before
    /// [`matched`](Self::matched) and a save.
    pub fn extend(&mut self, id: &str, tokens: &[u32]) {
        if let Some(Some(request)) = self.requests.get_mut(id) {
            request.sequence.extend(tokens);
        }
    }

    /// How many tokens can be loaded after the `computed` that the engine has. `None` means that
    /// the lookup is still running: ask again in a later step.
    pub fn matched(&mut self, id: &str, computed: usize) -> Option<usize> {
        let Some(Some(request)) = self.requests.get_mut(id) else { return Some(0) };
        let each = self.geometry.chunk_tokens();
        let chunks = useful_chunks(&self.geometry, &request.sequence);
        let longest = self.geometry.longest_hit(request.sequence.tokens());
        request.computed = computed;
        if !request.load || computed >= longest.min(chunks * each) {
            return Some(0);
        }
        if request.lookup.as_ref().is_none_or(Lookup::is_stale) {
            if !self.lookups.may_start_in_turn() {
                return None;
            }
            let Ok(chains) = request.sequence.chains(0..chunks) else { return Some(0) };
            request.lookup = Some(self.lookups.start(chains));
        }
        let hit = self.lookups.wait(request.lookup.as_mut()?)?;
        Some((hit.chunks * each).min(longest).saturating_sub(computed))
    }

    /// After a [match](Self::matched), how many tokens the request shares with a prompt that any
    /// host has stored.
    ///
    /// If that is more than the match, prompts fork there, and a window or a state is lacking. An
    /// engine that keeps those only in some places should keep them there, for the next prompt.
    pub fn shared_prefix(&self, id: &str) -> usize {
        let lookup = self.requests.get(id).and_then(|request| request.as_ref()?.lookup.as_ref());
        lookup.map_or(0, |lookup| lookup.shared_prefix * self.geometry.chunk_tokens())
    }

    /// The engine has given a request blocks, and wants `tokens` of the match loaded into them.
    /// `tables` has its block table for each group, and is read only if `tokens` is not 0.
    /// It says which tiers will supply them.
    ///
    /// If `tokens` is only the first chunks of the match, the rest stays leased for another call.
    pub fn allocated(
        &mut self,
        id: &str,
        tokens: usize,
        tables: &[Vec<u32>],
    ) -> Result<Vec<Supply>> {
        let Some(Some(request)) = self.requests.get_mut(id) else {
            return match tokens {
                0 => Ok(Vec::new()),
                _ => Err(Error::input(format!("request {id} has no match to load"))),
            };
        };
        let mut lookup = request.lookup.take();
        let hit = lookup.as_mut().and_then(|lookup| self.lookups.hit(lookup));
        if let Some(hit) = &hit {
            (request.stored, request.offered) = (hit.chunks, hit.chunks);
        }
        if tokens == 0 {
            return Ok(Vec::new());
        }
        let each = self.geometry.chunk_tokens();
        let wanted = request.computed..request.computed.saturating_add(tokens);
        let chunks = 0..wanted.end.div_ceil(each);
        request.lookup = lookup.filter(|_| chunks.end < request.stored);
        let supplies = hit.as_ref().map_or_else(Vec::new, |hit| hit.supplies(&wanted, each));
        let runs = self.geometry.to_load(wanted, tables)?;
        let partial_span = self.geometry.partial_load_span();
        let work = Work::Load { _hit: hit, tokens, supplies: supplies.clone(), partial_span };
        self.ledger.add(id, &request.sequence, chunks, runs, work)?;
        Ok(supplies)
    }

    /// Whether [`save`](Self::save) would have work. It is cheap enough for every step.
    pub fn is_due(&self, id: &str, computed: usize) -> bool {
        let Some(Some(request)) = self.requests.get(id) else { return false };
        let chunks = computed / self.geometry.chunk_tokens();
        request.store && chunks > request.offered && request.sequence.limit() > request.offered
    }

    /// Saves the chunks that are new among the first `computed` tokens, after this step's forward
    /// pass. Those tokens must have KV by then, and none of them may be speculative. With a
    /// lookahead, a chunk also waits until the tokens after it are known.
    ///
    /// A chunk of a group is left out if a block that it would keep is the null block.
    ///
    /// This is for attention alone. Recurrent state has [`save_states`](Self::save_states).
    pub fn save(&mut self, id: &str, computed: usize, tables: &[Vec<u32>]) -> Result<()> {
        let Some(Some(request)) = self.requests.get_mut(id) else { return Ok(()) };
        let end = (computed / self.geometry.chunk_tokens()).min(request.sequence.chunks());
        if !request.store || end <= request.offered {
            return Ok(());
        }
        request.offered = end;
        let runs = self.geometry.to_save(request.stored..end, tables)?;
        let start = mem::replace(&mut request.stored, end);
        self.ledger.add_save(id, &request.sequence, start..end, runs, Some(start))
    }

    /// Saves recurrent state that the engine hands off, after this step's forward pass, and holds
    /// its blocks until then. Boundaries that end no chunk are passed over.
    ///
    /// There is no other way to store a state: an engine reuses the blocks of a recurrent group's
    /// table, so the block at a position may hold any state.
    pub fn save_states(&mut self, id: &str, boundaries: &[Boundary]) -> Result<()> {
        let Some(Some(request)) = self.requests.get(id) else { return Ok(()) };
        let (chunks, mut runs) = (request.sequence.chunks(), Vec::new());
        for boundary in boundaries {
            runs.extend(self.geometry.state_to_save(*boundary, chunks)?);
        }
        // A chunk keeps one block of state, so a run's first block is also its chunk.
        let saved = runs.iter().map(|run| run.first).filter(|_| request.store);
        let Some((first, last)) = saved.clone().min().zip(saved.max()) else { return Ok(()) };
        self.ledger.add_save(id, &request.sequence, first..last + 1, runs, None)
    }

    /// From now on this request stores nothing.
    pub fn stop_storing(&mut self, id: &str) {
        if let Some(Some(request)) = self.requests.get_mut(id) {
            request.store = false;
        }
    }

    /// A request has ended, for any reason. Its load is cut short, and its saves go on.
    pub fn finish(&mut self, id: &str) {
        self.requests.remove(id);
        self.ledger.cancel_loads(id);
        self.ledger.set_holding(!self.requests.is_empty());
    }

    /// What the workers are to begin in this step.
    pub fn take_plan(&mut self) -> Plan {
        let mut plan = self.ledger.take_plan();
        self.lookups.end_step(&mut plan);
        plan
    }

    /// Hears one rank's report. A request whose load failed is a miss from then on, so that the
    /// rest is computed and stored again, and it does not try for ever.
    ///
    /// If this ends a load that a request still waits for, it counts the tokens that are valid on
    /// all ranks as loaded, and says which tiers have supplied them.
    pub fn reported(&mut self, report: Report) -> Vec<Supply> {
        self.lookups.reported(report);
        let entry = self.ledger.record(report, self.geometry.ranks.count());
        let Some(entry) = entry else { return Vec::new() };
        let Some(Some(request)) = self.requests.get_mut(&entry.request) else { return Vec::new() };
        match (entry.work, entry.complete) {
            (Work::Load { mut tokens, mut supplies, .. }, complete) => {
                if !complete {
                    // What lost one chunk may have lost the valid ones too, so all are offered.
                    (request.load, request.stored, request.offered) = (false, 0, 0);
                    request.lookup = None;
                }
                self.lookups.count_loaded(tokens as u64);
                supplies.retain_mut(|supply| {
                    supply.tokens = supply.tokens.min(tokens);
                    tokens -= supply.tokens;
                    supply.tokens > 0
                });
                return supplies;
            }
            (Work::Save { retry_from: Some(chunk), .. }, false) => {
                request.stored = request.stored.min(chunk)
            }
            (Work::Save { .. }, _) => {}
        }
        Vec::new()
    }

    /// The blocks to hold and to release. Apply them after each [`arrive`](Self::arrive), each
    /// save, [`reported`](Self::reported) and [`finish`](Self::finish).
    pub fn take_pins(&mut self) -> Pins {
        self.ledger.take_pins()
    }

    /// Whether blocks are held that more steps will release. Never so in an engine with no request.
    pub fn holds_blocks(&self) -> bool {
        self.ledger.holds_blocks()
    }

    /// Forgets the saves that no plan has carried yet, whose blocks may have lost their KV.
    pub fn drop_unsent_saves(&mut self) {
        self.ledger.drop_unsent_saves();
    }

    /// Releases the blocks of all saves without waiting for their reports. Call it only after every
    /// worker has [settled](super::Worker::settle), and before the next plan. That plan has
    /// none of them.
    pub fn release_saves(&mut self) {
        self.ledger.release_saves();
    }

    /// Moves this engine to another namespace, as after a change of weights. Requests that have
    /// arrived may hold KV from before, so they pass the cache by unless they arrive again.
    pub fn rename(&mut self, namespace: NamespaceBuilder) -> Result<()> {
        self.requests.values_mut().for_each(|request| *request = None);
        self.namespaces = self.geometry.describe(namespace);
        self.namespaces.iter().try_for_each(|namespace| namespace.clone().build().map(drop))
    }
}

/// The chunks to look up. A hit on more could not be cut down, since lengths that a window or a
/// state can serve have gaps.
fn useful_chunks(geometry: &Geometry, sequence: &Sequence) -> usize {
    let longest = geometry.longest_hit(sequence.tokens());
    longest.div_ceil(geometry.chunk_tokens()).min(sequence.chunks())
}
