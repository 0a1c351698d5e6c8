//! How full one tier is, and which chunk it gives up next.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use kvrack_backend::{Candidate, ChunkId, EvictionPolicy, Footprint, Reason};
use kvrack_chunk::{Meta, Stored};

use crate::{
    deadlines::Deadlines,
    entries::{Entries, RankId},
    holdings::Holding,
    pins::PinnedChunks,
    probation::Policies,
    shares::{Quotas, Shares},
    stored::StoredRanks,
};

/// A policy that has to pass over more pinned chunks than this for one victim is told that they are
/// in use, so that it does not do so each time.
const MAX_PASSED_PINS: usize = 256;

/// What the index needs to know of a tier.
#[allow(missing_docs)]
pub struct SpaceOptions {
    pub policy: Box<dyn EvictionPolicy>,
    pub footprint: Footprint,
    pub capacity: u64,
    pub quotas: Option<Quotas>,
    pub ttl: Option<Duration>,
    /// Whether its chunks are to be found by their owner.
    pub is_listed: bool,
    /// Whether other hosts write to it too.
    pub is_shared: bool,
    /// The most bytes that pins may hold.
    pub pin_limit: u64,
}

/// One tier's part of the index.
pub struct Space {
    pub(crate) policy: Policies,
    pub(crate) deadlines: Option<Deadlines>,
    /// The low halves of the model's and the tenant's ids, and the id, of each chunk.
    pub(crate) by_owner: Option<BTreeSet<(u32, u32, u32)>>,
    pub(crate) pinned: PinnedChunks,
    pub(crate) is_shared: bool,
    footprint: Footprint,
    stored: StoredRanks,
    shares: Option<Shares>,
    limit: u64,
    used: u64,
    /// The part of `used` that holds no chunk.
    reserved: u64,
    records: u64,
}

impl Space {
    pub(crate) fn new(options: SpaceOptions) -> Self {
        let SpaceOptions { policy, footprint, capacity, quotas, ttl, is_listed, is_shared, .. } =
            options;
        let mut pinned = PinnedChunks::default();
        pinned.limit = options.pin_limit;
        Self {
            policy: Policies::new(policy),
            pinned,
            is_shared,
            deadlines: ttl.map(Deadlines::new),
            by_owner: is_listed.then(BTreeSet::new),
            footprint,
            shares: quotas.map(|quotas| Shares::new(quotas, capacity)),
            stored: StoredRanks::default(),
            reserved: 0,
            limit: capacity,
            used: footprint.fixed,
            records: 0,
        }
    }

    /// The tier's capacity, or what it holds if a shrink has left that above it.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The bytes that it takes.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// How many records it holds. Each rank of a chunk is one.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// The chunks that it keeps for pins.
    pub fn pinned(&self) -> &PinnedChunks {
        &self.pinned
    }

    pub(crate) fn holding(&self) -> Holding {
        Holding { bytes: self.used, records: self.records }
    }

    /// Keeps a chunk that it holds from eviction and from expiry, if that is within its limit.
    pub(crate) fn pin(&mut self, id: ChunkId, meta: &Meta) {
        if self.pinned.add(id, self.bytes_of_chunk(meta)) {
            self.deadlines.iter_mut().for_each(|deadlines| deadlines.suspend(id));
        }
    }

    /// The chunk's time to live starts again.
    pub(crate) fn unpin(&mut self, id: ChunkId, now: Duration) {
        if self.pinned.remove(id)
            && let Some(deadlines) = &mut self.deadlines
        {
            deadlines.remove(id);
            deadlines.start(id, now, Duration::ZERO);
        }
    }

    /// How it holds a rank.
    #[inline]
    pub fn stored(&self, id: RankId) -> Stored {
        self.stored.get(id)
    }

    /// The bytes that it keeps for other things than chunks.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub(crate) fn reserve(&mut self, bytes: u64) {
        self.used = self.used - self.reserved + bytes;
        self.reserved = bytes;
    }

    /// Counts a rank that it holds at another length.
    pub(crate) fn set_stored(&mut self, id: RankId, meta: &Meta, stored: Stored) {
        let old = self.stored.replace(id, stored);
        if old.saved != stored.saved {
            let [old, new] = [old, stored].map(|it| bytes_of(&self.footprint, meta.len, it));
            self.used = self.used - old + new;
            if let Some(shares) = &mut self.shares {
                shares.add(meta.owner.tenant as u32, new, meta.shard.ranks.into());
                shares.remove(meta.owner.tenant as u32, old);
            }
        }
    }

    /// The limit stops at what it holds, so that no store has to do the evicting for a shrink.
    pub(crate) fn resize(&mut self, capacity: u64, quotas: Option<Quotas>) {
        self.limit = capacity.max(self.used);
        if let Some((shares, quotas)) = self.shares.as_mut().zip(quotas) {
            shares.resize(quotas, capacity);
        }
    }

    /// What a chunk needs, if each rank is as long as this one.
    pub fn bytes_of_chunk(&self, meta: &Meta) -> u64 {
        self.footprint.of(meta.len) * u64::from(meta.shard.ranks)
    }

    /// Counts a rank that has come. The `first` rank of a chunk brings it to the policy.
    pub(crate) fn add(
        &mut self,
        meta: &Meta,
        first: Option<Candidate>,
        restored: bool,
        now: Duration,
    ) {
        let (bytes, tenant) = (self.footprint.of(meta.len), meta.owner.tenant as u32);
        self.used += bytes;
        self.records += 1;
        self.shares.iter_mut().for_each(|it| it.add(tenant, bytes, meta.shard.ranks.into()));
        let Some(chunk) = first else { return };
        if let Some(by_owner) = &mut self.by_owner {
            by_owner.insert((meta.owner.model as u32, tenant, chunk.id.0));
        }
        match restored {
            true => self.policy.restore(&chunk, now),
            false => self.policy.insert(&chunk, now),
        }
    }

    /// Counts a rank that has left. The last rank of a chunk takes it from the policy.
    pub(crate) fn remove(
        &mut self,
        id: RankId,
        meta: &Meta,
        is_last: bool,
        why: Reason,
        now: Duration,
    ) {
        let stored = self.stored.replace(id, Stored::default());
        let (bytes, tenant) =
            (bytes_of(&self.footprint, meta.len, stored), meta.owner.tenant as u32);
        self.used -= bytes;
        self.records -= 1;
        self.shares.iter_mut().for_each(|shares| shares.remove(tenant, bytes));
        let Some(id) = is_last.then_some(id.chunk) else { return };
        if let Some(by_owner) = &mut self.by_owner {
            by_owner.remove(&(meta.owner.model as u32, tenant, id.0));
        }
        self.deadlines.iter_mut().for_each(|deadlines| deadlines.remove(id));
        self.pinned.remove(id);
        self.policy.remove(id, why, now);
    }

    /// The policy's choice among the chunks that are `evictable` and not pinned, within the quotas.
    /// Any other answer is passed over, since a policy can be anyone's.
    pub(crate) fn victim(
        &mut self,
        entries: &Entries,
        newcomer: Option<ChunkId>,
        evictable: impl Fn(ChunkId) -> bool,
        now: Duration,
    ) -> Option<ChunkId> {
        let Self { policy, shares, footprint, stored, pinned, limit, .. } = self;
        let mut among = |may_go: &dyn Fn(ChunkId) -> bool| {
            let passed = RefCell::new(Vec::new());
            let is_choice = |id| {
                if pinned.contains(id) {
                    passed.borrow_mut().push(id);
                    return false;
                }
                evictable(id) && may_go(id)
            };
            let victim = policy.victim_within(*limit, &is_choice, now).filter(|id| is_choice(*id));
            let mut passed = passed.into_inner();
            if passed.len() > MAX_PASSED_PINS {
                passed.reverse();
                policy.touch(&passed, now);
            }
            victim
        };
        let Some(shares) = shares else { return among(&|_| true) };
        let newcomer = newcomer.map(|id| tenant(entries, id));
        let can_spare = |id| {
            shares.can_spare(tenant(entries, id), bytes(entries, footprint, stored, id), newcomer)
        };
        let spare = shares.can_anyone_spare(newcomer).then(|| among(&can_spare));
        spare.flatten().or_else(|| among(&|id| shares.must_give_way(tenant(entries, id), newcomer)))
    }

    /// As [`victim`](Self::victim), for a tier that shrinks. Tenants that are each less than a chunk
    /// above their shares can overfill it together, and then the capacity comes before the quotas.
    pub(crate) fn surplus(
        &mut self,
        entries: &Entries,
        evictable: impl Fn(ChunkId) -> bool,
        now: Duration,
    ) -> Option<ChunkId> {
        self.victim(entries, None, &evictable, now).or_else(|| {
            let shares = self.shares.take_if(|it| !it.can_anyone_spare(None))?;
            let victim = self.victim(entries, None, &evictable, now);
            self.shares = Some(shares);
            victim
        })
    }

    /// Whether its tenant's quota keeps a chunk here.
    pub(crate) fn is_within_quota(&self, entries: &Entries, id: ChunkId) -> bool {
        let (tenant, bytes) =
            (tenant(entries, id), bytes(entries, &self.footprint, &self.stored, id));
        let may_go =
            |it: &Shares| it.can_spare(tenant, bytes, None) || it.must_give_way(tenant, None);
        !self.shares.as_ref().is_none_or(may_go)
    }
}

fn tenant(entries: &Entries, id: ChunkId) -> u32 {
    entries.owner(id).map_or(0, |owner| owner.tenant as u32)
}

/// What a chunk takes with all its ranks, since they go together.
fn bytes(entries: &Entries, footprint: &Footprint, stored: &StoredRanks, id: ChunkId) -> u64 {
    let held = entries.rank_ids(id).filter(|id| !entries.rank(*id).holders().is_empty());
    held.map(|id| bytes_of(footprint, entries.rank(id).bytes(), stored.get(id))).sum()
}

fn bytes_of(footprint: &Footprint, len: usize, stored: Stored) -> u64 {
    footprint.of(len.saturating_sub(stored.saved as usize))
}
