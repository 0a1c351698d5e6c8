//! Which tiers hold which chunks, how full they are, and what each would give up next.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    ops::Range,
    time::Duration,
};

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Footprint, Key, Parent, Reason};
use kvrack_collections::KeyMap;
use tokio::time::Instant;

use super::{Shares, TierSet, prefix::longest_prefix, ttl::Deadlines};
use crate::{
    Chain, Clock,
    chunk::Meta,
    config::WriteMode,
    identity::{Owner, chain::Shard},
    marks::Target,
    service::LEASE_TIME,
    tier::Tier,
};

/// It lives for as long as a tier holds the chunk or a lease names it, so a lease's ids stay true.
#[derive(Clone, Copy)]
struct Entry {
    len: NonZeroU32,
    /// The low halves of the owner's ids. Should two owners share one, a clear takes too much.
    model: u32,
    tenant: u32,
    leases: u16,
    holders: TierSet,
    shard: Shard,
}

impl Entry {
    /// What the chunk takes in a tier, with all its ranks, since they go together.
    fn bytes(&self, footprint: &Footprint) -> u64 {
        footprint.of(self.len.get() as usize) * u64::from(self.shard.ranks)
    }
}

/// One tier's part of the index.
pub(crate) struct Shelf {
    policy: Box<dyn EvictionPolicy>,
    footprint: Footprint,
    /// The tier's capacity, or what it holds if a shrink has left that above it.
    pub(super) limit: u64,
    shares: Option<Shares>,
    deadlines: Option<Deadlines>,
    /// The model, the tenant and the id of each chunk, if the tier can be listed.
    by_owner: Option<BTreeSet<(u32, u32, u32)>>,
    /// Whether a chunk may come before its parent, which a faster tier still holds.
    writes_late: bool,
    pub(crate) used: u64,
    pub(crate) chunks: u64,
}

impl Shelf {
    pub(crate) fn new(
        tier: &Tier,
        policy: Box<dyn EvictionPolicy>,
        shares: Option<Shares>,
    ) -> Self {
        let (footprint, limit) = (tier.info.footprint, tier.capacity());
        let (deadlines, writes_late) =
            (tier.ttl.map(Deadlines::new), tier.write != WriteMode::Always);
        Self {
            policy,
            footprint,
            limit,
            shares,
            deadlines,
            by_owner: tier.can_be_listed().then(BTreeSet::new),
            writes_late,
            used: footprint.fixed,
            chunks: 0,
        }
    }

    pub(crate) fn is_overfull(&self) -> bool {
        self.used > self.limit
    }

    /// The limit stops at what it holds, so that no store has to do the evicting for a shrink.
    pub(super) fn resize(&mut self, capacity: u64, shares: Option<(u64, BTreeMap<u32, u64>)>) {
        self.limit = capacity.max(self.used);
        if let Some((old, new)) = self.shares.as_mut().zip(shares) {
            old.resize(new, capacity);
        }
    }
}

/// Names a lease. Later ones have later deadlines, so they expire in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LeaseId(Instant, u64);

pub(crate) struct Index {
    entries: KeyMap<Entry>,
    pub(crate) shelves: Vec<Shelf>,
    pub(super) with_ttl: TierSet,
    leases: BTreeMap<LeaseId, Vec<ChunkId>>,
    leases_given: u64,
    clock: Box<dyn Clock>,
}

impl Index {
    pub(crate) fn new(shelves: Vec<Shelf>, clock: Box<dyn Clock>) -> Self {
        let with_ttl = (0..shelves.len()).filter(|it| shelves[*it].deadlines.is_some()).collect();
        Self {
            entries: KeyMap::default(),
            shelves,
            with_ttl,
            leases: [].into(),
            leases_given: 0,
            clock,
        }
    }

    /// The tiers that hold a chunk, and its length.
    pub(crate) fn find(&self, key: &Key) -> Option<(TierSet, usize)> {
        let entry = self.entries.get(key.as_bytes()).filter(|entry| !entry.holders.is_empty())?;
        Some((entry.holders, entry.len.get() as usize))
    }

    pub(crate) fn holders(&self, key: &Key) -> TierSet {
        self.find(key).map_or(TierSet::NONE, |(holders, _)| holders)
    }

    /// The low halves of the ids of a chunk's owner.
    pub(crate) fn owner(&self, key: &Key) -> Option<Owner> {
        let entry = self.entries.get(key.as_bytes())?;
        Some(Owner { model: entry.model.into(), tenant: entry.tenant.into() })
    }

    /// The chunks that some tier holds and that a clear of `target` takes.
    pub(crate) fn select(&self, target: Target) -> impl Iterator<Item = (Key, TierSet)> {
        let chosen = self.entries.iter_from(0).filter(move |(.., entry)| match target {
            Target::All => true,
            Target::Model(model) => entry.model == model as u32,
            Target::Tenant(tenant) => entry.tenant == tenant as u32,
        });
        chosen.map(|(_, key, entry)| (Key::new(*key), entry.holders))
    }

    /// Each chunk's id, key, holders and length, in the order of the ids from `first` on. A chunk
    /// keeps its id for as long as any tier holds it.
    pub(crate) fn chunks_from(&self, first: u32) -> impl Iterator<Item = (u32, Key, TierSet, u32)> {
        let entries = self.entries.iter_from(first);
        entries.map(|(id, key, entry)| (id, Key::new(*key), entry.holders, entry.len.get()))
    }

    pub(crate) fn keys_in(&self, tier: usize) -> Vec<Key> {
        let held = self.select(Target::All).filter(|(_, holders)| holders.contains(tier));
        held.map(|(key, _)| key).collect()
    }

    /// The chunks of a tier that may be `owner`'s, in the order of their ids from `first` on. There
    /// are none unless the tier can be listed.
    pub(crate) fn keys_of(
        &self,
        owner: Owner,
        tier: usize,
        first: u32,
    ) -> impl Iterator<Item = (u32, Key)> {
        let at = move |id| (owner.model as u32, owner.tenant as u32, id);
        let all = self.shelves[tier].by_owner.iter();
        let owned = all.flat_map(move |all| all.range(at(first)..=at(u32::MAX)));
        owned.filter_map(|(.., id)| Some((*id, Key::new(*self.entries.at(*id)?.0))))
    }

    /// Adds a chunk to a tier, which may overfill it. `restored` says that the tier had it at start.
    /// It is refused if the tier has it, if another tier has it with another length, or if its
    /// record has outlived the `ttl`.
    pub(crate) fn insert(&mut self, tier: usize, meta: &Meta, restored: bool) -> bool {
        let Some(len) = NonZeroU32::new(meta.len as u32) else { return false };
        let (leases, mut holders) = match self.entries.get(meta.key.as_bytes()) {
            Some(old) if old.holders.contains(tier) => return false,
            Some(old) if old.len != len && !old.holders.is_empty() => return false,
            Some(old) => (old.leases, old.holders),
            None => (0, TierSet::NONE),
        };
        let deadlines = self.shelves[tier].deadlines.as_ref();
        let left = deadlines.filter(|_| restored).map(|deadlines| deadlines.left(meta.stamp));
        if left == Some(Duration::ZERO) {
            return false;
        }
        let parent = meta.parent.map_or(Parent::None, |parent| self.parent(tier, &parent));
        holders.insert(tier);
        let (model, tenant) = (meta.owner.model as u32, meta.owner.tenant as u32);
        let entry = Entry { len, model, tenant, leases, holders, shard: meta.shard };
        let (id, _) = self.entries.insert(*meta.key.as_bytes(), entry);

        let shelf = &mut self.shelves[tier];
        let candidate = Candidate::new(ChunkId(id), meta.key, parent, shelf.footprint.of(meta.len));
        shelf.used += candidate.bytes;
        shelf.chunks += 1;
        if let Some(by_owner) = &mut shelf.by_owner {
            by_owner.insert((model, tenant, id));
        }
        shelf
            .shares
            .iter_mut()
            .for_each(|it| it.add(tenant, candidate.bytes, meta.shard.ranks.into()));
        let now = self.clock.now();
        match (&mut shelf.deadlines, left) {
            (Some(deadlines), Some(left)) => deadlines.set(candidate.id, now.saturating_add(left)),
            (Some(deadlines), None) => deadlines.renew(candidate.id, now),
            (None, _) => {}
        }
        match restored {
            true => shelf.policy.restore(&candidate, now),
            false => shelf.policy.insert(&candidate, now),
        }
        true
    }

    fn parent(&self, tier: usize, key: &Key) -> Parent {
        let above = || {
            let faster = TierSet::above(if self.shelves[tier].writes_late { tier } else { 0 });
            faster.iter().find_map(|faster| self.id_in(faster, key)).map(Parent::Above)
        };
        self.id_in(tier, key).map(Parent::Held).or_else(above).unwrap_or(Parent::Absent)
    }

    /// Takes a chunk out of a tier, and gives its length if it was there.
    pub(crate) fn remove(&mut self, tier: usize, key: &Key, reason: Reason) -> Option<usize> {
        let id = self.id_in(tier, key)?;
        let entry = self.entries.at_mut(id.0)?;
        entry.holders.remove(tier);
        let (len, shelf) = (entry.len.get() as usize, &mut self.shelves[tier]);
        shelf.used -= shelf.footprint.of(len);
        shelf.chunks -= 1;
        if let Some(by_owner) = &mut shelf.by_owner {
            by_owner.remove(&(entry.model, entry.tenant, id.0));
        }
        let (tenant, bytes) = (entry.tenant, shelf.footprint.of(len));
        shelf.shares.iter_mut().for_each(|it| it.remove(tenant, bytes));
        shelf.deadlines.iter_mut().for_each(|deadlines| deadlines.remove(id));
        shelf.policy.remove(id, reason, self.clock.now());
        self.forget_if_unused(id);
        Some(len)
    }

    /// What the tier's policy gives up next: the `newcomer`, or a chunk that is `allowed` and has
    /// no lease, within the quotas. Any other answer is passed over, since a policy can be anyone's.
    pub(crate) fn victim(
        &mut self,
        tier: usize,
        newcomer: Option<&Key>,
        allowed: impl Fn(&Key) -> bool,
    ) -> Option<Key> {
        self.expire_leases();
        let evictable_key = |id: ChunkId| {
            let (key, entry) = self.entries.at(id.0)?;
            let key = Key::new(*key);
            let free = newcomer == Some(&key) || (entry.leases == 0 && allowed(&key));
            (free && entry.holders.contains(tier)).then_some(key)
        };
        let Shelf { policy, shares, footprint, .. } = &mut self.shelves[tier];
        let mut among = |is_open: &dyn Fn(&Entry) -> bool| {
            let key = |id: ChunkId| {
                evictable_key(id)
                    .filter(|_| self.entries.at(id.0).is_some_and(|(_, entry)| is_open(entry)))
            };
            key(policy.victim(&|id| key(id).is_some(), self.clock.now())?)
        };
        let Some(shares) = shares else { return among(&|_| true) };
        let newcomer = newcomer.and_then(|key| Some(self.entries.get(key.as_bytes())?.tenant));
        let spare = shares
            .can_anyone_spare(newcomer)
            .then(|| among(&|it| shares.can_spare(it.tenant, it.bytes(footprint), newcomer)));
        spare.flatten().or_else(|| among(&|it| shares.must_give_way(it.tenant, newcomer)))
    }

    /// What a shrinking tier gives up next. Tenants that are each less than a chunk above their
    /// shares can overfill it together, and then the capacity comes before the quotas.
    pub(super) fn surplus(&mut self, tier: usize) -> Option<Key> {
        self.victim(tier, None, |_| true).or_else(|| {
            let shares = self.shelves[tier].shares.take_if(|it| !it.can_anyone_spare(None))?;
            let victim = self.victim(tier, None, |_| true);
            self.shelves[tier].shares = Some(shares);
            victim
        })
    }

    /// Whether a lease or a quota keeps a chunk in a tier.
    pub(crate) fn is_protected(&self, tier: usize, key: &Key) -> bool {
        let Some(entry) = self.entries.get(key.as_bytes()) else { return false };
        let Shelf { shares, footprint, .. } = &self.shelves[tier];
        let may_go = |shares: &Shares| {
            shares.can_spare(entry.tenant, entry.bytes(footprint), None)
                || shares.must_give_way(entry.tenant, None)
        };
        entry.leases > 0 || !shares.as_ref().is_none_or(may_go)
    }

    /// Leases what the longest servable prefix of `chain` needs from the `usable` tiers, and gives
    /// the prefix's length.
    pub(crate) fn lookup(&mut self, chain: &Chain, usable: TierSet) -> (Option<LeaseId>, usize) {
        self.expire_leases();
        let (hit, ids) = longest_prefix(chain, |key| self.leasable(key, usable));
        let now = self.clock.now();
        self.shelves.iter_mut().for_each(|shelf| shelf.policy.look_up(chain.keys(), now));
        self.tell_policies(&ids, |policy, chain, now| policy.touch(chain, now));
        (self.lease(ids), hit)
    }

    /// The length that a [`lookup`](Self::lookup) would find.
    pub(crate) fn peek(&self, chain: &Chain, usable: TierSet) -> usize {
        longest_prefix(chain, |key| self.leasable(key, usable)).0
    }

    /// Leases the leading `keys` that the `usable` tiers hold, and says how many those are.
    pub(crate) fn claim(&mut self, keys: &[Key], usable: TierSet) -> (Option<LeaseId>, usize) {
        self.expire_leases();
        let ids: Vec<_> = keys.iter().map_while(|key| self.leasable(key, usable)).collect();
        let count = ids.len();
        (self.lease(ids), count)
    }

    /// Counts the chunks of `range` as used, after a lookup has counted those before them.
    pub(crate) fn touch(&mut self, part: &Chain, range: Range<usize>) {
        let keys = part.keys()[range.clone()].iter();
        let ids: Vec<_> =
            keys.filter_map(|key| self.entries.id(key.as_bytes())).map(ChunkId).collect();
        self.tell_policies(&ids, |policy, chain, now| policy.touch(chain, now));
        // The whole chain follows as no hit, so that no chunk outlasts those before it.
        self.extend(part, range.end);
    }

    fn leasable(&self, key: &Key, usable: TierSet) -> Option<ChunkId> {
        let id = self.entries.id(key.as_bytes())?;
        let (_, entry) = self.entries.at(id)?;
        let is_overdue = |tier: &usize| {
            let deadlines = self.shelves[*tier].deadlines.as_ref();
            deadlines.is_some_and(|it| it.is_overdue(ChunkId(id), self.clock.now()))
        };
        let overdue = (entry.holders & self.with_ttl).iter().filter(is_overdue).collect();
        (!((entry.holders & usable) - overdue).is_empty() && entry.leases < u16::MAX)
            .then_some(ChunkId(id))
    }

    fn lease(&mut self, mut ids: Vec<ChunkId>) -> Option<LeaseId> {
        self.keep_alive(&ids);
        ids.retain(|id| {
            let entry = self.entries.at_mut(id.0).filter(|entry| entry.leases < u16::MAX);
            entry.map(|entry| entry.leases += 1).is_some()
        });
        self.leases_given += 1;
        let lease =
            (!ids.is_empty()).then(|| LeaseId(Instant::now() + LEASE_TIME, self.leases_given))?;
        self.leases.insert(lease, ids);
        Some(lease)
    }

    /// Ends a lease, unless it has ended already.
    pub(crate) fn release(&mut self, lease: LeaseId) {
        for id in self.leases.remove(&lease).unwrap_or_default() {
            if let Some(entry) = self.entries.at_mut(id.0) {
                entry.leases -= 1;
            }
            self.forget_if_unused(id);
        }
    }

    /// The keys of all ranks of a chunk.
    pub(crate) fn siblings(&self, key: Key) -> impl Iterator<Item = Key> + use<> {
        self.entries.get(key.as_bytes()).map_or(Shard::ONLY, |entry| entry.shard).siblings(key)
    }

    pub(crate) fn leased_keys(&self, lease: LeaseId) -> Vec<Key> {
        let ids = self.leases.get(&lease).into_iter().flatten();
        ids.filter_map(|id| Some(Key::new(*self.entries.at(id.0)?.0))).collect()
    }

    pub(crate) fn is_leased(&self, key: &Key) -> bool {
        self.entries.get(key.as_bytes()).is_some_and(|entry| entry.leases > 0)
    }

    pub(crate) fn live_leases(&mut self) -> usize {
        self.expire_leases();
        self.leases.len()
    }

    /// Tells the policies that a store is about to add to the first `end` chunks of `part`.
    pub(crate) fn extend(&mut self, part: &Chain, end: usize) {
        let (keys, now) = (&part.keys()[..end], self.clock.now());
        self.shelves.iter_mut().for_each(|shelf| shelf.policy.store(keys, now));
        if !part.needs_prefix() {
            return;
        }
        let ids: Vec<_> =
            keys.iter().filter_map(|key| self.entries.id(key.as_bytes())).map(ChunkId).collect();
        self.tell_policies(&ids, |policy, chain, now| policy.extend(chain, now));
        self.keep_alive(&ids);
    }

    /// Starts a chunk's time to live in a tier again, if it is there.
    pub(crate) fn stored_again(&mut self, tier: usize, key: &Key) {
        if self.with_ttl.contains(tier)
            && let Some(id) = self.id_in(tier, key)
            && let Some(deadlines) = &mut self.shelves[tier].deadlines
        {
            deadlines.renew(id, self.clock.now());
        }
    }

    /// Starts the time to live of these chunks again, wherever it has not run out.
    fn keep_alive(&mut self, ids: &[ChunkId]) {
        for tier in self.with_ttl.iter() {
            let Some(deadlines) = &mut self.shelves[tier].deadlines else { continue };
            let now = self.clock.now();
            for id in ids {
                let is_held = self.entries.at(id.0).is_some_and(|it| it.1.holders.contains(tier));
                if is_held && !deadlines.is_overdue(*id, now) {
                    deadlines.renew(*id, now);
                }
            }
        }
    }

    pub(super) fn is_overdue(&self, tier: usize, key: &Key) -> bool {
        let held = self.shelves[tier].deadlines.as_ref().zip(self.id_in(tier, key));
        held.is_some_and(|(deadlines, id)| deadlines.is_overdue(id, self.clock.now()))
    }

    /// Up to `count` chunks that have outlived a tier's `ttl` and have no lease.
    pub(super) fn overdue(&mut self, tier: usize, count: usize) -> Vec<Key> {
        self.expire_leases();
        let ids = self.shelves[tier].deadlines.iter().flat_map(|it| it.overdue(self.clock.now()));
        let free = ids.filter_map(|id| self.entries.at(id.0)).filter(|it| it.1.leases == 0);
        free.map(|(key, _)| Key::new(*key)).take(count).collect()
    }

    fn tell_policies(
        &mut self,
        ids: &[ChunkId],
        tell: impl Fn(&mut dyn EvictionPolicy, &[ChunkId], Duration),
    ) {
        let (mut held, now) = (Vec::with_capacity(ids.len()), self.clock.now());
        for (tier, shelf) in self.shelves.iter_mut().enumerate() {
            let holds = |id: &&ChunkId| {
                self.entries.at(id.0).is_some_and(|(_, entry)| entry.holders.contains(tier))
            };
            held.clear();
            held.extend(ids.iter().filter(holds));
            if !held.is_empty() {
                tell(&mut *shelf.policy, &held, now);
            }
        }
    }

    fn id_in(&self, tier: usize, key: &Key) -> Option<ChunkId> {
        let id = self.entries.id(key.as_bytes())?;
        self.entries.at(id)?.1.holders.contains(tier).then_some(ChunkId(id))
    }

    fn expire_leases(&mut self) {
        while let Some((&lease, _)) = self.leases.first_key_value()
            && lease.0 <= Instant::now()
        {
            self.release(lease);
        }
    }

    fn forget_if_unused(&mut self, id: ChunkId) {
        if let Some((&key, entry)) = self.entries.at(id.0)
            && entry.leases == 0
            && entry.holders.is_empty()
        {
            self.entries.remove(&key);
        }
    }
}
