//! Gives out the blocks of a model's KV.

use std::{mem, process, sync::Arc};

use kvrack_backend::{Location, Result};

use super::{
    books::Block,
    budget::{Need, PageBudget},
    lease::MappingLease,
    mapper::Mapper,
    options::{Geometry, KvOptions},
    pager::{PATIENCE, Pager, Phase},
    region::Region,
    sync::{self, JoinHandle},
};

/// A model's KV blocks, at fixed addresses, on no more physical pages than they need.
///
/// Each layer is an array of blocks, and a block is mapped in all layers or in none. If a lease
/// outlives the allocator, all its pages stay until that ends.
pub struct PageAllocator {
    pub(super) pager: Arc<Pager>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

/// What an allocator holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvUsage {
    /// KV pages that are not mapped.
    pub free_pages: usize,
    /// KV pages that are mapped and hold no block.
    pub idle_pages: usize,
    /// KV pages that hold blocks.
    pub allocated_pages: usize,
    /// Blocks that are allocated, or freed and still leased.
    pub blocks: usize,
}

impl PageAllocator {
    /// Reserves the addresses, maps `min_pages`, and starts the thread that maps ahead.
    pub fn new(mapper: Arc<dyn Mapper>, budget: &PageBudget, options: &KvOptions) -> Result<Self> {
        let allocator = Self::asleep(mapper, budget, 0, options)?;
        allocator.reserve()?;
        allocator.commit()?;
        Ok(allocator)
    }

    /// `count` blocks or none, from the fullest pages first. They may hold this model's old bytes.
    pub fn allocate(&self, count: usize) -> Result<Vec<Block>> {
        let mut state = self.pager.state.lock();
        if let Some(blocks) = self.pager.take(&mut state, count)? {
            return Ok(blocks);
        }
        // Other models' idle pages cannot make up for a lack of addresses.
        state.books.plan(count)?;
        drop(state);
        self.pager.region.budget().reclaiming(|| self.pager.grow(count))
    }

    /// Frees all of `blocks`, or none if one is void or given twice. A leased block is not given
    /// out again or unmapped before its leases have ended.
    pub fn free(&self, blocks: &[Block]) -> Result<()> {
        let mut state = self.pager.state.lock();
        state.books.free(blocks)?;
        self.pager.bound_idle(&mut state);
        Ok(())
    }

    /// Whether `block` is still allocated: not freed, and not from before a sleep.
    pub fn holds(&self, block: Block) -> bool {
        self.pager.state.lock().books.holds(block)
    }

    /// Keeps `blocks` mapped in all layers, and the model from sleeping.
    pub fn lease(&self, blocks: &[Block]) -> Result<MappingLease> {
        let mut state = self.pager.state.lock();
        if matches!(state.phase, Phase::Draining | Phase::Asleep) {
            return Err(state.refusal());
        }
        state.books.lease(blocks)?;
        state.leases += 1;
        let (pager, blocks) = (self.pager.clone(), blocks.to_vec());
        Ok(MappingLease::new(move || {
            let mut state = pager.state.lock();
            state.books.end_lease(&blocks);
            state.leases -= 1;
            pager.bound_idle(&mut state);
            if state.phase == Phase::Draining {
                pager.changed.notify_all();
            }
        }))
    }

    /// Unmaps the idle pages down to `min_pages`, and any that an earlier call failed to unmap.
    /// Mapping ahead then rests until an allocation starts on a new page.
    pub fn trim(&self) -> Result<()> {
        self.pager.trim()
    }

    /// Waits until the thread has mapped ahead and unmapped all that it is going to.
    pub fn settle(&self) -> Result<()> {
        self.pager.wait(PATIENCE, |state| !state.busy && !state.has_orders()).map(drop)
    }

    /// Where each layer starts, which never changes. A layer has `blocks * block_size` bytes.
    pub fn layer_addresses(&self) -> Vec<usize> {
        let Geometry { layers, layer_len, .. } = self.pager.geometry;
        (0..layers).map(|layer| self.address_of(layer * layer_len)).collect()
    }

    /// Where its addresses are valid.
    pub fn location(&self) -> Location {
        self.pager.region.location()
    }

    /// What it was made with.
    pub fn options(&self) -> &KvOptions {
        &self.pager.options
    }

    /// How many blocks a KV page holds.
    pub fn blocks_per_page(&self) -> usize {
        self.pager.geometry.blocks_per_page
    }

    /// The lengths of its queues.
    pub fn usage(&self) -> KvUsage {
        let books = &self.pager.state.lock().books;
        KvUsage {
            free_pages: books.free.len(),
            idle_pages: books.idle.len(),
            allocated_pages: books.allocated.len(),
            blocks: books.blocks(),
        }
    }

    pub(super) fn asleep(
        mapper: Arc<dyn Mapper>,
        budget: &PageBudget,
        weights: usize,
        options: &KvOptions,
    ) -> Result<Self> {
        let geometry = Geometry::new(options, weights, budget.page_size())?;
        let region = Region::new(mapper, budget, geometry.len * budget.page_size())?;
        let pager = Arc::new(Pager::new(region, geometry, options.clone()));
        budget.watch(Arc::<Pager>::downgrade(&pager));
        let for_thread = pager.clone();
        let thread = sync::spawn(move || for_thread.run())?;
        Ok(Self { pager, thread: Some(thread), process: process::id() })
    }

    pub(super) fn address_of(&self, page: usize) -> usize {
        self.pager.region.address() + page * self.pager.region.budget().page_size()
    }

    /// Maps the weights and `min_pages` in one step, so that two models never hold half each.
    pub(super) fn reserve(&self) -> Result<()> {
        let (pager, region) = (&self.pager, &self.pager.region);
        let pages: Vec<_> = (0..pager.options.min_pages).collect();
        let mut runs = pager.geometry.runs(&pages);
        runs.push(pager.geometry.weights());
        region.budget().reclaiming(|| {
            let state = pager.wait(PATIENCE, |state| !state.busy)?;
            if state.phase != Phase::Asleep {
                return Err(state.refusal());
            }
            let _turn = pager.turn(state);
            // The books are new, and would never know of a page that sleep failed to unmap.
            region.unmap(0..region.size())?;
            region.map_pages(&runs, Need::Now)?;
            let mut state = pager.state.lock();
            state.books.note_mapped(&pages);
            state.phase = Phase::Reserved;
            Ok(())
        })
    }

    pub(super) fn commit(&self) -> Result<()> {
        let mut state = self.pager.state.lock();
        if state.phase != Phase::Reserved {
            return Err(state.refusal());
        }
        (state.phase, state.top_up) = (Phase::Awake, true);
        self.pager.changed.notify_all();
        Ok(())
    }
}

impl Drop for PageAllocator {
    fn drop(&mut self) {
        // A forked child has no thread to wait for.
        if self.process != process::id() {
            return mem::forget((self.thread.take(), self.pager.clone()));
        }
        self.pager.state.lock().closed = true;
        self.pager.changed.notify_all();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
