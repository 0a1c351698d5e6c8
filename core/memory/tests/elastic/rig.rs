//! A budget and a mapper that can fail, on any device.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{ErrorKind, Result};
use kvrack_memory::elastic::{
    Block, FaultyMapper, KvOptions, Mapper, Model, PageAllocator, PageBudget,
};

/// What the tests need of a kind of memory.
pub(crate) trait Device: Sync {
    fn open() -> Self;
    fn mapper(&self) -> Arc<dyn Mapper>;
    /// Only for mapped addresses, and from any thread. So is `read`.
    fn write(&self, address: usize, bytes: &[u8]);
    fn read(&self, address: usize, bytes: &mut [u8]);
    /// The bytes of a reserved range that have memory behind them, as the system tells it.
    fn resident(&self, address: usize, len: usize) -> usize;
}

pub(crate) const LAYERS: usize = 2;
/// A KV page has this many blocks.
pub(crate) const PER_PAGE: usize = 4;
pub(crate) const KV_PAGES: usize = 8;
/// In pages.
pub(crate) const WEIGHTS: usize = 2;
/// What a model holds when it has just woken.
pub(crate) const AWAKE: usize = WEIGHTS + LAYERS;
pub(crate) const LONG: Duration = Duration::from_secs(60);

pub(crate) struct Rig<D> {
    pub(crate) device: D,
    pub(crate) mapper: Arc<FaultyMapper>,
    pub(crate) budget: PageBudget,
    pub(crate) page: usize,
}

impl<D: Device> Rig<D> {
    pub(crate) fn new(pages: usize) -> Self {
        let device = D::open();
        let mapper = Arc::new(FaultyMapper::new(device.mapper()));
        let page = mapper.granularity().max(64 << 10);
        Self { device, mapper, budget: PageBudget::with_page_size(pages, page).unwrap(), page }
    }

    /// With nothing for the thread to do, so that every call to the mapper is the test's.
    pub(crate) fn options(&self) -> KvOptions {
        let mut options = KvOptions::new(LAYERS, KV_PAGES * PER_PAGE, self.page / PER_PAGE);
        (options.map_ahead, options.max_idle) = (0, KV_PAGES);
        options
    }

    pub(crate) fn allocator(&self, change: impl FnOnce(&mut KvOptions)) -> PageAllocator {
        let mut options = self.options();
        change(&mut options);
        PageAllocator::new(self.mapper.clone(), &self.budget, &options).unwrap()
    }

    pub(crate) fn model(&self) -> Model {
        Model::new(self.mapper.clone(), &self.budget, WEIGHTS * self.page, &self.options()).unwrap()
    }

    pub(crate) fn awake_model(&self) -> Model {
        let model = self.model();
        model.wake().unwrap();
        model
    }

    /// The pages in use, on which the budget and the mapper must agree.
    #[track_caller]
    pub(crate) fn used(&self) -> usize {
        assert_eq!(self.budget.usage().used, self.mapper.mapped(), "the books do not balance");
        self.mapper.mapped()
    }

    /// In pages, for each layer.
    pub(crate) fn resident(&self, kv: &PageAllocator) -> Vec<usize> {
        let len = (kv.options().blocks * kv.options().block_size).next_multiple_of(self.page);
        kv.layer_addresses().iter().map(|at| self.device.resident(*at, len) / self.page).collect()
    }

    /// Marks both ends of each block in every layer.
    pub(crate) fn mark(&self, kv: &PageAllocator, blocks: &[Block]) {
        marks(kv, blocks).for_each(|at| self.device.write(at, &at.to_le_bytes()));
    }

    pub(crate) fn is_marked(&self, kv: &PageAllocator, blocks: &[Block]) -> bool {
        marks(kv, blocks).all(|at| self.word(at) == at)
    }

    pub(crate) fn word(&self, address: usize) -> usize {
        let mut bytes = [0; 8];
        self.device.read(address, &mut bytes);
        usize::from_le_bytes(bytes)
    }
}

fn marks(kv: &PageAllocator, blocks: &[Block]) -> impl Iterator<Item = usize> {
    let size = kv.options().block_size;
    let starts = move |layer| blocks.iter().map(move |block| layer + block.index() * size);
    kv.layer_addresses().into_iter().flat_map(starts).flat_map(move |at| [at, at + size - 8])
}

/// Free, idle and allocated pages.
pub(crate) fn queues(kv: &PageAllocator) -> [usize; 3] {
    let usage = kv.usage();
    [usage.free_pages, usage.idle_pages, usage.allocated_pages]
}

#[track_caller]
pub(crate) fn fails<T>(outcome: Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.err().expect("it succeeded");
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}
