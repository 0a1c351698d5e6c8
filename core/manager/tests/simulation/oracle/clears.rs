//! Nothing from before a finished clear is served, from any tier.

use crate::{
    catalog::{CATALOG, Generation, OWNERS, RecordId},
    world::Millis,
};

#[derive(Clone, Copy, Default)]
struct Owner {
    /// How many clears have begun, which is the generation of a store that begins now.
    begun: Generation,
    /// The number of the latest clear that has succeeded. Earlier generations are void.
    floor: Generation,
    floor_rose_at: Millis,
    /// A clear that was dropped stays in this count, since it may go on by itself.
    running: u32,
}

pub(crate) struct Clears {
    owners: [Owner; OWNERS.len()],
    /// By record: the newest generation that was stored, or that the shared tier has given.
    newest: Vec<Option<Generation>>,
}

impl Clears {
    pub(crate) fn new() -> Self {
        Self { owners: Default::default(), newest: vec![None; CATALOG.records.len()] }
    }

    pub(crate) fn generation(&self, owner: usize) -> Generation {
        self.owners[owner].begun
    }

    pub(crate) fn floor(&self, owner: usize) -> Generation {
        self.owners[owner].floor
    }

    pub(crate) fn is_running(&self, owner: usize) -> bool {
        self.owners[owner].running > 0
    }

    /// Gives the clear's number.
    pub(crate) fn begin(&mut self, owner: usize) -> Generation {
        let owner = &mut self.owners[owner];
        owner.running += 1;
        owner.begun += 1;
        owner.begun
    }

    pub(crate) fn succeed(&mut self, owner: usize, number: Generation, now: Millis) {
        let owner = &mut self.owners[owner];
        owner.running -= 1;
        (owner.floor, owner.floor_rose_at) = (owner.floor.max(number), now);
    }

    /// After a restart, or a long rest.
    pub(crate) fn none_is_running(&mut self) {
        self.owners.iter_mut().for_each(|owner| (owner.running, owner.floor_rose_at) = (0, 0));
    }

    pub(crate) fn commit(&mut self, record: RecordId, generation: Generation) {
        let newest = &mut self.newest[record];
        *newest = Some(generation).max(*newest);
    }

    /// For a lookup that `began` then, and has no shared tier to ask.
    pub(super) fn check_hit(&self, record: RecordId, began: Millis) {
        let owner = self.owners[CATALOG.records[record].owner];
        let floor = if owner.floor_rose_at < began { owner.floor } else { 0 };
        let is_stored = self.newest[record] >= Some(floor);
        assert!(is_stored, "record {record} is a hit, and was not stored since clear {floor}");
    }
}
