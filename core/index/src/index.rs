//! Chunks enter and leave tiers, lookups lease them, and each tier's policy hears of both.

use std::{collections::BTreeMap, iter, ops::Range, time::Duration};

use kvrack_backend::{Candidate, ChunkId, Completion, EvictionPolicy, Key, Parent, Reason};
use kvrack_chunk::{Chain, Meta, Owner, Stored};

use crate::{
    entries::{Entries, RankId, RankState},
    holdings::{Holding, Holdings},
    pins::PinnedKeys,
    prefix::longest_prefix,
    shares::Quotas,
    space::{Space, SpaceOptions},
    tier_set::TierSet,
};

/// How long a lease protects its chunks.
pub const LEASE_TIME: Duration = Duration::from_secs(60);
/// The most chunks before a store's chain that count as used by it: 4 Mi tokens in chunks of 256.
const MAX_ANCESTORS: usize = 16_384;

/// The time since the start, on two clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Time {
    /// For leases.
    pub real: Duration,
    /// For policies and each tier's time to live. A program may inject this one.
    pub policy: Duration,
}

/// Names a lease by its deadline and its number, so leases sort in the order in which they expire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LeaseId(Duration, u64);

/// What each tier should hold. Tiers go by their position in the config.
pub struct Index {
    entries: Entries,
    spaces: Vec<Space>,
    with_ttl: TierSet,
    /// The tier that stands for other hosts' own tiers, if there is one.
    pub peers: Option<usize>,
    leases: BTreeMap<LeaseId, Vec<ChunkId>>,
    leases_given: u64,
    pinned_keys: PinnedKeys,
    holdings: Holdings,
    now: Time,
}

impl Index {
    /// An empty index of these tiers.
    pub fn new(tiers: impl IntoIterator<Item = SpaceOptions>) -> Self {
        let spaces: Vec<_> = tiers.into_iter().map(Space::new).collect();
        let with_ttl = TierSet::above(spaces.len()).filter(|it| spaces[it].deadlines.is_some());
        let (entries, leases, leases_given, pinned_keys, holdings, now) = Default::default();
        Self {
            entries,
            spaces,
            with_ttl,
            peers: None,
            leases,
            leases_given,
            pinned_keys,
            holdings,
            now,
        }
    }

    /// The chunks.
    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// What each model and each tenant holds.
    pub fn holdings(&self) -> &Holdings {
        &self.holdings
    }

    /// How full a tier is.
    pub fn space(&self, tier: usize) -> &Space {
        &self.spaces[tier]
    }

    /// The time that it was last told.
    pub fn now(&self) -> Time {
        self.now
    }

    /// Moves the time on, which ends the leases that are due.
    pub fn advance(&mut self, now: Time) {
        self.now =
            Time { real: now.real.max(self.now.real), policy: now.policy.max(self.now.policy) };
        while let Some((&lease, _)) = self.leases.first_key_value()
            && lease.0 <= self.now.real
        {
            self.release(lease);
        }
    }

    /// Changes the flags of a rank.
    pub fn update(&mut self, id: RankId, change: impl FnMut(&mut RankState)) {
        self.entries.rank_mut(id).into_iter().for_each(change);
    }

    /// Gives a tier a new capacity, and new quotas if they are given. It evicts nothing.
    pub fn resize(&mut self, tier: usize, capacity: u64, quotas: Option<Quotas>) {
        self.spaces[tier].resize(capacity, quotas);
    }

    /// Adds a rank to a tier, which may overfill it. A record that the tier had at start comes with
    /// its `age`. It is refused if the tier has it, if another tier has it with another length, or
    /// if it has outlived the tier's time to live.
    pub fn insert(&mut self, tier: usize, meta: &Meta, age: Option<Duration>) -> Option<RankId> {
        let is_pinned = self.is_wanted_by_pin(&meta.key) && self.spaces[tier].pinned.limit > 0;
        if !is_pinned && self.spaces[tier].deadlines.as_ref().is_some_and(|it| age >= Some(it.ttl))
        {
            return None;
        }
        let id = self.entries.hold(tier, meta)?;
        let first = self.is_only_rank(tier, id).then(|| {
            let bytes = self.spaces[tier].bytes_of_chunk(meta);
            Candidate::new(id.chunk, meta.key, self.parent_in(tier, id.chunk), bytes)
        });
        let space = &mut self.spaces[tier];
        if let Some(deadlines) = &mut space.deadlines {
            deadlines.start(id.chunk, self.now.policy, age.unwrap_or_default());
        }
        let before = space.holding();
        space.add(meta, first, age.is_some(), self.now.policy);
        if is_pinned {
            space.pin(id.chunk, meta);
        }
        self.count_change(tier, meta, before);
        Some(id)
    }

    /// Lets a tier have chunks on probation. `order` is a second instance of its policy, for those.
    pub fn allow_probation(&mut self, tier: usize, order: Box<dyn EvictionPolicy>) {
        self.spaces[tier].policy.allow_probation(order);
    }

    /// Says which rank, if any, goes on probation if it is the next to be inserted in a tier.
    pub fn expect_on_probation(&mut self, tier: usize, key: Option<Key>) {
        self.spaces[tier].policy.expect(key);
    }

    /// Hands a chunk to the tier's own policy, if it is on probation there.
    pub fn end_probation(&mut self, tier: usize, meta: &Meta) {
        let id = self.entries.find(&meta.key).map(|id| id.chunk);
        let Some(id) = id.filter(|id| self.spaces[tier].policy.is_on_probation(*id)) else {
            return;
        };
        let bytes = self.spaces[tier].bytes_of_chunk(meta);
        let chunk = Candidate::new(id, meta.key, self.parent_in(tier, id), bytes);
        let policy = &mut self.spaces[tier].policy;
        policy.remove(id, Reason::Evicted, self.now.policy);
        policy.expect(None);
        policy.insert(&chunk, self.now.policy);
    }

    /// Says how a tier holds a rank. One that is inserted counts at its full length until then.
    pub fn set_stored(&mut self, tier: usize, id: RankId, stored: Stored) {
        if self.spaces[tier].stored(id) != stored
            && self.entries.rank(id).holders.contains(tier)
            && let Some(meta) = self.entries.describe(id)
        {
            let before = self.spaces[tier].holding();
            self.spaces[tier].set_stored(id, &meta, stored);
            self.count_change(tier, &meta, before);
        }
    }

    /// Keeps this much of a tier for other things than chunks, which may overfill it.
    pub fn reserve(&mut self, tier: usize, bytes: u64) {
        self.spaces[tier].reserve(bytes);
    }

    /// Takes a rank out of a tier, and describes it if it was there.
    pub fn remove(&mut self, tier: usize, id: RankId, reason: Reason) -> Option<Meta> {
        let meta =
            self.entries.describe(id).filter(|_| self.entries.rank(id).holders.contains(tier))?;
        let (is_last, before) = (self.is_only_rank(tier, id), self.spaces[tier].holding());
        self.spaces[tier].remove(id, &meta, is_last, reason, self.now.policy);
        self.count_change(tier, &meta, before);
        self.entries.let_go(tier, id);
        Some(meta)
    }

    /// What an overfull tier gives up next: the `newcomer`, or a chunk that has no lease and whose
    /// ranks are all `allowed` to go.
    pub fn victim(
        &mut self,
        tier: usize,
        newcomer: Option<ChunkId>,
        allowed: Option<&dyn Fn(&Key) -> bool>,
    ) -> Option<ChunkId> {
        let entries = &self.entries;
        let keys = |id| entries.rank_ids(id).filter_map(|rank| entries.key(rank));
        let is_free =
            |id| !entries.is_leased(id) && allowed.is_none_or(|it| keys(id).all(|key| it(&key)));
        let evictable =
            |id| entries.holders(id).contains(tier) && (Some(id) == newcomer || is_free(id));
        self.spaces[tier].victim(entries, newcomer, evictable, self.now.policy)
    }

    /// What an overfull tier gives up for a `newcomer` that it has to keep.
    pub fn victim_for(&mut self, tier: usize, newcomer: ChunkId) -> Option<ChunkId> {
        let entries = &self.entries;
        let evictable =
            |id| entries.holders(id).contains(tier) && !entries.is_leased(id) && id != newcomer;
        self.spaces[tier].victim(entries, Some(newcomer), evictable, self.now.policy)
    }

    /// What a shrinking tier gives up next.
    pub fn surplus(&mut self, tier: usize) -> Option<ChunkId> {
        let entries = &self.entries;
        let evictable = |id| entries.holders(id).contains(tier) && !entries.is_leased(id);
        self.spaces[tier].surplus(entries, evictable, self.now.policy)
    }

    /// Whether a lease, a pin or a quota keeps a chunk in a tier.
    pub fn is_protected(&self, tier: usize, id: ChunkId) -> bool {
        let space = &self.spaces[tier];
        self.entries.is_leased(id)
            || space.pinned.contains(id)
            || space.is_within_quota(&self.entries, id)
    }

    /// Finds the longest prefix of `chain` that the `usable` tiers can serve. It gives the length,
    /// and the chunks that it needs.
    pub fn peek(&self, chain: &Chain, usable: TierSet) -> (usize, Vec<ChunkId>) {
        let mut before = None;
        longest_prefix(chain, |key, count| {
            let (RankId { chunk, .. }, ranks) = self.entries.find_from(key, before)?;
            before = Some(chunk);
            let usable = usable - self.overdue_in(chunk);
            ranks
                .get(..count.into())?
                .iter()
                .all(|it| it.confirmed().meets(usable))
                .then_some(chunk)
        })
    }

    /// As [`peek`](Self::peek), but it leases the chunks and tells the policies.
    pub fn look_up(&mut self, chain: &Chain, usable: TierSet) -> (usize, Option<LeaseId>) {
        let (hit, ids) = self.peek(chain, usable);
        self.spaces.iter_mut().for_each(|it| it.policy.look_up(chain.keys(), self.now.policy));
        self.tell_policies(&ids, |policy, held, now| policy.touch(held, now));
        (hit, self.lease(ids))
    }

    /// Tells the policies of another host's lookup of `chain`, which has hit the `used` keys. It gives
    /// the chunks of those that it knows.
    pub fn note_use(&mut self, chain: &[Key], used: &[Key]) -> Vec<ChunkId> {
        let ids = self.ids(used);
        self.spaces.iter_mut().for_each(|it| it.policy.look_up(chain, self.now.policy));
        self.tell_policies(&ids, |policy, held, now| policy.touch(held, now));
        self.keep_alive(&ids);
        ids
    }

    /// Tells the policies that a request has been answered.
    pub fn complete(&mut self, request: &Completion) {
        self.spaces.iter_mut().for_each(|it| it.policy.complete(request, self.now.policy));
    }

    /// What a tier's policy has learnt, for a later run.
    pub fn save_policy(&self, tier: usize) -> Option<Vec<u8>> {
        self.spaces[tier].policy.save()
    }

    /// Leases the leading `keys` that the `usable` tiers hold, and says how many those are. What an
    /// earlier lease keeps can be claimed even if it is stale or overdue.
    pub fn claim(&mut self, keys: &[Key], usable: TierSet) -> (usize, Option<LeaseId>) {
        let find = |key| {
            let id = self.entries.find(key)?;
            let rank = self.entries.rank(id);
            let holders = match self.entries.is_leased(id.chunk) {
                true => rank.holders,
                false => rank.confirmed() - self.overdue_in(id.chunk),
            };
            holders.meets(usable).then_some(id.chunk)
        };
        let ids: Vec<_> = keys.iter().map_while(find).collect();
        (ids.len(), self.lease(ids))
    }

    /// Protects a chunk as a lease does, until [`end_lease`](Self::end_lease).
    pub fn add_lease(&mut self, id: ChunkId) {
        self.entries.add_lease(id);
    }

    /// Undoes one [`add_lease`](Self::add_lease).
    pub fn end_lease(&mut self, id: ChunkId) {
        self.entries.end_lease(id);
    }

    /// Each tier that holds the chunk with this key, now or later, keeps it if its limit allows.
    pub fn pin(&mut self, key: &Key) {
        self.pinned_keys.add(key);
        self.retry_pin(key);
    }

    /// Says once that a tier has room now for a chunk that its limit on pins has kept out.
    pub fn has_new_room_for_pins(&mut self) -> bool {
        self.spaces.iter_mut().map(|it| it.pinned.has_new_room()).filter(|has| *has).count() > 0
    }

    /// Has each tier that holds this chunk keep it, if a pin names it and there is room.
    pub fn retry_pin(&mut self, key: &Key) {
        if self.is_wanted_by_pin(key)
            && let Some(meta) = self.describe_held(key)
            && let Some(id) = self.entries.find(key)
        {
            let holders = self.entries.holders(id.chunk);
            holders.iter().for_each(|tier| self.spaces[tier].pin(id.chunk, &meta));
        }
    }

    /// Undoes one [`pin`](Self::pin).
    pub fn unpin(&mut self, key: &Key) {
        self.pinned_keys.remove(key);
        if let Some(id) = self.entries.find(key).filter(|_| !self.is_wanted_by_pin(key)) {
            self.spaces.iter_mut().for_each(|space| space.unpin(id.chunk, self.now.policy));
        }
    }

    /// Whether a pin names the chunk with this key.
    #[inline]
    pub fn is_wanted_by_pin(&self, key: &Key) -> bool {
        self.pinned_keys.contains(key)
    }

    /// Changes how many bytes of a tier pins may hold. It unpins nothing.
    pub fn limit_pins(&mut self, tier: usize, bytes: u64) {
        self.spaces[tier].pinned.limit = bytes;
    }

    /// Describes some rank that a tier holds, of the chunk with this key.
    pub fn describe_held(&self, key: &Key) -> Option<Meta> {
        let mut ranks = self.entries.rank_ids(self.entries.find(key)?.chunk);
        self.entries.describe(ranks.find(|id| !self.entries.rank(*id).holders.is_empty())?)
    }

    /// The chunks of a lease, from the head on.
    pub fn leased(&self, lease: LeaseId) -> &[ChunkId] {
        self.leases.get(&lease).map_or(&[], Vec::as_slice)
    }

    /// How many leases hold.
    pub fn live_leases(&self) -> usize {
        self.leases.len()
    }

    /// The chunks of all leases.
    pub fn all_leased(&self) -> impl Iterator<Item = ChunkId> {
        self.leases.values().flatten().copied()
    }

    /// Ends a lease, unless it has ended already.
    pub fn release(&mut self, lease: LeaseId) {
        let ids = self.leases.remove(&lease).unwrap_or_default();
        ids.into_iter().for_each(|id| self.entries.end_lease(id));
    }

    /// Counts the chunks of `range` as used, after a lookup has counted those before them.
    pub fn touch(&mut self, part: &Chain, range: Range<usize>) {
        let ids = self.ids(&part.keys()[range.clone()]);
        self.tell_policies(&ids, |policy, held, now| policy.touch(held, now));
        // The whole chain follows as no hit, so that no chunk outlasts those before it.
        self.extend(part, range.end);
    }

    /// Tells the policies that a store is about to add to the first `end` chunks of `part`, and gives
    /// the chunks of that prompt so far, from its head on.
    ///
    /// `part` may be only the end of a prompt: the chunks before it are found by their links.
    pub fn extend(&mut self, part: &Chain, end: usize) -> Vec<ChunkId> {
        let (own, entries) = (&part.keys()[..end], &self.entries);
        // To a policy a store is one thing, so it hears only of the rank that comes first.
        let is_later_rank = own.last().and_then(|key| entries.find(key)).is_some_and(|id| {
            !entries.holders(id.chunk).is_empty() && entries.rank(id).holders.is_empty()
        });
        let head = own.first().and_then(|key| entries.find(key)).filter(|_| part.needs_prefix());
        let parent = |id: &ChunkId| entries.parent(*id);
        let ancestors = iter::successors(head.and_then(|id| parent(&id.chunk)), parent);
        let mut ids: Vec<_> = ancestors.take(MAX_ANCESTORS).collect();
        ids.reverse();
        if !is_later_rank {
            let rank = part.shard().rank;
            let before = ids.iter().filter_map(|&chunk| entries.key(RankId { chunk, rank }));
            let keys: Vec<_> = before.chain(own.iter().copied()).collect();
            self.spaces.iter_mut().for_each(|space| space.policy.store(&keys, self.now.policy));
        }
        if part.needs_prefix() {
            ids.extend(self.ids(own));
            self.tell_policies(&ids, |policy, held, now| policy.extend(held, now));
            self.keep_alive(&ids);
        }
        ids
    }

    /// Starts a chunk's time to live again in each tier that holds it, even where it has run out.
    pub fn stored_again(&mut self, id: RankId) {
        for tier in (self.entries.rank(id).holders & self.with_ttl).iter() {
            let deadlines = self.spaces[tier].deadlines.iter_mut();
            deadlines.for_each(|it| it.start(id.chunk, self.now.policy, Duration::ZERO));
        }
    }

    /// The tiers in which a chunk has outlived the time to live.
    #[inline]
    pub fn overdue_in(&self, id: ChunkId) -> TierSet {
        if self.with_ttl.is_empty() {
            return TierSet::NONE;
        }
        self.with_ttl.filter(|tier| {
            let deadlines = self.spaces[tier].deadlines.as_ref();
            self.entries.holders(id).contains(tier)
                && deadlines.is_some_and(|it| it.is_overdue(id, self.now.policy))
        })
    }

    /// How much of a tier's time to live a chunk has used up. Without one that is nothing.
    pub fn age_in(&self, tier: usize, id: ChunkId) -> Duration {
        let deadlines = self.spaces[tier].deadlines.as_ref();
        deadlines.map_or(Duration::ZERO, |it| it.age(id, self.now.policy))
    }

    /// The chunks that have outlived a tier's time to live and have no lease.
    pub fn overdue(&self, tier: usize) -> impl Iterator<Item = ChunkId> {
        let all = self.spaces[tier].deadlines.iter().flat_map(|it| it.overdue(self.now.policy));
        all.filter(|id| !self.entries.is_leased(*id))
    }

    /// The chunks of a listed tier that may be `owner`'s, in the order of their ids from `first` on.
    pub fn owned_by(&self, owner: Owner, tier: usize, first: u32) -> impl Iterator<Item = ChunkId> {
        let at = move |id| (owner.model as u32, owner.tenant as u32, id);
        let all = self.spaces[tier].by_owner.iter();
        all.flat_map(move |all| all.range(at(first)..=at(u32::MAX))).map(|(.., id)| ChunkId(*id))
    }

    fn count_change(&mut self, tier: usize, meta: &Meta, before: Holding) {
        if !self.spaces[tier].is_shared {
            self.holdings.change(meta.owner, before, self.spaces[tier].holding());
        }
    }

    fn is_only_rank(&self, tier: usize, id: RankId) -> bool {
        let mut ranks = (0..).zip(self.entries.ranks(id.chunk));
        ranks.all(|(rank, state)| rank == id.rank || !state.holders.contains(tier))
    }

    fn parent_in(&self, tier: usize, id: ChunkId) -> Parent {
        let Some(parent) = self.entries.parent(id) else { return Parent::None };
        match self.entries.holders(parent) {
            holders if holders.contains(tier) => Parent::Held(parent),
            holders if holders.meets(TierSet::above(tier)) => Parent::Above(parent),
            // Another host may have the parent, though no lookup has lately said so.
            TierSet::NONE if self.peers.is_none() => Parent::Absent,
            // Among the pieces of a prompt that this host holds, the later ones are to go first.
            holders if self.peers.is_some_and(|peers| holders.contains(peers)) => {
                let ancestors = iter::successors(Some(parent), |id| self.entries.parent(*id));
                let held = ancestors
                    .take(MAX_ANCESTORS)
                    .find(|id| self.entries.holders(*id).contains(tier));
                held.map_or(Parent::None, Parent::Held)
            }
            // A slower tier serves the parent, so the chunk is of use here without it.
            _ => Parent::None,
        }
    }

    fn ids(&self, keys: &[Key]) -> Vec<ChunkId> {
        keys.iter().filter_map(|key| self.entries.find(key)).map(|id| id.chunk).collect()
    }

    fn lease(&mut self, ids: Vec<ChunkId>) -> Option<LeaseId> {
        self.keep_alive(&ids);
        ids.iter().for_each(|id| self.entries.add_lease(*id));
        self.leases_given += 1;
        let lease =
            (!ids.is_empty()).then(|| LeaseId(self.now.real + LEASE_TIME, self.leases_given))?;
        self.leases.insert(lease, ids);
        Some(lease)
    }

    /// Starts the time to live of these chunks again, wherever it has not run out.
    fn keep_alive(&mut self, ids: &[ChunkId]) {
        for tier in self.with_ttl.iter() {
            let Some(deadlines) = &mut self.spaces[tier].deadlines else { continue };
            for &id in ids.iter().filter(|id| self.entries.holders(**id).contains(tier)) {
                if !deadlines.is_overdue(id, self.now.policy) {
                    deadlines.start(id, self.now.policy, Duration::ZERO);
                }
            }
        }
    }

    /// Calls `tell` for each tier, with those of the chunks that it holds.
    fn tell_policies(
        &mut self,
        ids: &[ChunkId],
        tell: fn(&mut dyn EvictionPolicy, &[ChunkId], Duration),
    ) {
        let mut held = Vec::with_capacity(ids.len());
        for (tier, space) in self.spaces.iter_mut().enumerate() {
            held.clear();
            held.extend(ids.iter().filter(|id| self.entries.holders(**id).contains(tier)));
            if !held.is_empty() {
                tell(&mut space.policy, &held, self.now.policy);
            }
        }
    }
}
