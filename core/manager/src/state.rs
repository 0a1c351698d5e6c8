//! Carries placements out: admits chunks to tiers, evicts others for them, and queues the writes.
//!
//! Nothing here waits or does I/O. The index says what each tier *should* hold. A chunk enters and
//! leaves it at once, and the tier's queue then makes the backend follow. Until its put has ended,
//! a chunk is served from the queue.
//!
//! A chunk that RAM holds needs no place in a queue. If a slower tier is busy or down, the chunk is
//! *owed* to it, and is admitted when the tier has time. Only leaving RAM cancels that debt. This is
//! write-behind, with the chunk dirty for each tier apart.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Buffer, Change, ChunkId, Error, ErrorKind, Key, Reason, Result};
use kvrack_chunk::{
    Chain, Chunk, Generation, Meta, Origin, Owner, Stamp, Stored, Target, is_transient,
};
use kvrack_collections::SparseArray;
use kvrack_config::WriteMode;
use kvrack_index::{Index, RankId, RankState, TierSet};
use kvrack_policy::Offer;

use crate::{
    activity::{Activity, Tokens},
    budgets::Budgets,
    departures::Departures,
    events::{Events, Holding},
    explanation::MissCause,
    handovers::Handovers,
    marks::{Marks, Stamps},
    pins::Pins,
    placement::{Cause, place},
    status::Status,
    tier::{
        Counters, Debts, Errors, Health, Histogram, Reads, Refusal, Refusals, Seen, SharedView,
        Tier, WriteQueue,
    },
};

/// The most chunks that a long job deals with in one hold of the lock. Choosing one victim among
/// millions can take 10 µs.
pub(crate) const BATCH: usize = 64;

pub(crate) struct State {
    pub(crate) tiers: Arc<[Tier]>,
    pub(crate) index: Index,
    /// One for each tier.
    pub(crate) traffic: Vec<Traffic>,
    ram: TierSet,
    shared: TierSet,
    readable: TierSet,
    writable: TierSet,
    /// The tiers that are about to close. They take no chunk and no lookup, and still serve leases.
    pub(crate) draining: TierSet,
    /// The tiers that have closed, so that another manager can open them.
    pub(crate) released: TierSet,
    /// By id, the origins of the chunks in RAM, for the headers that slower tiers need. The
    /// generations take no memory while all are 0.
    ram_stamps: SparseArray<Stamp>,
    ram_generations: SparseArray<Generation>,
    /// The same for the local stores, if there are peers to tell it to.
    store_generations: SparseArray<Generation>,
    /// They may be large, so they are replaced and never changed under the lock.
    pub(crate) marks: Arc<Marks>,
    /// What is being cleared now. All of it is void, until its marks are set.
    pub(crate) clearing: Vec<Arc<BTreeSet<Target>>>,
    pub(crate) stamps: Stamps,
    pub(crate) handovers: Handovers,
    pub(crate) pins: Pins,
    pub(crate) departures: Departures,
    pub(crate) activity: Activity,
    pub(crate) budgets: Budgets,
    pub(crate) events: Events,
    pub(crate) totals: Status,
    pub(crate) errors: Errors,
    pub(crate) lock_holds: Histogram,
    /// To be logged when the lock is released.
    pub(crate) warnings: Vec<String>,
    pub(crate) is_closed: bool,
    has_failed: bool,
}

/// What goes to and from one tier.
#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) queue: WriteQueue,
    pub(crate) debts: Debts,
    refusals: Refusals,
    pub(crate) reads: Reads,
    pub(crate) health: Health,
    pub(crate) shared: SharedView,
    /// The keys that were stored lately, if it writes on reuse.
    seen: Option<Seen>,
    /// By id, the period in which each chunk's record was last renewed, if any. For peers it is the
    /// second in which one last said that it has the chunk.
    pub(crate) renewed: SparseArray<u32>,
    /// Records that could not be removed. They are tried again with later puts and flushes.
    pub(crate) leftovers: VecDeque<Key>,
    pub(crate) counters: Counters,
}

impl State {
    pub(crate) fn new(mut index: Index, tiers: Arc<[Tier]>, marks: Marks, events: Events) -> Self {
        let traffic = |tier: &Tier| Traffic {
            health: Health::new(tier.is_shared()),
            shared: SharedView::new(tier.info.expiry),
            seen: (tier.write == WriteMode::OnReuse).then(Seen::new),
            ..Traffic::default()
        };
        index.peers = tiers.iter().position(|tier| tier.is_peers);
        Self {
            store_generations: SparseArray::default(),
            traffic: tiers.iter().map(traffic).collect(),
            ram: TierSet::above(tiers.len()).filter(|tier| tiers[tier].is_ram()),
            shared: TierSet::above(tiers.len()).filter(|tier| tiers[tier].is_shared()),
            readable: TierSet::NONE,
            writable: TierSet::NONE,
            draining: TierSet::NONE,
            released: TierSet::NONE,
            ram_stamps: SparseArray::default(),
            ram_generations: SparseArray::default(),
            stamps: Stamps::after(marks.latest_stamp()),
            marks: marks.into(),
            clearing: Vec::new(),
            handovers: Handovers::default(),
            pins: Pins::default(),
            departures: Departures::new(),
            activity: Activity::default(),
            budgets: Budgets::default(),
            totals: Status::default(),
            errors: Errors::default(),
            lock_holds: Histogram::default(),
            warnings: Vec::new(),
            is_closed: false,
            has_failed: false,
            tiers,
            index,
            events,
        }
    }

    pub(crate) fn ram(&self) -> TierSet {
        self.ram
    }

    /// The tiers that serve chunks now.
    pub(crate) fn readable(&self) -> TierSet {
        self.readable
    }

    /// Those of them that a request should wait for.
    pub(crate) fn responsive(&self) -> TierSet {
        self.readable - self.shared.filter(|tier| self.traffic[tier].reads.is_stalled)
    }

    /// The readable tiers whose writes work too.
    pub(crate) fn writable(&self) -> TierSet {
        self.writable
    }

    /// The tiers that keep pinned chunks.
    pub(crate) fn pinning(&self) -> TierSet {
        self.all().filter(|tier| self.index.space(tier).pinned().limit() > 0)
    }

    /// Counts tokens whose KV the cache has supplied. An older client does not say to whom.
    pub(crate) fn count_loaded(&mut self, owner: Option<Owner>, loaded: u64) {
        self.totals.loaded_tokens = self.totals.loaded_tokens.saturating_add(loaded);
        if let Some(owner) = owner.filter(|_| loaded > 0) {
            self.activity.add(owner, Tokens { loaded, ..Tokens::default() });
        }
    }

    /// Remembers why a chunk has left a tier, or has not got there.
    pub(crate) fn note_departure(&mut self, key: &Key, cause: MissCause, tier: Option<usize>) {
        self.departures.add(key, cause, tier, self.index.now().real);
    }

    /// The tiers that hold the rank with this key.
    pub(crate) fn holders(&self, key: &Key) -> TierSet {
        self.index.entries().get(key).holders()
    }

    /// That of a store or a load which begins now.
    pub(crate) fn next_origin(&mut self) -> Origin {
        Origin { stamp: self.stamps.next(), generation: self.marks.fleet.generation() }
    }

    /// Whether a clear has taken a chunk, or is taking it.
    pub(crate) fn is_cleared(&self, owner: Owner, origin: Origin) -> bool {
        self.marks.voids(owner, origin) || self.is_being_cleared(owner)
    }

    pub(crate) fn is_being_cleared(&self, owner: Owner) -> bool {
        self.clearing.iter().any(|targets| owner.targets().iter().any(|it| targets.contains(it)))
    }

    /// Whether a store or a load of `owner`'s has to stop.
    pub(crate) fn is_void(&self, owner: Owner, origin: Origin) -> bool {
        self.is_closed || self.is_cleared(owner, origin)
    }

    /// The tiers that should get a rank of `len` bytes, and neither have it nor are owed it.
    pub(crate) fn wanted(&self, cause: Cause, rank: RankState, len: usize) -> TierSet {
        let wanted = place(&self.tiers, cause, len, rank.confirmed(), self.readable);
        if matches!(cause, Cause::Eviction { .. }) { wanted } else { wanted - rank.owed }
    }

    /// Tells the write budgets of a lookup or a store of the first `end` chunks of `chain`.
    pub(crate) fn hear(&mut self, chain: &Chain, end: usize, is_lookup: bool) {
        self.budgets.hear(&self.index, chain, end, is_lookup);
    }

    /// Those of the `wanted` tiers whose write budgets decline a rank.
    pub(crate) fn declined(&mut self, wanted: TierSet, meta: &Meta, offer: Offer) -> TierSet {
        self.budgets.decline(&self.index, wanted, meta, offer)
    }

    /// Counts a stored rank that the budgets of these tiers have declined.
    pub(crate) fn count_declined(&mut self, tiers: TierSet, key: &Key) {
        for tier in tiers.iter() {
            self.traffic[tier].counters.totals.declined_writes += 1;
            self.note_departure(key, MissCause::Declined, Some(tier));
        }
    }

    /// The cause for a store of this key.
    pub(crate) fn store_of(&self, key: &Key) -> Cause {
        let has_seen =
            |tier: usize| self.traffic[tier].seen.as_ref().is_some_and(|it| it.contains(key));
        Cause::Store { seen: self.all().filter(has_seen) }
    }

    /// A store has had these chunks, each of `len` bytes.
    pub(crate) fn saw(&mut self, keys: &[Key], len: usize) {
        for seen in self.traffic.iter_mut().filter_map(|traffic| traffic.seen.as_mut()) {
            keys.iter().for_each(|key| seen.add(key, len));
        }
    }

    /// The tiers that get a rank because it is loaded `from` a tier, and would not for a hit alone.
    pub(crate) fn promoted_to(&self, from: usize, rank: RankState) -> TierSet {
        let wanted = |cause| self.wanted(cause, rank, rank.bytes());
        wanted(Cause::Load { from }) - wanted(Cause::Hit)
    }

    /// The tiers that a hit on this rank would be written to now, if it were read for them. One
    /// that has just turned it away is not worth the read.
    pub(crate) fn lacking(&self, key: &Key) -> TierSet {
        let rank = self.index.entries().get(key);
        let takers = if self.is_closed { TierSet::NONE } else { self.writable - self.ram };
        let takers = takers - self.budgets.unchosen(&self.index, key);
        let wanted = self.wanted(Cause::Hit, rank, rank.bytes());
        let wanted = (wanted | self.lacking_for_pins(key, rank.bytes())) & takers;
        wanted.filter(|tier| self.traffic[tier].refusals.of(key) != Some(Refusal::TurnedAway))
    }

    /// A pinned chunk goes to every tier that keeps such chunks, whatever its write mode.
    pub(crate) fn lacking_for_pins(&self, key: &Key, len: usize) -> TierSet {
        if !self.index.is_wanted_by_pin(key) {
            return TierSet::NONE;
        }
        let rank = self.index.entries().get(key);
        (self.pinning() - rank.holders() - rank.owed).filter(|tier| self.tiers[tier].fits(len))
    }

    /// The tiers that write on eviction, and through which what a RAM tier gives up is passed down.
    pub(crate) fn demotion_chain(&self, from: usize) -> TierSet {
        // A chunk that is too large for every tier is passed down all of it.
        self.wanted(Cause::Eviction { from, owed: TierSet::NONE }, RankState::default(), usize::MAX)
    }

    // ---- Room in the queues ----

    /// Sets the bounds that depend on the capacities. The queues share a `window` of the pool.
    pub(crate) fn size_queues(&mut self, window: u64) {
        let in_ram: u64 = self.ram.iter().map(|tier| self.tiers[tier].capacity()).sum();
        self.handovers.limit = in_ram / 4;
        let queues = (self.all() - self.ram).filter(|tier| !self.tiers[tier].read_only);
        let (queues, mut span) = (queues.iter().count().max(1) as u64, 0_u64);
        for (traffic, tier) in self.traffic.iter_mut().zip(&*self.tiers) {
            // What RAM has given up has only the staging area to wait in.
            let in_ram = if tier.write == WriteMode::OnEvict { 0 } else { in_ram };
            traffic.queue.set_room(window / queues, in_ram / 4 / queues);
            traffic.debts.limit = in_ram / 2;
            // A key must be remembered while the faster tiers hold its chunk, and then for as long
            // as this one would have.
            span = span.saturating_add(tier.capacity());
            traffic.seen.iter_mut().for_each(|seen| seen.span = span);
        }
    }

    /// The tiers that keep up with their writes, and have room in their queues for this rank. One
    /// that has taken another rank of the chunk makes more room, since it needs them all.
    pub(crate) fn open_for(&self, key: &Key, len: usize) -> TierSet {
        let begun = self.begun(key);
        self.all().filter(|tier| {
            let Traffic { queue, debts, .. } = &self.traffic[tier];
            let is_begun = begun.contains(tier);
            queue.has_room(len, is_begun) && (is_begun || debts.bytes <= debts.limit)
        })
    }

    /// `takers`, and the tiers that would get what those evict to make room.
    pub(crate) fn reached_by(&self, takers: TierSet) -> TierSet {
        let owed = self.all().filter(|tier| self.traffic[tier].debts.ranks > 0);
        (takers & self.ram).iter().fold(takers, |all, from| all | owed | self.demotion_chain(from))
    }

    /// Whether a tier could take a rank now, were there room in its queue.
    pub(crate) fn can_take(&self, tier: usize, meta: &Meta) -> bool {
        (self.writable - self.draining).contains(tier)
            && self.tiers[tier].fits(meta.len)
            && !self.traffic[tier].queue.is_stuck(&meta.key)
    }

    /// The refusal of another rank, or of the parent, that would leave this rank of no use.
    pub(crate) fn standing_refusal(&self, tier: usize, meta: &Meta) -> Option<Refusal> {
        let refusals = &self.traffic[tier].refusals;
        let of_parent = |key: &Key| {
            let why = refusals.of(key)?;
            let parent = self.index.entries().get(key);
            let is_demoted_later =
                self.tiers[tier].write == WriteMode::OnEvict && parent.holders().meets(self.ram);
            (!is_demoted_later && !(parent.holders() | parent.owed).contains(tier)).then_some(why)
        };
        let why = refusals.awaiting(&meta.key).or_else(|| meta.parent.as_ref().and_then(of_parent));
        // What a policy has turned away is welcome again once the tier has room for it.
        let space = self.index.space(tier);
        let is_full = || space.used() + space.bytes_of_chunk(meta) > space.limit();
        why.filter(|why| *why == Refusal::Dropped || is_full())
            .filter(|_| !self.begun(&meta.key).contains(tier))
    }

    // ---- Admission ----

    /// Gives a rank to the `wanted` tiers. Only the `open` ones have room to queue it, or what it
    /// pushes out of RAM, but any can be owed it while RAM holds it.
    pub(crate) fn put(&mut self, chunk: &Arc<Chunk>, wanted: TierSet, open: TierSet) {
        let Meta { key, len, .. } = &chunk.meta;
        let wanted = match chunk.is_on_device() {
            true => wanted,
            false => wanted | self.lacking_for_pins(key, *len),
        };
        self.put_leaving(chunk, wanted, open, TierSet::NONE);
    }

    /// Gives a rank that RAM holds to the `wanted` tiers, with no copy.
    pub(crate) fn replicate(&mut self, id: RankId, wanted: TierSet, open: TierSet) {
        let len = self.index.entries().rank(id).bytes();
        let later = (wanted - self.ram).filter(|tier| self.tiers[tier].fits(len));
        later.iter().for_each(|tier| self.owe(tier, id));
        if later != wanted
            && let Some(chunk) = self.cached(id)
        {
            self.put(&chunk, wanted - later, open);
        }
    }

    /// Has RAM give each of these chunks, which are in use, to the tiers that lack it. That repairs
    /// a lost write. It gives the ranks that a tier lacks and that would have to be read for it.
    pub(crate) fn repair(&mut self, chunks: &[ChunkId]) -> Vec<Key> {
        let (mut elsewhere, mut complete) = (Vec::new(), RankState::default());
        for &chunk in if self.tiers.len() > 1 { chunks } else { &[] } {
            // Nearly all ranks of a prompt are alike, and lack nothing.
            if self.index.entries().ranks(chunk).iter().all(|rank| *rank == complete)
                || self.index.entries().is_transient(chunk)
            {
                continue;
            }
            for id in self.index.entries().rank_ids(chunk) {
                let rank = self.index.entries().rank(id);
                let wanted = self.wanted(Cause::Hit, rank, rank.bytes());
                if wanted.is_empty() {
                    complete = rank;
                }
                let wanted = self.within_budgets(id, wanted);
                if wanted.is_empty() {
                    continue;
                } else if rank.holders().meets(self.ram) {
                    self.replicate(id, wanted, self.empty_queues());
                } else if rank.holders().meets(self.readable - self.shared) {
                    elsewhere.extend(self.index.entries().key(id));
                }
            }
        }
        elsewhere
    }

    /// Those of the `wanted` tiers whose write budgets do not decline a rank that is in use.
    fn within_budgets(&mut self, id: RankId, wanted: TierSet) -> TierSet {
        let entries = self.index.entries();
        let is_judged = self.budgets.limit(wanted) && !entries.rank(id).holders().is_empty();
        let meta = is_judged.then(|| entries.describe(id)).flatten();
        meta.map_or(wanted, |meta| wanted - self.declined(wanted, &meta, Offer::Hit))
    }

    /// Admits the chunks that a tier is owed, as far as its queue has room, and says how many.
    pub(crate) fn pay_debts(&mut self, tier: usize) -> usize {
        let mut paid = 0;
        while paid < BATCH
            && let Some(id) = self.payable(tier)
        {
            match self.cached(id) {
                Some(chunk) => self.offer(tier, &chunk, self.all()),
                None => self.cancel_debt(tier, id),
            }
            paid += 1;
        }
        let Traffic { debts, queue, .. } = &mut self.traffic[tier];
        while let Some(reply) = debts.release_flush(false) {
            queue.flush(reply);
        }
        paid
    }

    /// Enters what a shared tier says that it has, or what a scan has found at this `age`.
    pub(crate) fn enter(
        &mut self,
        tier: usize,
        meta: &Meta,
        stored: Stored,
        age: Option<Duration>,
    ) -> bool {
        let Some(id) = self.index.insert(tier, meta, age) else {
            let was_stale = self.confirm(tier, meta);
            if was_stale {
                self.set_stored(tier, &meta.key, stored);
            }
            return was_stale;
        };
        self.index.set_stored(tier, id, stored);
        while self.is_overfull(tier)
            && self.index.space(tier).pinned().contains(id.chunk)
            && let Some(victim) = self.index.surplus(tier)
        {
            self.evict(tier, victim, TierSet::NONE);
        }
        if self.is_overfull(tier) {
            self.note_departure(&meta.key, MissCause::Evicted, Some(tier));
            self.index.remove(tier, id, Reason::Evicted);
            self.traffic[tier].counters.removed(Reason::Evicted);
            return false;
        }
        self.settle_debt(tier, id);
        self.announce(tier, meta);
        true
    }

    pub(crate) fn set_stored(&mut self, tier: usize, key: &Key, stored: Stored) {
        if let Some(id) = self.index.entries().find(key) {
            self.index.set_stored(tier, id, stored);
        }
    }

    /// Gives up a write that a tier is in no state to take. The chunk's other ranks and its children
    /// are then dropped too. It `is_counted` for the tier if the chunk was stored at all.
    pub(crate) fn drop_write(&mut self, tier: usize, meta: &Meta, is_counted: bool) {
        self.traffic[tier].counters.totals.dropped_writes += u64::from(is_counted);
        self.note_refusal(tier, meta, Refusal::Dropped);
    }

    /// A rank whose write was dropped is on its way again, so its children need not be dropped.
    pub(crate) fn forget_drop(&mut self, tier: usize, key: &Key) {
        let refusals = &mut self.traffic[tier].refusals;
        if refusals.of(key) == Some(Refusal::Dropped) {
            refusals.remove(key);
        }
    }

    /// Takes a rank whose write has failed out of its tier. A tier that is bypassed is owed it
    /// again, if RAM has it. Any other gets it with the next hit, since the record itself may be
    /// what fails.
    pub(crate) fn fail_write(&mut self, tier: usize, key: &Key) {
        self.discard(tier, key, Reason::WriteFailed);
        if !self.writable.contains(tier) {
            self.owe_again(tier, key);
        }
    }

    /// Has RAM give a tier a rank whose write it has missed, if RAM has it.
    pub(crate) fn owe_again(&mut self, tier: usize, key: &Key) {
        let is_missed = self.holders(key).meets(self.ram) && !self.holders(key).contains(tier);
        if let Some(id) = self.index.entries().find(key).filter(|_| is_missed && !self.is_closed) {
            self.owe(tier, id);
        }
    }

    /// `leaving` is the RAM tier that is giving the rank up, if any.
    fn put_leaving(
        &mut self,
        chunk: &Arc<Chunk>,
        wanted: TierSet,
        open: TierSet,
        leaving: TierSet,
    ) {
        let Meta { key, len, .. } = chunk.meta;
        (wanted & self.ram).iter().for_each(|tier| self.offer(tier, chunk, open));
        for tier in (wanted - self.ram).iter().filter(|_| !is_transient(&chunk.meta.namespace)) {
            let cached = self.index.entries().find(&key).filter(|id| {
                let rank = self.index.entries().rank(*id);
                rank.bytes() == len && rank.holders().meets(self.ram - leaving)
            });
            let is_due = self.traffic[tier].debts.ranks == 0 && self.has_time_for(tier, len);
            match cached.filter(|_| self.tiers[tier].fits(len)) {
                Some(_) if is_due => self.offer(tier, chunk, self.all()),
                Some(id) => self.owe(tier, id),
                None => self.offer(tier, chunk, open),
            }
        }
    }

    /// Admits a rank to a tier, or counts why not.
    fn offer(&mut self, tier: usize, chunk: &Arc<Chunk>, open: TierSet) {
        let (meta, known) = (&chunk.meta, self.index.entries().find(&chunk.meta.key));
        let was_owed = known.is_some_and(|id| self.settle_debt(tier, id));
        if let Some(id) =
            known.filter(|id| self.index.entries().rank(*id).confirmed().contains(tier))
        {
            return self.index.stored_again(id);
        }
        let is_able = open.contains(tier) && self.can_take(tier, meta);
        let is_on_probation = self.budgets.is_left_to(&self.index, tier, meta);
        let refusal = match is_able {
            true if chunk.is_handover && self.ram.contains(tier) => None,
            true if self.index.is_wanted_by_pin(&meta.key) && self.pinning().contains(tier) => None,
            // No other tier gets it, so it is enough that one has its parent.
            true if is_on_probation
                && meta.parent.is_some_and(|it| !self.holders(&it).is_empty()) =>
            {
                self.standing_refusal(tier, meta).filter(|why| *why == Refusal::Dropped)
            }
            true => self.standing_refusal(tier, meta),
            false => Some(Refusal::Dropped),
        };
        if refusal.is_none() && !self.budgets.pay(&self.index, tier, meta) {
            return self.count_declined(TierSet::only(tier), &meta.key);
        }
        self.index.expect_on_probation(tier, is_on_probation.then_some(meta.key));
        let outcome = refusal.map_or_else(|| self.admit(tier, chunk, open), Err);
        if refusal.is_none() {
            self.budgets.settle(&mut self.index, tier, meta, outcome.is_ok());
        }
        match outcome {
            Ok(()) => self.traffic[tier].refusals.remove(&meta.key),
            Err(Refusal::Dropped) => {
                self.drop_write(tier, meta, true);
                self.traffic[tier].counters.cancelled_debts += u64::from(was_owed);
            }
            Err(Refusal::TurnedAway) => {
                self.traffic[tier].counters.removed(Reason::Evicted);
                if refusal.is_some() {
                    self.note_refusal(tier, meta, Refusal::TurnedAway);
                    self.demote(tier, chunk, open);
                }
            }
        }
    }

    /// The tier's policy makes room for a rank, or gives up the new chunk itself.
    fn admit(&mut self, tier: usize, chunk: &Arc<Chunk>, open: TierSet) -> Result<(), Refusal> {
        let meta = &chunk.meta;
        let Some(id) = self.index.insert(tier, meta, None) else {
            let is_stale = self.confirm(tier, meta);
            return is_stale
                .then(|| self.traffic[tier].queue.put(chunk.clone()))
                .ok_or(Refusal::Dropped);
        };
        let is_handover = chunk.is_handover && self.ram.contains(tier);
        let is_kept = is_handover || self.index.space(tier).pinned().contains(id.chunk);
        while self.is_overfull(tier) {
            let victim = match is_kept {
                true => self.index.victim_for(tier, id.chunk),
                false => self.index.victim(tier, Some(id.chunk), None),
            };
            let victim = victim.unwrap_or(id.chunk);
            if victim == id.chunk {
                self.note_refusal(tier, meta, Refusal::TurnedAway);
                self.demote(tier, chunk, open);
                self.index.remove(tier, id, Reason::Evicted);
                self.evict(tier, victim, open);
                return Err(Refusal::TurnedAway);
            }
            self.evict(tier, victim, open);
        }
        if is_handover {
            self.handovers.pin(&mut self.index, id.chunk);
        }
        if is_transient(&meta.namespace) {
            self.handovers.add_transient(meta.key, self.index.now().real);
        }
        if self.ram.contains(tier) {
            self.keep_in_ram(tier, id.chunk, meta, chunk.payload.clone());
            self.traffic[tier].counters.written(meta.len);
        } else {
            self.retry_leftovers(tier, 2);
            self.traffic[tier].queue.put(chunk.clone());
            self.traffic[tier].counters.totals.direct_chunks += u64::from(chunk.is_on_device());
        }
        self.announce(tier, meta);
        Ok(())
    }

    /// Gives a RAM tier the buffer of a rank that the index has entered for it.
    pub(crate) fn keep_in_ram(&mut self, tier: usize, id: ChunkId, meta: &Meta, payload: Buffer) {
        self.tiers[tier].keep(meta.key, payload);
        if self.tiers.len() > 1 {
            self.ram_stamps[id.0] = meta.origin.stamp;
            if self.ram_generations[id.0] != meta.origin.generation {
                self.ram_generations[id.0] = meta.origin.generation;
            }
        }
    }

    /// Keeps those of these chunks that RAM holds for a handover.
    pub(crate) fn pin_for_handover(&mut self, chunks: &[ChunkId]) {
        for &chunk in chunks {
            if self.index.entries().holders(chunk).meets(self.ram) {
                self.handovers.pin(&mut self.index, chunk);
            }
        }
    }

    /// Says whether a tier has a rank that was stale, as it no longer is.
    fn confirm(&mut self, tier: usize, meta: &Meta) -> bool {
        let entries = self.index.entries();
        let is_stale = |rank: RankState| rank.stale.contains(tier) && rank.bytes() == meta.len;
        let id = entries.find(&meta.key).filter(|id| is_stale(entries.rank(*id)));
        id.map(|id| self.index.update(id, |rank| rank.stale.remove(tier))).is_some()
    }

    fn announce(&mut self, tier: usize, meta: &Meta) {
        if self.tiers[tier].is_shared() {
            self.traffic[tier].shared.remember(meta.key, self.index.now().real);
        } else if let Some(peers) = self.index.peers.and_then(|it| self.tiers[it].backend.peers()) {
            peers.stored(meta.key);
            if let Some(id) =
                self.index.entries().find(&meta.key).filter(|_| !self.ram.contains(tier))
                && self.store_generations[id.chunk.0] != meta.origin.generation
            {
                self.store_generations[id.chunk.0] = meta.origin.generation;
            }
        }
        self.emit(Change::Stored, tier, meta.key, meta.len);
    }

    fn note_refusal(&mut self, tier: usize, meta: &Meta, why: Refusal) {
        let cause = if why == Refusal::Dropped { MissCause::Dropped } else { MissCause::Evicted };
        self.note_departure(&meta.key, cause, Some(tier));
        let (entries, refusals) = (self.index.entries(), &mut self.traffic[tier].refusals);
        let is_first = refusals.awaiting(&meta.key).is_none();
        let is_to_come = |key: &Key| {
            let rank = entries.get(key);
            is_first && (rank.holders().is_empty() || rank.owed.contains(tier))
        };
        refusals.add(meta.key, meta.shard.siblings(meta.key).filter(is_to_come), why);
    }

    // ---- Debts ----

    fn owe(&mut self, tier: usize, id: RankId) {
        let rank = self.index.entries().rank(id);
        if !rank.owed.contains(tier) {
            // The ranks that the tier has already are of no use until this one is there too.
            let is_urgent = self.index.entries().holders(id.chunk).contains(tier);
            self.index.update(id, |rank| rank.owed.insert(tier));
            self.traffic[tier].debts.add(id.chunk, rank.bytes(), is_urgent);
            self.traffic[tier].queue.wake.notify_one();
        }
    }

    /// Ends a debt, and says whether there was one.
    fn settle_debt(&mut self, tier: usize, id: RankId) -> bool {
        let rank = self.index.entries().rank(id);
        if rank.owed.contains(tier) {
            self.index.update(id, |rank| rank.owed.remove(tier));
            let is_last = self.first_owed(tier, id.chunk).is_none();
            self.traffic[tier].debts.remove(id.chunk, rank.bytes(), is_last);
            self.traffic[tier].queue.wake.notify_one();
        }
        rank.owed.contains(tier)
    }

    fn cancel_debt(&mut self, tier: usize, id: RankId) {
        if self.settle_debt(tier, id)
            && let Some(meta) = self.index.entries().describe(id)
        {
            self.drop_write(tier, &meta, true);
            self.traffic[tier].counters.cancelled_debts += 1;
        }
    }

    /// The first rank that a tier is owed, if its queue has room for that now.
    fn payable(&self, tier: usize) -> Option<RankId> {
        let id = self.first_owed(tier, self.traffic[tier].debts.first()?)?;
        self.has_time_for(tier, self.index.entries().rank(id).bytes()).then_some(id)
    }

    fn first_owed(&self, tier: usize, chunk: ChunkId) -> Option<RankId> {
        let entries = self.index.entries();
        entries.rank_ids(chunk).find(|id| entries.rank(*id).owed.contains(tier))
    }

    fn has_time_for(&self, tier: usize, len: usize) -> bool {
        (self.writable - self.draining).contains(tier)
            && self.traffic[tier].queue.has_room_for_debt(len)
    }

    // ---- Eviction ----

    /// Evicts all ranks of a chunk, unless it is leased, and gives their length.
    pub(crate) fn evict(&mut self, tier: usize, chunk: ChunkId, open: TierSet) -> usize {
        let mut freed = 0;
        for id in self.index.entries().rank_ids(chunk) {
            let rank = self.index.entries().rank(id);
            if !rank.holders().contains(tier) || self.index.entries().is_leased(chunk) {
                continue;
            }
            // In this order it keeps its id, by which the tier below knows its children's parent.
            if !self.demoted_to(tier, rank, rank.bytes()).is_empty()
                && let Some(cached) = self.cached_in(tier, id)
            {
                self.demote(tier, &cached, open);
            }
            self.remove(tier, id, Reason::Evicted);
            freed += rank.bytes();
        }
        freed
    }

    /// Evicts `bytes` of chunks that take room now, as those in a queue do not, and says whether
    /// there was any. It stops if the policy would sooner give up the `newcomer`, which it leaves.
    ///
    /// A chunk that is demoted keeps its buffer until it is written. So only an empty queue gets
    /// any: a caller that cannot wait for it calls again, and that frees memory at once.
    pub(crate) fn evict_bytes(
        &mut self,
        tier: usize,
        bytes: usize,
        newcomer: Option<&Key>,
    ) -> bool {
        let newcomer = newcomer.and_then(|key| self.index.entries().find(key)).map(|id| id.chunk);
        let (open, mut freed) = (self.empty_queues(), 0);
        while freed < bytes {
            let is_written =
                |key: &Key| self.traffic.iter().all(|it| it.queue.unwritten(key).is_none());
            let victim = self.index.victim(tier, newcomer, Some(&is_written));
            let Some(victim) = victim.filter(|victim| Some(*victim) != newcomer) else { break };
            freed += self.evict(tier, victim, open);
        }
        freed > 0
    }

    /// Keeps `bytes` of a tier for other things than chunks, as far as it can evict for that. It says
    /// whether it has evicted any.
    pub(crate) fn reserve(&mut self, tier: usize, bytes: u64) -> bool {
        let (before, mut has_evicted) = (self.index.space(tier).reserved(), false);
        self.index.reserve(tier, bytes);
        while self.is_overfull(tier) {
            let Some(victim) = self.index.surplus(tier) else {
                self.index.reserve(tier, before.min(bytes));
                break;
            };
            has_evicted |= self.evict(tier, victim, self.all()) > 0;
        }
        has_evicted
    }

    /// Offers a rank that a tier does not keep to those that take over from it.
    fn demote(&mut self, from: usize, chunk: &Arc<Chunk>, open: TierSet) {
        let wanted =
            self.demoted_to(from, self.index.entries().get(&chunk.meta.key), chunk.meta.len);
        self.put_leaving(chunk, wanted, open, TierSet::only(from));
    }

    fn demoted_to(&self, from: usize, rank: RankState, len: usize) -> TierSet {
        match self.ram.contains(from) && self.tiers.len() > 1 {
            true => self.wanted(Cause::Eviction { from, owed: rank.owed }, rank, len),
            false => TierSet::NONE,
        }
    }

    /// Takes the rank with this key out of a tier, if it is there.
    pub(crate) fn discard(&mut self, tier: usize, key: &Key, reason: Reason) {
        self.index.entries().find(key).into_iter().for_each(|id| self.remove(tier, id, reason));
    }

    pub(crate) fn remove(&mut self, tier: usize, id: RankId, reason: Reason) {
        let rank = self.index.entries().rank(id);
        if rank.holders() & self.ram == TierSet::only(tier) {
            for owed in rank.owed.iter() {
                match reason {
                    Reason::Cleared => _ = self.settle_debt(owed, id),
                    _ => self.cancel_debt(owed, id),
                }
            }
        }
        let Some(Meta { key, len, .. }) = self.index.remove(tier, id, reason) else { return };
        let traffic = &mut self.traffic[tier];
        match self.ram.contains(tier) {
            true => self.tiers[tier].release(key),
            // Other hosts may want a shared tier's record, so it leaves only this host's index.
            false => traffic.queue.remove(key, !self.tiers[tier].is_shared()),
        }
        traffic.reads.forget(&key);
        traffic.counters.removed(reason);
        // A shared tier still has a record that the index has only forgotten.
        if !(reason == Reason::Expired && self.shared.contains(tier)) {
            self.note_departure(&key, reason.into(), Some(tier));
        }
        if reason == Reason::Damaged {
            self.found_damaged(tier, key);
        }
        self.emit(Change::Removed(reason), tier, key, len);
    }

    pub(crate) fn found_damaged(&mut self, tier: usize, key: Key) {
        self.traffic[tier].counters.totals.damaged_chunks += 1;
        if self.tiers[tier].is_shared() {
            self.traffic[tier].shared.note_damage(key, self.index.now().real);
        }
    }

    /// Queues the removal of a record that the index does not know, unless it has been stored anew.
    pub(crate) fn sweep(&mut self, tier: usize, key: Key) {
        if !self.holders(&key).contains(tier) {
            self.traffic[tier].queue.remove(key, !self.tiers[tier].is_shared());
        }
    }

    pub(crate) fn retry_leftovers(&mut self, tier: usize, at_most: usize) {
        for _ in 0..at_most {
            let Some(key) = self.traffic[tier].leftovers.pop_front() else { break };
            self.sweep(tier, key);
        }
    }

    // ---- Health and the end ----

    /// Uses each tier, or bypasses it, as its health says.
    pub(crate) fn follow_health(&mut self) {
        let works = |test: fn(&Health) -> bool| {
            let open = self.all() - self.released;
            open.filter(|tier| !self.has_failed && test(&self.traffic[tier].health))
        };
        (self.readable, self.writable) = (works(Health::can_read), works(Health::can_write));
    }

    /// Takes no more chunks, and lets each tier's writer stop once it has nothing left to write.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
        self.traffic.iter().for_each(|traffic| traffic.queue.wake.notify_one());
    }

    /// Stops for good, after a panic that may have left any of this half changed.
    pub(crate) fn fail(&mut self) {
        self.has_failed = true;
        self.follow_health();
        self.close();
        let Err(error) = self.check_sound() else { return };
        self.traffic.iter_mut().for_each(|traffic| traffic.fail_flushes(&error));
        self.warnings.push(error.to_string());
    }

    /// An error if it has [failed](Self::fail).
    pub(crate) fn check_sound(&self) -> Result<()> {
        let message = "the cache has stopped after a panic in kvrack or in an eviction policy, and \
                       every lookup misses; restart it, and report the panic that it printed";
        if self.has_failed { Err(Error::new(ErrorKind::Internal, message)) } else { Ok(()) }
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.check_sound().and(if self.is_closed { Err(closed()) } else { Ok(()) })
    }

    // ---- Reading the state ----

    /// A rank that a RAM tier holds, with its header, unless its time to live has run out there.
    pub(crate) fn cached_in(&self, tier: usize, id: RankId) -> Option<Arc<Chunk>> {
        let holders = self.index.entries().rank(id).holders() - self.index.overdue_in(id.chunk);
        let (stamp, generation) = (self.ram_stamps[id.chunk.0], self.ram_generations[id.chunk.0]);
        let origin = holders.contains(tier).then_some(Origin { stamp, generation })?;
        let meta = self.index.entries().meta(id, origin)?;
        let payload = self.tiers[tier].peek_unaudited(&meta.key)?;
        Some(Chunk::with(meta, payload, None))
    }

    /// The origin of a chunk that RAM holds. A manager with one tier keeps none.
    pub(crate) fn origin_in_ram(&self, id: ChunkId) -> Option<Origin> {
        let (stamp, generation) = (self.ram_stamps[id.0], self.ram_generations[id.0]);
        (self.tiers.len() > 1).then_some(Origin { stamp, generation })
    }

    /// The generation of a rank that RAM holds.
    pub(crate) fn generation_in_ram(&self, key: &Key) -> Generation {
        let id = (self.marks.fleet.generation() > 0).then(|| self.index.entries().find(key));
        id.flatten().map_or(0, |id| self.ram_generations[id.chunk.0])
    }

    /// The fastest of this host's own tiers that can serve a rank to a peer, and the generation of
    /// that copy.
    pub(crate) fn local_copy(&self, id: RankId) -> Option<(usize, Generation)> {
        let entries = self.index.entries();
        let usable = self.readable - self.shared - self.index.overdue_in(id.chunk);
        let tier = (entries.rank(id).holders() & usable).fastest()?;
        let generations =
            if self.ram.contains(tier) { &self.ram_generations } else { &self.store_generations };
        let is_void = self.is_closed || self.is_being_cleared(entries.owner(id.chunk)?);
        (!is_void).then_some((tier, generations[id.chunk.0]))
    }

    fn cached(&self, id: RankId) -> Option<Arc<Chunk>> {
        self.ram.iter().find_map(|tier| self.cached_in(tier, id))
    }

    /// A rank that is still in some queue, and so needs no read.
    pub(crate) fn unwritten(&self, key: &Key) -> Option<&Arc<Chunk>> {
        self.traffic.iter().find_map(|traffic| traffic.queue.unwritten(key))
    }

    /// Whether a tier's backend should have this record now.
    pub(crate) fn is_written(&self, tier: usize, key: &Key) -> bool {
        self.holders(key).contains(tier) && self.traffic[tier].queue.unwritten(key).is_none()
    }

    /// How a tier holds a rank.
    pub(crate) fn stored(&self, tier: usize, key: &Key) -> Stored {
        self.index
            .entries()
            .find(key)
            .map(|id| self.index.space(tier).stored(id))
            .unwrap_or_default()
    }

    /// The key of a rank's record in a tier. The rank must be in the index.
    pub(crate) fn record_key(&self, tier: usize, key: Key) -> Key {
        let (entries, codec) = (self.index.entries(), &self.tiers[tier].codec);
        let id = (self.shared.contains(tier) || codec.seals()).then(|| entries.find(&key));
        let name = |id: RankId| {
            Some(codec.name(self.index.space(tier).stored(id).name, key, entries.owner(id.chunk)?))
        };
        id.flatten().and_then(name).unwrap_or(key)
    }

    /// The tiers that no write is waiting for.
    pub(crate) fn empty_queues(&self) -> TierSet {
        self.all().filter(|tier| self.traffic[tier].queue.bytes() == 0)
    }

    pub(crate) fn emit(&self, change: Change, tier: usize, key: Key, len: usize) {
        self.events.emit(change, Holding { tier: tier as u8, key, len: len as u32 });
    }

    pub(crate) fn all(&self) -> TierSet {
        TierSet::above(self.tiers.len())
    }

    /// The tiers that hold any rank of the chunk with this key.
    fn begun(&self, key: &Key) -> TierSet {
        let entries = self.index.entries();
        entries.find(key).map_or(TierSet::NONE, |id| entries.holders(id.chunk))
    }

    fn is_overfull(&self, tier: usize) -> bool {
        self.index.space(tier).used() > self.index.space(tier).limit()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.events.close();
    }
}

impl Traffic {
    /// Whether it has nothing left to write, remove or flush.
    pub(crate) fn is_idle(&self) -> bool {
        self.queue.is_idle() && self.debts.ranks == 0
    }

    pub(crate) fn fail_flushes(&mut self, error: &Error) {
        let held = std::iter::from_fn(|| self.debts.release_flush(true));
        held.chain(self.queue.take_flushes()).for_each(|reply| _ = reply.send(Err(error.clone())));
        self.queue.wake.notify_one();
    }
}

pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the storage manager is closed")
}
