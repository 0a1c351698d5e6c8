//! A tier keeps to its capacity, both in the status and in its backend.

use kvrack_manager::{Status, TierStatus};

use crate::{
    calls::{Call, Device},
    catalog::{CATALOG, RecordId},
    setup::{DISK_FOOTPRINT, Setup},
    tally::{Count, Tally},
    world::World,
};

/// A tier that has a capacity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owned {
    Ram,
    Disk,
}

impl Owned {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Ram { "cpu" } else { "disk" }
    }

    fn of(tier: &TierStatus) -> Option<Self> {
        [Self::Ram, Self::Disk].into_iter().find(|it| it.name() == tier.name)
    }
}

pub(crate) struct Capacities {
    /// By tier: its capacity, or the largest that it may have while a resize may be going on.
    ceilings: [u64; 2],
    /// By tier: whether such a resize may be a shrink.
    may_be_shrinking: [bool; 2],
    /// By record: whether its last put or remove on the disk failed or was late.
    may_be_left_over: Vec<bool>,
}

impl Capacities {
    pub(crate) fn new(setup: &Setup) -> Self {
        Self {
            ceilings: [setup.ram.unwrap_or(0), setup.disk],
            may_be_shrinking: [false; 2],
            may_be_left_over: vec![false; CATALOG.records.len()],
        }
    }

    pub(crate) fn begin_resize(&mut self, tier: Owned, capacity: u64) {
        let ceiling = &mut self.ceilings[tier as usize];
        self.may_be_shrinking[tier as usize] |= capacity < *ceiling;
        *ceiling = capacity.max(*ceiling);
    }

    pub(crate) fn complete_resize(&mut self, tier: Owned, capacity: u64) {
        self.ceilings[tier as usize] = capacity;
        self.may_be_shrinking[tier as usize] = false;
    }

    /// At rest every resize has either ended or failed.
    pub(super) fn settle(&mut self, status: &Status) {
        for tier in &status.tiers {
            if let Some((owned, capacity)) = Owned::of(tier).zip(tier.capacity_bytes) {
                self.complete_resize(owned, capacity);
            }
        }
    }

    pub(super) fn wrote(&mut self, record: RecordId, is_clean: bool) {
        self.may_be_left_over[record] = !is_clean;
    }

    pub(super) fn check(&self, tier: &TierStatus, tally: &mut Tally) {
        let Some(owned) = Owned::of(tier) else { return };
        let (used, capacity) = (tier.used_bytes, tier.capacity_bytes.unwrap());
        let ceiling = self.ceilings[owned as usize];
        let limit =
            if self.may_be_shrinking[owned as usize] { ceiling } else { capacity.min(ceiling) };
        assert!(used <= limit, "{owned:?} uses {used} bytes of {limit}");
        tally.add(Count::Shrink, used > capacity);
    }
}

/// After each record that is put, since nothing else makes the disk's contents grow.
pub(crate) fn check_disk_contents(world: &mut World) {
    let (now, capacities) = (world.now(), &world.life.capacities);
    let bytes_of = |len: usize| DISK_FOOTPRINT.of(len);
    let ceiling = capacities.ceilings[Owned::Disk as usize];
    let all = world.disk.live.values().map(|stored| bytes_of(stored.payload.len()));
    let mut bytes = DISK_FOOTPRINT.fixed + all.sum::<u64>();
    if bytes > ceiling {
        let is_late = |call: &&Call| {
            call.device == Device::Disk && call.op.changes_records() && call.is_overdue(now)
        };
        let late: Vec<_> =
            world.life.calls.iter().filter(is_late).flat_map(|it| &it.records).collect();
        for (key, stored) in &world.disk.live {
            let is_explained = |it| capacities.may_be_left_over[it] || late.contains(&&it);
            if CATALOG.find(key).is_none_or(is_explained) {
                bytes -= bytes_of(stored.payload.len());
            }
        }
    }
    assert!(
        bytes <= ceiling,
        "the disk holds {bytes} bytes of {ceiling}, and no fault explains it"
    );
    world.tally.add(Count::NearCapacity, bytes > ceiling / 4 * 3);
}
