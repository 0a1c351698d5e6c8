//! What has been cleared, kept apart from the chunks so that it holds even for a tier that is down.
//!
//! A clear leaves a mark. Every chunk of its target from before the mark is void, wherever it turns
//! up: in a store that was under way, in a late write, in a scan or in a shared store. There are
//! three kinds of mark.
//!
//! - Every clear leaves a *stamp*, which voids this host's copies.
//! - A shared clear leaves a *generation* in the [`Fleet`], which voids the copies of every host.
//! - A clear on a host with shared tiers leaves a [`Floor`], which hides their older records from
//!   this host alone.

mod files;
mod fleet;
mod format;
mod stamps;

use std::collections::{BTreeMap, BTreeSet};

use kvrack_chunk::{Generation, Origin, Owner, Stamp, Target};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    files::{adopt, create_folder, file_of, file_of_host, hash_of, load, save, versions},
    fleet::{Fleet, new_id},
    stamps::Stamps,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    stamps: BTreeMap<Target, Stamp>,
    floors: BTreeMap<Target, Floor>,
    pub(crate) fleet: Fleet,
}

/// The lowest generation that this host takes from a shared store. The later of two is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Floor {
    /// That of its clear.
    stamp: Stamp,
    /// It is unknown, and every record is hidden, until each store has told its latest generation.
    generation: Option<Generation>,
    /// The id under which the fleet knows of it. If a merge raises that clear, the floor rises too.
    clear: Option<u64>,
}

impl Marks {
    /// Those that go into a shared store.
    pub(crate) fn of_fleet(fleet: Fleet) -> Self {
        Self { fleet, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn voids(&self, owner: Owner, origin: Origin) -> bool {
        origin.stamp < self.stamp_of(owner) || origin.generation < self.fleet.mark_of(owner)
    }

    /// Whether some of `owner`'s records in a shared store may be void or hidden.
    pub(crate) fn limits_shared(&self, owner: Owner) -> bool {
        self.fleet.mark_of(owner) > 0 || of(&self.floors, owner).next().is_some()
    }

    /// Whether this host may serve a shared store's record of this generation.
    pub(crate) fn admits_shared(&self, owner: Owner, generation: Generation) -> bool {
        let raised = |floor: Floor| floor.clear.and_then(|id| self.fleet.generation_of(id));
        let least = |floor: Floor| floor.generation.max(raised(floor));
        let is_above = |floor: Floor| least(floor).is_some_and(|least| generation >= least);
        // A generation that no host knows of is from before the fleet lost its marks.
        let known = self.fleet.mark_of(owner)..=self.fleet.generation();
        !self.limits_shared(owner)
            || (known.contains(&generation) && of(&self.floors, owner).all(is_above))
    }

    /// A number that changes with each clear that takes `owner`'s chunks.
    pub(crate) fn version_of(&self, owner: Owner) -> u64 {
        self.stamp_of(owner).wrapping_add(self.fleet.mark_of(owner).into())
    }

    pub(crate) fn latest_stamp(&self) -> Stamp {
        self.stamps.values().copied().max().unwrap_or(0)
    }

    pub(crate) fn add(&mut self, target: Target, stamp: Stamp) {
        if stamp > latest(&self.stamps, target) {
            if target == Target::All {
                self.stamps.retain(|_, mark| *mark > stamp);
            }
            self.stamps.insert(target, stamp);
        }
    }

    pub(crate) fn add_floor(&mut self, target: Target, stamp: Stamp) {
        self.raise_floor(target, Floor { stamp, generation: None, clear: None });
    }

    /// Whether a floor from `before` this stamp still lacks what [`settle_floors`](Self::settle_floors) gives.
    pub(crate) fn has_open_floor(&self, before: Stamp, can_publish: bool) -> bool {
        self.floors.values().any(|floor| floor.is_open(before, can_publish))
    }

    /// Puts those floors above every record so far. A host that can publish begins that generation
    /// under a new `id`, so that what is stored from now on is not hidden.
    pub(crate) fn settle_floors(&mut self, before: Stamp, id: Option<u64>) {
        let generation = match id {
            _ if !self.has_open_floor(before, id.is_some()) => return,
            Some(id) => {
                self.fleet.advance(id);
                self.fleet.generation()
            }
            // Until the store has a list, nothing tells how far its records have come.
            None if self.fleet.generation() == 0 => return,
            None => self.fleet.next(),
        };
        for floor in self.floors.values_mut().filter(|it| it.is_open(before, id.is_some())) {
            (floor.generation, floor.clear) = (Some(generation), id);
        }
    }

    /// Adds the marks of another of this host's stores.
    pub(crate) fn merge(&mut self, other: &Self) {
        other.stamps.iter().for_each(|(target, stamp)| self.add(*target, *stamp));
        other.floors.iter().for_each(|(target, floor)| self.raise_floor(*target, *floor));
        self.fleet.merge(&other.fleet, true);
    }

    /// The targets of which these marks void more than the `earlier` ones.
    pub(crate) fn new_since(&self, earlier: &Self) -> BTreeSet<Target> {
        let local = newer(&self.stamps, &earlier.stamps);
        local.chain(newer(self.fleet.marks(), earlier.fleet.marks())).collect()
    }

    fn stamp_of(&self, owner: Owner) -> Stamp {
        of(&self.stamps, owner).max().unwrap_or(0)
    }

    fn raise_floor(&mut self, target: Target, floor: Floor) {
        self.floors.entry(target).and_modify(|it| *it = floor.max(*it)).or_insert(floor);
    }
}

impl Floor {
    fn is_open(&self, before: Stamp, can_publish: bool) -> bool {
        self.stamp < before && (self.generation.is_none() || (can_publish && self.clear.is_none()))
    }
}

/// The marks that take `owner`'s chunks.
fn of<T: Copy>(marks: &BTreeMap<Target, T>, owner: Owner) -> impl Iterator<Item = T> {
    owner.targets().into_iter().filter_map(|target| marks.get(&target).copied())
}

/// The latest mark that takes all of `target`.
fn latest<T: Copy + Default + Ord>(marks: &BTreeMap<Target, T>, target: Target) -> T {
    marks.get(&Target::All).max(marks.get(&target)).copied().unwrap_or_default()
}

fn newer<T: Copy + Default + Ord>(
    marks: &BTreeMap<Target, T>,
    earlier: &BTreeMap<Target, T>,
) -> impl Iterator<Item = Target> {
    marks.iter().filter(|(target, mark)| **mark > latest(earlier, **target)).map(|(it, _)| *it)
}
