//! All that changes, under one lock. Nothing here waits, logs or does I/O.
//!
//! The index says what each tier *should* hold. A chunk enters and leaves it at once, and the
//! tier's queue then makes the backend follow. Until its put has ended, a chunk is served from the
//! queue.

mod breaker;
mod events;
mod health;
mod index;
mod journal;
mod known;
mod modes;
mod prefix;
mod queue;
mod seen;
mod shares;
mod sizes;
mod tally;
mod tier_set;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ops::Range,
    sync::Arc,
};

use kvrack_backend::{Change, Key, Reason, Result};
use kvrack_collections::KeyMap;
use tokio::time::Instant;

use self::{
    breaker::Breaker,
    journal::Journal,
    known::Known,
    queue::Queue,
    seen::Seen,
    tally::{Errors, Histogram, Removals},
};
pub(crate) use self::{
    breaker::STRIKES,
    events::Events,
    index::{Index, LeaseId, Shelf},
    journal::{Entry, Holding},
    queue::{Call, Reply},
    shares::Shares,
    tally::name_of,
    tier_set::TierSet,
};
use crate::{
    Status, TierStatus,
    chunk::Target,
    chunk::{Chunk, Meta},
    config::WriteMode,
    hub::closed,
    marks::{Marks, Stamps},
    tier::{Flight, Tier},
};

/// The most chunks that a long job deals with in one hold of the lock.
pub(crate) const STRIDE: usize = 1024;

pub(crate) struct State {
    pub(crate) tiers: Arc<[Tier]>,
    pub(crate) index: Index,
    /// One for each tier.
    pub(crate) lanes: Vec<Lane>,
    /// The tiers that are neither bypassed nor still being scanned.
    pub(crate) ready: TierSet,
    pub(crate) marks: Marks,
    pub(crate) stamps: Stamps,
    pub(crate) events: Events,
    pub(crate) journal: Journal,
    pub(crate) totals: Status,
    pub(crate) errors: Errors,
    pub(crate) closed: bool,
}

/// One tier's traffic.
#[derive(Default)]
pub(crate) struct Lane {
    pub(crate) known: Known,
    /// The chunks whose expiry has been started again, and since when that is remembered.
    pub(crate) renewed: (Option<Instant>, HashSet<Key>),
    pub(crate) queue: Queue,
    /// The bytes that may wait in it, unless the tier keeps pool buffers.
    pub(crate) queue_limit: u64,
    /// What its chunks' headers will need, if it has an [heir](State::heir).
    pub(crate) metas: KeyMap<Meta>,
    /// The keys that were stored lately, if it writes on reuse.
    seen: Option<Seen>,
    pub(crate) breaker: Breaker,
    /// Why it was bypassed, until that has been logged outside the lock.
    pub(crate) unlogged_bypass: Option<String>,
    pub(crate) totals: TierStatus,
    pub(crate) removals: Removals,
    pub(crate) reads: Histogram,
    pub(crate) writes: Histogram,
    /// Whether the index has the records that the backend had at start.
    pub(crate) recovered: bool,
    /// The reads under way, for others to join. One whose chunk has left the tier is not listed.
    pub(crate) flights: HashMap<Key, Arc<Flight>>,
    /// The chunks whose records have been lent, and so checked, since they entered the tier.
    pub(crate) checked: HashSet<Key>,
    /// The records that were found damaged at start, until a verification has told of them.
    pub(crate) lost_at_start: u64,
    /// The bytes of reads that have not ended, on time or late.
    pub(crate) reading: u64,
    /// Records that could not be removed. They are tried again with later puts and flushes.
    pub(crate) leftovers: VecDeque<Key>,
    /// How often each chunk has failed to read since the tier was last bypassed.
    pub(crate) read_failures: HashMap<Key, u8>,
    /// How many of the dropped and failed writes a flush has told of.
    pub(crate) reported_losses: u64,
}

impl Lane {
    fn of(tier: &Tier) -> Self {
        let seen = (tier.write == WriteMode::OnReuse).then(Seen::default);
        let known = Known::new(tier.info.expiry);
        Self { known, seen, ..Self::default() }
    }
}

impl State {
    pub(crate) fn new(index: Index, tiers: Arc<[Tier]>, marks: Marks, events: Events) -> Self {
        Self {
            lanes: tiers.iter().map(Lane::of).collect(),
            tiers,
            index,
            ready: TierSet::NONE,
            stamps: Stamps::after(marks.latest()),
            marks,
            events,
            journal: Journal::default(),
            totals: Status::default(),
            errors: Errors::default(),
            closed: false,
        }
    }

    /// Offers a chunk to a tier, and says whether the tier now has it. Its policy makes room, or
    /// gives up the new chunk itself, which counts as an eviction. What it gives up may be handed
    /// down to the tiers whose queues are `open`.
    pub(crate) fn admit(&mut self, tier: usize, chunk: &Arc<Chunk>, open: TierSet) -> bool {
        let Meta { key, len, .. } = chunk.meta;
        if !self.index.insert(tier, &chunk.meta, false) {
            self.index.stored_again(tier, &key);
            return self.index.holders(&key).contains(tier);
        }
        while self.index.shelves[tier].is_overfull() {
            let victim = self.index.victim(tier, Some(&key), |_| true).unwrap_or(key);
            let is_turned_away = self.index.siblings(victim).any(|sibling| sibling == key);
            if is_turned_away {
                self.hand_down(tier, chunk, open);
                self.index.remove(tier, &key, Reason::Evicted);
                self.count_removal(tier, key, Reason::Evicted);
                self.evict_ranks(tier, chunk.meta.shard.siblings(key), open);
                return false;
            }
            self.evict_ranks(tier, self.index.siblings(victim), open);
        }
        if self.heir(tier).is_some() {
            self.lanes[tier].metas.insert(*key.as_bytes(), chunk.meta.clone());
        }
        self.retry_leftovers(tier, 2);
        self.lanes[tier].queue.put(chunk.clone());
        self.remember(tier, key);
        self.emit(Change::Stored, tier, key, len);
        true
    }

    /// Takes a chunk out of a tier, and gives its length if it was there.
    pub(crate) fn discard(&mut self, tier: usize, key: Key, reason: Reason) -> Option<usize> {
        let len = self.index.remove(tier, &key, reason)?;
        let lane = &mut self.lanes[tier];
        lane.queue.remove(key);
        lane.metas.remove(key.as_bytes());
        lane.flights.remove(&key);
        lane.checked.remove(&key);
        lane.read_failures.remove(&key);
        self.count_removal(tier, key, reason);
        self.emit(Change::Removed(reason), tier, key, len);
        Some(len)
    }

    pub(crate) fn count_removal(&mut self, tier: usize, key: Key, reason: Reason) {
        let lane = &mut self.lanes[tier];
        lane.removals.add(reason);
        match reason {
            Reason::Evicted => lane.totals.evicted_chunks += 1,
            Reason::WriteFailed => lane.totals.failed_writes += 1,
            Reason::Damaged => self.found_damaged(tier, key),
            _ => {}
        }
    }

    /// Evicts `bytes` of chunks that take room now, as those in a queue do not, and says whether
    /// there was any. It stops if the policy would sooner give up the `newcomer`, which it leaves.
    ///
    /// A chunk that is handed down keeps its buffer until it is written. So only an empty queue
    /// gets any: a caller that cannot wait for it calls again, and that frees memory at once.
    pub(crate) fn evict(&mut self, tier: usize, bytes: usize, newcomer: Option<&Key>) -> bool {
        let open = self.empty_queues();
        let mut freed = 0;
        while freed < bytes {
            let lanes = &self.lanes;
            let written = |key: &Key| lanes.iter().all(|lane| lane.queue.unwritten(key).is_none());
            let victim = self.index.victim(tier, newcomer, written);
            let spares =
                |victim: &Key| self.index.siblings(*victim).all(|key| Some(&key) != newcomer);
            let Some(victim) = victim.filter(spares) else { break };
            freed += self.evict_ranks(tier, self.index.siblings(victim), open);
        }
        freed > 0
    }

    /// The tiers that no chunk is waiting for.
    pub(crate) fn empty_queues(&self) -> TierSet {
        (0..self.lanes.len()).filter(|tier| self.lanes[*tier].queue.bytes() == 0).collect()
    }

    /// A chunk that lacks one rank is of no use on any, so they go together. Gives their length.
    fn evict_ranks(
        &mut self,
        tier: usize,
        ranks: impl Iterator<Item = Key>,
        open: TierSet,
    ) -> usize {
        let evict = |key| (!self.index.is_leased(&key)).then(|| self.give_up(tier, key, open))?;
        ranks.filter_map(evict).sum()
    }

    /// Marks `target` as cleared, and takes its chunks out of every tier.
    pub(crate) fn clear(&mut self, target: Target) -> Result<()> {
        self.discard_among(target, 0..self.index.end())?;
        self.marks.add(target, self.stamps.next());
        Ok(())
    }

    /// Takes the chunks of `target` that have these `ids` out of every tier, and leaves no mark.
    pub(crate) fn discard_among(&mut self, target: Target, ids: Range<u32>) -> Result<()> {
        if self.closed {
            return Err(closed());
        }
        for (key, holders) in self.index.select(target, ids).collect::<Vec<_>>() {
            for tier in holders.iter() {
                self.discard(tier, key, Reason::Cleared);
            }
        }
        Ok(())
    }

    /// Whether a tier's queue has no room for `len` more bytes. An empty one takes any chunk.
    pub(crate) fn is_congested(&self, tier: usize, len: usize) -> bool {
        let (queued, limit) = (self.lanes[tier].queue.bytes(), self.lanes[tier].queue_limit);
        !self.tiers[tier].keeps_pool_buffers() && queued > 0 && queued + len as u64 > limit
    }

    /// The tiers whose queues have room for `len` more bytes.
    pub(crate) fn uncongested(&self, len: usize) -> TierSet {
        (0..self.tiers.len()).filter(|tier| !self.is_congested(*tier, len)).collect()
    }

    /// Whether a tier could take a chunk now, were there room in its queue.
    pub(crate) fn can_take(&self, tier: usize, meta: &Meta) -> bool {
        self.ready.contains(tier)
            && self.tiers[tier].fits(meta.len)
            && !self.lanes[tier].queue.is_stuck(&meta.key)
    }

    /// A chunk that is still in some queue, and so needs no read.
    pub(crate) fn unwritten(&self, key: &Key) -> Option<&Arc<Chunk>> {
        self.lanes.iter().find_map(|lane| lane.queue.unwritten(key))
    }

    /// Queues the removal of a record that the index does not know, unless it has been stored anew.
    pub(crate) fn sweep(&mut self, tier: usize, key: Key) {
        if !self.index.holders(&key).contains(tier) {
            self.lanes[tier].queue.remove(key);
        }
    }

    pub(crate) fn retry_leftovers(&mut self, tier: usize, at_most: usize) {
        for _ in 0..at_most {
            let Some(key) = self.lanes[tier].leftovers.pop_front() else { break };
            self.sweep(tier, key);
        }
    }

    pub(crate) fn emit(&mut self, change: Change, tier: usize, key: Key, len: usize) {
        self.events.emit(change, &self.tiers[tier].name, key, len);
        let holding = Holding { tier: tier as u8, key, len: len as u32 };
        match change {
            Change::Stored => self.journal.record((holding, None)),
            Change::Removed(reason) => self.journal.record((holding, Some(reason))),
            _ => {}
        }
    }

    /// Takes no more chunks, and lets each tier's writer stop once its queue is empty.
    pub(crate) fn close(&mut self) {
        self.closed = true;
        self.lanes.iter().for_each(|lane| lane.queue.wake.notify_one());
    }
}
