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
    files::{create_folder, file_of, hash_of, load, save},
    fleet::Fleet,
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
        let is_above = |floor: Floor| floor.generation.is_some_and(|least| generation >= least);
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
        self.raise_floor(target, Floor { stamp, generation: None });
    }

    /// Whether [`settle_floors`](Self::settle_floors) has anything to do.
    pub(crate) fn has_unsettled_floor(&self, before: Stamp, can_publish: bool) -> bool {
        let is_ahead = |floor: &Floor| floor.generation > Some(self.fleet.generation());
        self.floors.values().any(|floor| floor.is_open(before) || (can_publish && is_ahead(floor)))
    }

    /// Puts the floors from `before` this stamp that have no generation above every record so far. A
    /// host that `can_publish` begins that generation, so that what is stored from now on is not hidden.
    pub(crate) fn settle_floors(&mut self, before: Stamp, can_publish: bool) {
        if self.has_unsettled_floor(before, can_publish) {
            let next = if can_publish { self.fleet.advance() } else { self.fleet.next() };
            let open = self.floors.values_mut().filter(|floor| floor.is_open(before));
            open.for_each(|floor| floor.generation = Some(next));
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
    fn is_open(&self, before: Stamp) -> bool {
        self.generation.is_none() && self.stamp < before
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
