//! The table of chunks: one entry for a chunk with all its ranks.
//!
//! The keys of a chunk's ranks differ only in their last two bytes, so the table goes by the rest.
//! An entry lives for as long as a tier holds one of its ranks, a lease names it, or it is the
//! parent of a chunk that is held. So the ids in leases and in links to parents stay true.

use std::{iter, mem, slice};

use kvrack_backend::{ChunkId, Key};
use kvrack_chunk::{Meta, Origin, Owner, Shard, is_transient, offset};
use kvrack_collections::{Interned, Interner, KeyMap, SparseArray};

use crate::tier_set::TierSet;

/// One rank of a chunk, which is one record in a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct RankId {
    pub chunk: ChunkId,
    pub rank: u16,
}

/// Where one rank of a chunk is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RankState {
    pub(crate) len: u32,
    pub(crate) holders: TierSet,
    /// The tiers that are yet to get it from RAM.
    pub owed: TierSet,
    /// Shared tiers among the holders that may have lost it, and have to be asked again.
    pub stale: TierSet,
    /// The holders whose record has been lent, and so checked.
    pub checked: TierSet,
}

impl RankState {
    /// The length of its payload.
    pub fn bytes(&self) -> usize {
        self.len as usize
    }

    /// The tiers that hold it.
    pub fn holders(&self) -> TierSet {
        self.holders
    }

    /// The holders that need not be asked again.
    pub fn confirmed(&self) -> TierSet {
        self.holders - self.stale
    }
}

/// What a chunk has in common with the others of its prompt, and so is kept only once.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    namespace: Key,
    owner: Owner,
    ranks: u16,
}

/// With its key it takes 64 bytes.
struct Entry {
    kind: Interned,
    /// One more than the parent's id, or 0.
    parent: u32,
    /// How many held chunks have this one as their parent.
    children: u32,
    leases: u32,
    /// The last two bytes of the key of rank 0.
    suffix: u16,
    /// The tiers that hold any of its ranks.
    holders: TierSet,
    /// Unused if it has several ranks.
    only: RankState,
}

/// The chunks. An id that names none reads as a chunk with no ranks.
#[derive(Default)]
pub struct Entries {
    map: KeyMap<Entry>,
    kinds: Interner<Kind>,
    /// By id, for the chunks that have several.
    ranks: SparseArray<Box<[RankState]>>,
}

impl Entries {
    /// The rank with this key, whether or not a tier holds it.
    #[inline]
    pub fn find(&self, key: &Key) -> Option<RankId> {
        self.find_from(key, None).map(|(id, _)| id)
    }

    /// The same, with its state and those of the ranks after it. The chunk `before` it in its
    /// chain helps to find it.
    #[inline(always)]
    pub(crate) fn find_from(
        &self,
        key: &Key,
        before: Option<ChunkId>,
    ) -> Option<(RankId, &[RankState])> {
        let (stem, suffix) = split(key);
        let chunk = ChunkId(match before {
            Some(before) => self.map.id_near(&stem, before.0),
            None => self.map.id(&stem),
        }?);
        let entry = self.entry(chunk)?;
        let (rank, ranks) = (suffix ^ entry.suffix, self.ranks_of(chunk, entry));
        Some((RankId { chunk, rank }, ranks.get(rank.into()..).filter(|it| !it.is_empty())?))
    }

    /// The state of the rank with this key.
    pub fn get(&self, key: &Key) -> RankState {
        self.find_from(key, None).map(|(_, ranks)| ranks[0]).unwrap_or_default()
    }

    /// The state of a rank.
    #[inline]
    pub fn rank(&self, id: RankId) -> RankState {
        self.ranks(id.chunk).get(usize::from(id.rank)).copied().unwrap_or_default()
    }

    /// The states of a chunk's ranks.
    #[inline]
    pub fn ranks(&self, id: ChunkId) -> &[RankState] {
        self.entry(id).map_or(&[], |entry| self.ranks_of(id, entry))
    }

    /// The ids of a chunk's ranks.
    pub fn rank_ids(&self, chunk: ChunkId) -> impl Iterator<Item = RankId> + use<> {
        (0..self.ranks(chunk).len() as u16).map(move |rank| RankId { chunk, rank })
    }

    /// The tiers that hold any rank of a chunk.
    #[inline]
    pub fn holders(&self, id: ChunkId) -> TierSet {
        self.entry(id).map_or(TierSet::NONE, |entry| entry.holders)
    }

    /// Whether a lease names the chunk.
    pub fn is_leased(&self, id: ChunkId) -> bool {
        self.entry(id).is_some_and(|entry| entry.leases > 0)
    }

    /// Whose a chunk is.
    pub fn owner(&self, id: ChunkId) -> Option<Owner> {
        self.entry(id).map(|entry| self.kinds[entry.kind].owner)
    }

    /// Whether a chunk may be nowhere but in RAM.
    pub fn is_transient(&self, id: ChunkId) -> bool {
        self.entry(id).is_some_and(|entry| is_transient(&self.kinds[entry.kind].namespace))
    }

    /// The key of a rank.
    pub fn key(&self, id: RankId) -> Option<Key> {
        let (stem, entry) = self.map.at(id.chunk.0)?;
        Some(offset(Key::new(*stem), 0, entry.suffix ^ id.rank))
    }

    /// All that a record's header says of a rank, with this origin.
    pub fn meta(&self, id: RankId, origin: Origin) -> Option<Meta> {
        let Kind { namespace, owner, ranks } = self.kinds[self.entry(id.chunk)?.kind];
        let parent = self.parent(id.chunk).and_then(|chunk| self.key(RankId { chunk, ..id }));
        let (shard, len) = (Shard { rank: id.rank, ranks }, self.rank(id).bytes());
        Some(Meta { key: self.key(id)?, parent, namespace, owner, shard, origin, len })
    }

    /// The same with no origin, which the table does not keep.
    pub fn describe(&self, id: RankId) -> Option<Meta> {
        self.meta(id, Origin::default())
    }

    /// A number above every id.
    pub fn end(&self) -> u32 {
        self.map.end()
    }

    /// The chunk before a held one in its prompt.
    pub fn parent(&self, id: ChunkId) -> Option<ChunkId> {
        self.entry(id)?.parent.checked_sub(1).map(ChunkId)
    }

    pub(crate) fn rank_mut(&mut self, id: RankId) -> Option<&mut RankState> {
        match self.ranks[id.chunk.0].is_empty() {
            true => self.map.at_mut(id.chunk.0).map(|entry| &mut entry.only),
            false => self.ranks[id.chunk.0].get_mut(usize::from(id.rank)),
        }
    }

    /// Enters `tier` as a holder. It is refused if the tier is one already, or if `meta` contradicts
    /// what the table has under its key.
    pub(crate) fn hold(&mut self, tier: usize, meta: &Meta) -> Option<RankId> {
        let Meta { namespace, owner, shard: Shard { rank, ranks }, len, .. } = *meta;
        let kind = (len > 0 && rank < ranks).then_some(Kind { namespace, owner, ranks })?;
        let id = RankId { chunk: self.find_or_add(&meta.key, rank, kind)?, rank };
        let state = self.rank_mut(id)?;
        if state.holders.contains(tier) || !(state.holders.is_empty() || state.bytes() == len) {
            return None;
        }
        state.len = len as u32;
        state.holders.insert(tier);
        if self.holders(id.chunk).is_empty()
            && let Some(parent) = meta.parent.and_then(|key| self.find_or_add(&key, rank, kind))
        {
            self.map.at_mut(parent.0)?.children += 1;
            self.map.at_mut(id.chunk.0)?.parent = parent.0 + 1;
        }
        self.map.at_mut(id.chunk.0)?.holders.insert(tier);
        Some(id)
    }

    /// Undoes [`hold`](Self::hold).
    pub(crate) fn let_go(&mut self, tier: usize, id: RankId) -> Option<()> {
        let state = self.rank_mut(id)?;
        for tiers in [&mut state.holders, &mut state.stale, &mut state.checked] {
            tiers.remove(tier);
        }
        let holders = self.ranks(id.chunk).iter().fold(TierSet::NONE, |all, it| all | it.holders);
        let entry = self.map.at_mut(id.chunk.0)?;
        entry.holders = holders;
        if holders.is_empty()
            && let Some(parent) = mem::take(&mut entry.parent).checked_sub(1)
        {
            self.map.at_mut(parent)?.children -= 1;
            self.forget_if_unused(ChunkId(parent));
        }
        self.forget_if_unused(id.chunk)
    }

    #[inline]
    pub(crate) fn add_lease(&mut self, id: ChunkId) {
        self.map.at_mut(id.0).into_iter().for_each(|entry| entry.leases += 1);
    }

    #[inline]
    pub(crate) fn end_lease(&mut self, id: ChunkId) {
        let Some(entry) = self.map.at_mut(id.0) else { return };
        entry.leases -= 1;
        if entry.holders.is_empty() {
            self.forget_if_unused(id);
        }
    }

    #[inline]
    fn entry(&self, id: ChunkId) -> Option<&Entry> {
        self.map.at(id.0).map(|(_, entry)| entry)
    }

    #[inline]
    fn ranks_of<'a>(&'a self, id: ChunkId, entry: &'a Entry) -> &'a [RankState] {
        match &*self.ranks[id.0] {
            [] => slice::from_ref(&entry.only),
            several => several,
        }
    }

    fn find_or_add(&mut self, key: &Key, rank: u16, kind: Kind) -> Option<ChunkId> {
        let (stem, suffix) = split(&offset(*key, 0, rank));
        if let Some(id) = self.map.id(&stem).map(ChunkId) {
            let agrees = |it: &Entry| it.suffix == suffix && self.kinds[it.kind] == kind;
            return self.entry(id).is_some_and(agrees).then_some(id);
        }
        let (parent, children, leases, holders, only) = Default::default();
        let entry =
            Entry { kind: self.kinds.hold(kind), parent, children, leases, suffix, holders, only };
        let (id, _) = self.map.insert(stem, entry);
        if kind.ranks > 1 {
            self.ranks[id] = iter::repeat_n(only, kind.ranks.into()).collect();
        }
        Some(ChunkId(id))
    }

    fn forget_if_unused(&mut self, id: ChunkId) -> Option<()> {
        let (&stem, entry) = self.map.at(id.0)?;
        if entry.holders.is_empty() && entry.leases == 0 && entry.children == 0 {
            self.kinds.release(self.map.remove(&stem)?.kind);
            if !self.ranks[id.0].is_empty() {
                self.ranks[id.0] = Box::default();
            }
        }
        Some(())
    }
}

/// A key with its last two bytes zeroed, and those bytes.
#[inline]
pub(crate) fn split(key: &Key) -> ([u8; 32], u16) {
    let mut stem = *key.as_bytes();
    let suffix = [mem::take(&mut stem[30]), mem::take(&mut stem[31])];
    (stem, u16::from_le_bytes(suffix))
}

#[cfg(test)]
mod tests {
    use kvrack_chunk::Namespace;

    use super::*;

    #[test]
    fn each_rank_gives_its_header_back_and_nothing_is_left_once_all_have_gone() {
        let namespace = Namespace::builder("m").chunk_tokens(1).group(None, 3).build().unwrap();
        let whole = namespace.chain(&[1; 4]).unwrap();
        let origin = Origin { stamp: 9, generation: 2 };
        let meta =
            |at: usize| Meta::of(&whole.part(0, at % 3).unwrap(), at / 3, origin, 100 + at % 3);
        let mut entries = Entries::default();
        // Children come before their parents, and leave after them.
        let ids: Vec<_> = (0..12).rev().map(|at| entries.hold(1, &meta(at)).unwrap()).collect();
        assert_eq!(entries.map.len(), 4);
        assert_eq!(entries.hold(0, &Meta { len: 1, ..meta(5) }), None);
        for (at, id) in ids.into_iter().rev().enumerate() {
            assert_eq!(
                (entries.find(&meta(at).key), entries.meta(id, origin)),
                (Some(id), Some(meta(at)))
            );
            entries.let_go(1, id);
        }
        assert!(entries.map.is_empty());
    }
}
