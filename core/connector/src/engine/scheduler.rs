//! Decides what each request loads and saves.

use std::{collections::HashMap, mem, ops::Range, time::Duration};

use kvrack_backend::{Completion, Error, Key, Result};
use kvrack_manager::{Chain, Manager, Namespace, NamespaceBuilder, service};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;

use super::{
    Boundary, Geometry, Page, Pins, Plan, Prompt, Report, Role, Supply,
    handover::{Contents, Outgoing},
    ledger::{Ledger, Work},
    lookup::{Lookup, Lookups},
    prompt::Sequence,
};

/// A decoder's request that has been queued for long looks for its handover again, for this long.
const SECOND_WAIT: Duration = Duration::from_secs(1);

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
    /// The last key of its latest lookup on the scheduler's host.
    last_key: Option<Key>,
    /// The tokens that the engine had itself when it last asked for a match.
    computed: usize,
    /// The chunks that are cached, or on their way, as far as is known.
    stored: usize,
    /// The next save waits for more chunks than this, so one that fails is not tried every step.
    offered: usize,
    /// On a decoder, until the request has blocks: its handover, and how long to wait for it.
    incoming: Option<(Contents, Duration)>,
    /// On a prefiller, until the handover is saved.
    outgoing: Option<Outgoing>,
    has_handed_over: bool,
}

impl Request {
    fn start_lookup(&mut self, lookups: &mut Lookups, geometry: &Geometry) -> Result<()> {
        let chains = self.sequence.chains(0..useful_chunks(geometry, &self.sequence))?;
        let expected = match &mut self.incoming {
            Some((contents, timeout)) => {
                contents.expected(geometry, mem::replace(timeout, SECOND_WAIT.min(*timeout)))?
            }
            None => Vec::new(),
        };
        let is_own = geometry.hosts.all.first().is_some_and(|host| host.delegate.is_none());
        self.last_key = chains.first().filter(|_| is_own).and_then(|it| it.keys().last().copied());
        self.lookup = Some(lookups.start(chains, expected));
        Ok(())
    }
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
        let Some(Prompt { tokens, salt, adapter, inputs, load, mut store, handover, hint }) =
            prompt
        else {
            return Ok(());
        };
        let build = |it: &NamespaceBuilder| it.clone().salt(&salt).adapter(&adapter).build();
        let namespaces: Vec<_> = self.namespaces.iter().map(build).collect::<Result<_>>()?;
        let (geometry, mut incoming, mut outgoing) = (&self.geometry, None, None);
        if let Some(handover) = handover {
            let contents = Contents::new(geometry, &namespaces, (&tokens, &inputs), &handover);
            let is_transient = handover.nonce.is_some();
            store &= !is_transient;
            match handover.role {
                Role::Decoder(timeout) => incoming = contents.map(|it| (it, timeout)),
                Role::Prefiller if store || is_transient => outgoing = contents.map(Outgoing::new),
                Role::Prefiller => {}
            }
        }
        let mut sequence = Sequence::new(namespaces, geometry.lookahead, inputs);
        sequence.extend(&tokens);
        if let Some(hint) = hint {
            self.lookups.hint(sequence.chains(0..sequence.chunks())?, hint);
        }
        if outgoing.is_some() {
            sequence = sequence.for_handover();
        }
        let chunks = useful_chunks(geometry, &sequence);
        sequence.chains(0..chunks)?;
        let may_hit = load && (chunks > 0 || incoming.is_some());
        let (lookup, computed, stored, offered, has_handed_over) = Default::default();
        let mut request = Request {
            sequence,
            load,
            store,
            lookup,
            last_key: None,
            computed,
            stored,
            offered,
            incoming,
            outgoing,
            has_handed_over,
        };
        if may_hit && self.lookups.may_start_early() {
            request.start_lookup(&mut self.lookups, geometry)?;
        }
        self.requests.insert(id.into(), Some(request));
        Ok(())
    }

    /// How many of a request's tokens it has been told, unless the request passes the cache by.
    pub fn tokens(&self, id: &str) -> Option<usize> {
        Some(self.requests.get(id)?.as_ref()?.sequence.tokens())
    }

    /// The namespace of requests with no salt and no adapter, if the scheduler's host stores any.
    pub fn own_namespace(&self) -> Option<Namespace> {
        self.geometry.hosts.all.first().filter(|host| host.delegate.is_none())?;
        self.namespaces.first()?.clone().build().ok()
    }

    /// The keys of a request's full chunks from `first` on, in the first host's namespace.
    pub fn own_chain(&self, id: &str, first: usize) -> Option<Chain> {
        let sequence = &self.requests.get(id)?.as_ref()?.sequence;
        sequence.chains(first..sequence.chunks()).ok()?.into_iter().next()
    }

    /// A number that is the same for engines that share chunks. No key can be made from it.
    pub fn fingerprint(&self) -> u64 {
        let mut digest = Sha256::new_with_prefix("an engine's fingerprint");
        for namespace in self.namespaces.iter().filter_map(|it| it.clone().build().ok()) {
            digest.update(service::root(&namespace).as_bytes());
        }
        digest.finalize().first_chunk().copied().map_or(0, u64::from_le_bytes)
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
    ///
    /// Only a handover can end inside a block, or reach the end of the prompt.
    pub fn matched(&mut self, id: &str, computed: usize) -> Option<usize> {
        let Some(Some(request)) = self.requests.get_mut(id) else { return Some(0) };
        let each = self.geometry.chunk_tokens();
        let chunks = useful_chunks(&self.geometry, &request.sequence);
        let longest = self.geometry.longest_hit(request.sequence.tokens());
        request.computed = computed;
        let handed_over = request.incoming.as_ref().map(|(contents, _)| contents.tokens);
        if !request.load || computed >= handed_over.unwrap_or(longest.min(chunks * each)) {
            return Some(0);
        }
        if request.lookup.as_ref().is_none_or(Lookup::is_stale) {
            if !self.lookups.may_start_in_turn() {
                return None;
            }
            if request.start_lookup(&mut self.lookups, &self.geometry).is_err() {
                return Some(0);
            }
        }
        let hit = self.lookups.wait(request.lookup.as_mut()?)?;
        let end = handed_over.filter(|_| hit.has_handover);
        Some(end.unwrap_or((hit.chunks * each).min(longest)).saturating_sub(computed))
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
        request.outgoing.iter_mut().for_each(Outgoing::forget_zeroed);
        let (mut lookup, incoming) = (request.lookup.take(), request.incoming.take());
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
        let has_handover = hit.as_ref().is_some_and(|hit| hit.has_handover);
        let (sequence, chunks, runs) = match &incoming {
            Some((contents, _)) if has_handover && wanted.end == contents.tokens => {
                (request.stored, request.offered) = (contents.whole_chunks, contents.whole_chunks);
                // The prefiller's draft has seen a sampled token, where the prompt was cut.
                request.store &= !self.geometry.has_state() || self.geometry.lookahead == 0;
                let runs = contents.to_load(&self.geometry, wanted.start, tables)?;
                (&contents.sequence, 0..contents.chunks(), runs)
            }
            _ => (&request.sequence, chunks, self.geometry.to_load(wanted, tables)?),
        };
        let partial_span = self.geometry.partial_load_span();
        let work = Work::Load { _hit: hit, tokens, supplies: supplies.clone(), partial_span };
        self.ledger.add(id, sequence, chunks, runs, work)?;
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

    /// Call it in each step that computes `tokens` of a prefiller's request, after
    /// [`save`](Self::save). It saves the handover after the forward pass that completes it.
    ///
    /// It gives the pages that every rank must zero **before** this step's forward pass, so that no
    /// other request's KV is stored in their unused slots. `tables` must have all of the request's
    /// blocks.
    pub fn hand_over(
        &mut self,
        id: &str,
        tokens: Range<usize>,
        tables: &[Vec<u32>],
    ) -> Result<Vec<Page>> {
        let Some(Some(request)) = self.requests.get_mut(id) else { return Ok(Vec::new()) };
        let Some(outgoing) = &mut request.outgoing else { return Ok(Vec::new()) };
        let pages = outgoing.pages_to_zero(&self.geometry, &tokens, tables);
        if let Some(outgoing) = request.outgoing.take_if(|it| tokens.end >= it.contents.tokens) {
            let contents = &outgoing.contents;
            let saved = if contents.is_transient { 0 } else { request.stored };
            let first = saved.min(contents.whole_chunks);
            let is_overshot = self.geometry.has_state() && tokens.end > contents.tokens;
            if !is_overshot && let Some(runs) = outgoing.to_save(&self.geometry, first, tables) {
                self.ledger.add_save(
                    id,
                    &contents.sequence,
                    first..contents.chunks(),
                    runs,
                    None,
                )?;
                request.has_handed_over = true;
            }
        }
        Ok(pages)
    }

    /// Whether a request's handover is saved or on its way, so that a decoder should wait for it.
    pub fn has_handed_over(&self, id: &str) -> bool {
        matches!(self.requests.get(id), Some(Some(Request { has_handed_over: true, .. })))
    }

    /// From now on this request stores nothing.
    pub fn stop_storing(&mut self, id: &str) {
        if let Some(Some(request)) = self.requests.get_mut(id) {
            (request.store, request.outgoing) = (false, None);
        }
    }

    /// What the eviction policies can learn from a request with these lengths, if it was looked up.
    pub fn completion(&self, id: &str, prompt: u32, output: u32) -> Option<Completion> {
        Some(Completion::new(self.requests.get(id)?.as_ref()?.last_key?, prompt, output))
    }

    /// Tells the policies of the scheduler's host that a request has been answered.
    pub fn complete(&self, request: Completion) {
        self.lookups.complete(request);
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
                if let Some(owner) = request.sequence.owner() {
                    self.lookups.count_loaded(owner, tokens as u64);
                }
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
