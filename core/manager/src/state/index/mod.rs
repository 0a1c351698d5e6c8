//! Which tiers hold which chunks, and what their policies are told of it.

mod leases;
mod shelf;
mod ttl;
mod victims;

use std::{collections::BTreeMap, ops::Range, time::Duration};

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Footprint, Key, Parent, Reason};
use kvrack_collections::{Interned, Interner, KeyMap};

pub(crate) use self::{leases::LeaseId, shelf::Shelf};
use super::TierSet;
use crate::{
    Chain, Clock,
    chunk::Meta,
    chunk::Target,
    identity::{Owner, Shard},
};

/// It lives for as long as a tier holds the chunk or a lease names it, so a lease's ids stay true.
#[derive(Clone, Copy)]
struct Entry {
    kind: Interned,
    leases: u16,
    holders: TierSet,
}

/// What a chunk has in common with most others of its prompt, and so is kept only once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    len: u32,
    /// The low halves of the owner's ids. Should two owners share one, a clear takes too much.
    model: u32,
    tenant: u32,
    shard: Shard,
}

impl Kind {
    fn of(meta: &Meta) -> Self {
        let (model, tenant) = (meta.owner.model as u32, meta.owner.tenant as u32);
        Self { len: meta.len as u32, model, tenant, shard: meta.shard }
    }

    /// What the chunk takes in a tier, with all its ranks, since they go together.
    fn bytes(&self, footprint: &Footprint) -> u64 {
        footprint.of(self.len as usize) * u64::from(self.shard.ranks)
    }
}

pub(crate) struct Index {
    entries: KeyMap<Entry>,
    kinds: Interner<Kind>,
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
            kinds: Interner::default(),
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
        Some((entry.holders, self.kinds[entry.kind].len as usize))
    }

    pub(crate) fn holders(&self, key: &Key) -> TierSet {
        self.find(key).map_or(TierSet::NONE, |(holders, _)| holders)
    }

    /// The low halves of the ids of a chunk's owner.
    pub(crate) fn owner(&self, key: &Key) -> Option<Owner> {
        self.kind(key).map(|kind| Owner { model: kind.model.into(), tenant: kind.tenant.into() })
    }

    /// One more than the highest id that a chunk may have.
    pub(crate) fn end(&self) -> u32 {
        self.entries.end()
    }

    /// The chunks among `ids` that a clear of `target` takes, and the tiers that hold them.
    pub(crate) fn select(
        &self,
        target: Target,
        ids: Range<u32>,
    ) -> impl Iterator<Item = (Key, TierSet)> {
        let chosen =
            ids.filter_map(|id| self.entries.at(id)).filter(move |(_, entry)| match target {
                Target::All => true,
                Target::Model(model) => self.kinds[entry.kind].model == model as u32,
                Target::Tenant(tenant) => self.kinds[entry.kind].tenant == tenant as u32,
            });
        chosen.map(|(key, entry)| (Key::new(*key), entry.holders))
    }

    /// Each chunk's id, key, holders and length, in the order of the ids from `first` on. A chunk
    /// keeps its id for as long as any tier holds it.
    pub(crate) fn chunks_from(&self, first: u32) -> impl Iterator<Item = (u32, Key, TierSet, u32)> {
        let entries = self.entries.iter_from(first);
        entries
            .map(|(id, key, entry)| (id, Key::new(*key), entry.holders, self.kinds[entry.kind].len))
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
        let kind @ Kind { len, model, tenant, .. } = Kind::of(meta);
        let (leases, mut holders) = match self.entries.get(meta.key.as_bytes()) {
            _ if len == 0 => return false,
            Some(old) if old.holders.contains(tier) => return false,
            Some(old) if self.kinds[old.kind].len != len && !old.holders.is_empty() => {
                return false;
            }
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
        let entry = Entry { kind: self.kinds.hold(kind), leases, holders };
        let (id, replaced) = self.entries.insert(*meta.key.as_bytes(), entry);
        replaced.into_iter().for_each(|old| self.kinds.release(old.kind));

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
        let Kind { len, model, tenant, .. } = self.kinds[entry.kind];
        let (len, shelf) = (len as usize, &mut self.shelves[tier]);
        shelf.used -= shelf.footprint.of(len);
        shelf.chunks -= 1;
        if let Some(by_owner) = &mut shelf.by_owner {
            by_owner.remove(&(model, tenant, id.0));
        }
        let bytes = shelf.footprint.of(len);
        shelf.shares.iter_mut().for_each(|it| it.remove(tenant, bytes));
        shelf.deadlines.iter_mut().for_each(|deadlines| deadlines.remove(id));
        shelf.policy.remove(id, reason, self.clock.now());
        self.forget_if_unused(id);
        Some(len)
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

    /// The keys of all ranks of a chunk.
    pub(crate) fn siblings(&self, key: Key) -> impl Iterator<Item = Key> + use<> {
        self.kind(&key).map_or(Shard::ONLY, |kind| kind.shard).siblings(key)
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

    fn kind(&self, key: &Key) -> Option<&Kind> {
        self.entries.get(key.as_bytes()).map(|entry| &self.kinds[entry.kind])
    }

    fn id_in(&self, tier: usize, key: &Key) -> Option<ChunkId> {
        let id = self.entries.id(key.as_bytes())?;
        self.entries.at(id)?.1.holders.contains(tier).then_some(ChunkId(id))
    }

    fn forget_if_unused(&mut self, id: ChunkId) {
        if let Some((&key, entry)) = self.entries.at(id.0)
            && entry.leases == 0
            && entry.holders.is_empty()
        {
            self.kinds.release(entry.kind);
            self.entries.remove(&key);
        }
    }
}
