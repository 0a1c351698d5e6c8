//! Which KV pages and blocks are in use. It maps nothing and takes no lock.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering},
};

use kvrack_backend::{Error, ErrorKind, Result};

use super::options::Geometry;

/// One allocation of a KV block. It is void once freed or once its model has slept, also when the
/// same index has been given out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    index: usize,
    ticket: u64,
}

impl Block {
    /// Its bytes start `index * block_size` into each layer.
    pub fn index(self) -> usize {
        self.index
    }
}

/// One count for the process, so that another allocator's block is refused too.
static TICKETS: AtomicU64 = AtomicU64::new(0);

/// A block that has an owner, a lease or both.
struct Slot {
    ticket: Option<u64>,
    leases: usize,
}

/// Every KV page is in one of `free`, `idle` and `allocated`.
#[derive(Default)]
pub(super) struct Books {
    geometry: Geometry,
    pub(super) free: BTreeSet<usize>,
    pub(super) idle: BTreeSet<usize>,
    /// With each page's vacant blocks.
    pub(super) allocated: BTreeMap<usize, Vec<usize>>,
    /// Free pages of which a failed call may have left a part mapped.
    pub(super) torn: BTreeSet<usize>,
    /// Allocated pages that have vacant blocks, by how many. Filling the fullest first lets the
    /// others empty out.
    open: BTreeSet<(usize, usize)>,
    slots: BTreeMap<usize, Slot>,
    /// The vacant blocks of all mapped pages.
    pub(super) room: usize,
}

impl Books {
    pub(super) fn new(geometry: Geometry) -> Self {
        Self { geometry, free: (0..geometry.kv_pages).collect(), ..Self::default() }
    }

    pub(super) fn blocks(&self) -> usize {
        self.slots.len()
    }

    /// The free pages that must be mapped to make room for `count` blocks.
    pub(super) fn plan(&self, count: usize) -> Result<Vec<usize>> {
        let left = self.geometry.blocks - self.slots.len();
        if count > left {
            let all = self.geometry.blocks;
            let message = format!("{left} of {all} blocks are left, not {count}; free some");
            return Err(Error::new(ErrorKind::Full, message));
        }
        let mut room = self.room;
        let is_needed = |page: &usize| {
            let is_short = room < count;
            room += self.geometry.blocks_of(*page).len();
            is_short
        };
        Ok(self.free.iter().copied().take_while(is_needed).collect())
    }

    pub(super) fn note_mapped(&mut self, pages: &[usize]) {
        for &page in pages {
            self.free.remove(&page);
            self.torn.remove(&page);
            self.idle.insert(page);
            self.room += self.geometry.blocks_of(page).len();
        }
    }

    /// Frees idle pages beyond `keep`, while more than `floor` are mapped, for the caller to unmap.
    pub(super) fn shed(&mut self, keep: usize, floor: usize) -> Vec<usize> {
        let keep = keep.max(floor.saturating_sub(self.allocated.len()));
        let pages: Vec<_> = self.idle.iter().copied().skip(keep).collect();
        for &page in &pages {
            self.idle.remove(&page);
            self.free.insert(page);
            self.room -= self.geometry.blocks_of(page).len();
        }
        pages
    }

    /// `count` blocks out of the mapped pages, if they have the room.
    pub(super) fn take(&mut self, count: usize) -> Option<Vec<Block>> {
        self.room = self.room.checked_sub(count)?;
        let mut blocks = Vec::with_capacity(count);
        let mut ticket = TICKETS.fetch_add(count as u64, Ordering::Relaxed);
        while blocks.len() < count {
            let open = self.open.pop_first().map(|(_, page)| page);
            let page = open.or_else(|| self.idle.pop_first())?;
            let all = || self.geometry.blocks_of(page).rev().collect();
            let vacant = self.allocated.entry(page).or_insert_with(all);
            for index in vacant.drain(vacant.len().saturating_sub(count - blocks.len())..).rev() {
                self.slots.insert(index, Slot { ticket: Some(ticket), leases: 0 });
                blocks.push(Block { index, ticket });
                ticket += 1;
            }
            if !vacant.is_empty() {
                self.open.insert((vacant.len(), page));
            }
        }
        Some(blocks)
    }

    pub(super) fn holds(&self, block: Block) -> bool {
        self.slots.get(&block.index).is_some_and(|slot| slot.ticket == Some(block.ticket))
    }

    pub(super) fn free(&mut self, blocks: &[Block]) -> Result<()> {
        self.check(blocks)?;
        let mut seen = BTreeSet::new();
        if let Some(block) = blocks.iter().find(|block| !seen.insert(block.index)) {
            return Err(Error::input(format!(
                "block {} is given twice; free it once",
                block.index
            )));
        }
        self.change(blocks, |slot| slot.ticket = None);
        Ok(())
    }

    pub(super) fn lease(&mut self, blocks: &[Block]) -> Result<()> {
        self.check(blocks)?;
        self.change(blocks, |slot| slot.leases += 1);
        Ok(())
    }

    pub(super) fn end_lease(&mut self, blocks: &[Block]) {
        self.change(blocks, |slot| slot.leases -= 1);
    }

    fn check(&self, blocks: &[Block]) -> Result<()> {
        let Some(block) = blocks.iter().find(|block| !self.holds(**block)) else { return Ok(()) };
        Err(Error::input(format!(
            "block {} is not allocated: it was freed, is from before a sleep, or is another model's",
            block.index
        )))
    }

    fn change(&mut self, blocks: &[Block], change: impl Fn(&mut Slot)) {
        for block in blocks {
            let Some(slot) = self.slots.get_mut(&block.index) else { continue };
            change(slot);
            if slot.ticket.is_none() && slot.leases == 0 {
                self.vacate(block.index);
            }
        }
    }

    fn vacate(&mut self, index: usize) {
        self.slots.remove(&index);
        self.room += 1;
        let page = index / self.geometry.blocks_per_page;
        let vacant = self.allocated.entry(page).or_default();
        self.open.remove(&(vacant.len(), page));
        vacant.push(index);
        if vacant.len() < self.geometry.blocks_of(page).len() {
            self.open.insert((vacant.len(), page));
        } else {
            self.allocated.remove(&page);
            self.idle.insert(page);
        }
    }
}
