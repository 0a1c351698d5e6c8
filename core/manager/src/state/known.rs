//! What is known of a shared tier, and for how long.
//!
//! A chunk that the tier was found to have is an entry of the index like any other, until it
//! expires. That the tier lacks a chunk is never remembered: another host may store it at any time.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use kvrack_backend::{Change, Key, Reason};
use tokio::time::Instant;

use super::{State, TierSet};
use crate::{chunk::Meta, identity::shared_key};

/// How long an answer is believed, at most.
const LIFETIME: Duration = Duration::from_secs(60);
/// How long a damaged record is written over instead of passed by. It outlasts any request.
const GRUDGE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Known {
    lifetime: Duration,
    /// When each chunk entered the index, the oldest first. Some have left it since.
    present: VecDeque<(Instant, Key)>,
    /// Records that failed the check. They are left in the store, where another host may just have
    /// mended them.
    damaged: HashMap<Key, Instant>,
    damaged_order: VecDeque<(Instant, Key)>,
    /// How many calls are still running that a lookup has given up on.
    pub(crate) late_asks: usize,
}

impl Known {
    /// For a tier whose records have this `expiry`.
    pub(crate) fn new(expiry: Option<Duration>) -> Self {
        Self {
            lifetime: expiry.map_or(LIFETIME, |expiry| LIFETIME.min(expiry / 2)),
            ..Self::default()
        }
    }

    pub(crate) fn was_damaged(&self, key: &Key) -> bool {
        self.damaged.contains_key(key)
    }

    /// Whether a lookup should ask for it, as it need not for a record that was just found damaged.
    pub(crate) fn is_worth_asking(&self, key: &Key) -> bool {
        self.damaged.get(key).is_none_or(|since| since.elapsed() >= LIFETIME)
    }

    /// Its record has been written, or has passed the check.
    pub(crate) fn trust(&mut self, key: &Key) {
        self.damaged.remove(key);
    }

    fn forgive(&mut self) {
        let is_old = |(since, _): &mut (Instant, Key)| since.elapsed() >= GRUDGE;
        while let Some((since, key)) = self.damaged_order.pop_front_if(is_old) {
            if self.damaged.get(&key) == Some(&since) {
                self.damaged.remove(&key);
            }
        }
    }
}

impl State {
    pub(crate) fn found_damaged(&mut self, tier: usize, key: Key) {
        let (lane, now) = (&mut self.lanes[tier], Instant::now());
        lane.totals.damaged_chunks += 1;
        if self.tiers[tier].is_shared() {
            lane.known.damaged.insert(key, now);
            lane.known.damaged_order.push_back((now, key));
        }
    }

    /// The key of a chunk's record in a tier. The chunk must be in the index.
    pub(crate) fn record_key(&self, tier: usize, key: Key) -> Key {
        let owner = self.tiers[tier].is_shared().then(|| self.index.owner(&key));
        owner.flatten().map_or(key, |owner| shared_key(key, owner))
    }

    /// A shared tier has said that it has a chunk.
    pub(crate) fn learn(&mut self, tier: usize, meta: &Meta) {
        if self.index.insert(tier, meta, false) {
            self.remember(tier, meta.key);
            self.emit(Change::Stored, tier, meta.key, meta.len);
        }
    }

    pub(super) fn remember(&mut self, tier: usize, key: Key) {
        if self.tiers[tier].is_shared() {
            self.lanes[tier].known.present.push_back((Instant::now(), key));
        }
    }

    /// Forgets that shared tiers have these chunks, so that they are asked again.
    pub(crate) fn doubt(&mut self, keys: &[Key]) {
        let shared: TierSet =
            (0..self.lanes.len()).filter(|tier| self.tiers[*tier].is_shared()).collect();
        for tier in shared.iter() {
            for key in keys {
                if self.lanes[tier].queue.unwritten(key).is_none() {
                    self.discard(tier, *key, Reason::Expired);
                }
            }
        }
    }

    /// Forgets what is too old to be believed, or to be kept.
    pub(crate) fn expire_all(&mut self) {
        self.drop_all_overdue();
        (0..self.lanes.len()).for_each(|tier| self.expire(tier, self.lanes[tier].known.lifetime));
    }

    /// Forgets the chunks that have been known for `age`, but for those that a write or a lease needs.
    pub(crate) fn expire(&mut self, tier: usize, age: Duration) {
        self.lanes[tier].known.forgive();
        for _ in 0..self.lanes[tier].known.present.len() {
            let lane = &mut self.lanes[tier];
            let oldest = lane.known.present.pop_front_if(|(since, _)| since.elapsed() >= age);
            let Some((_, key)) = oldest else { break };
            let is_elsewhere = (self.index.holders(&key) & self.ready).iter().any(|it| it != tier);
            if lane.queue.unwritten(&key).is_some() || (self.index.is_leased(&key) && !is_elsewhere)
            {
                self.remember(tier, key);
            } else {
                self.discard(tier, key, Reason::Expired);
            }
        }
    }
}
