//! An engine with its pages on a device.

use std::{
    io::{self, Write},
    pin::Pin,
    thread,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use kvrack_backend::Result;
use kvrack_connector::{Connector, Layout, PagedMemory};
use kvrack_manager::{Chain, Manager, Wait};
use kvrack_stand_in_cuda::{DeviceMemory, Driver};
use serde_json::json;

use crate::common::{chain, noise, open};

/// The thresholds that force the copy engine and the kernel.
pub(crate) const WAYS: [usize; 2] = [0, usize::MAX];

/// Past the harness, which hides what a passing test prints.
pub(crate) fn left_out(why: &str) {
    let test = thread::current().name().unwrap().to_owned();
    writeln!(io::stderr(), "{test} is left out: {why}").unwrap();
}

/// Pages on a device, with guard bytes after each allocation.
pub(crate) struct Pages {
    pub(crate) allocations: Vec<DeviceMemory>,
    layout: Layout,
    device: u32,
}

impl Pages {
    pub(crate) fn new(driver: &Driver, device: u32, layout: &Layout, seed: u64) -> Self {
        let allocations = noise(layout, seed).iter().map(|it| driver.upload(device, it)).collect();
        Self { allocations, layout: layout.clone(), device }
    }

    pub(crate) fn bind(&self) -> PagedMemory<'_> {
        let ranges = self.allocations.iter().map(DeviceMemory::range);
        // SAFETY: the allocations outlive the result.
        unsafe { PagedMemory::on_device(&self.layout, self.device, ranges) }.unwrap()
    }

    pub(crate) fn read(&self) -> Vec<Vec<u8>> {
        self.allocations.iter().map(DeviceMemory::read).collect()
    }
}

/// A manager whose pool is one segment.
pub(crate) async fn in_memory() -> Manager {
    let pool = json!({"staging": "4MiB", "preallocate": true});
    open(json!({"pool": pool, "tiers": [{"type": "cpu", "capacity": "32MiB"}]}), None).await
}

/// A prompt in the even blocks of `source`, to be loaded into the odd ones of `target`.
/// A chunk is two blocks of two layers.
pub(crate) struct Engine {
    pub(crate) connector: Connector,
    pub(crate) chain: Chain,
    pub(crate) source: Pages,
    pub(crate) target: Pages,
    pub(crate) from: Vec<u32>,
    pub(crate) to: Vec<u32>,
    page: usize,
}

impl Engine {
    pub(crate) fn new(driver: &Driver, manager: Manager, chunks: usize, len: usize) -> Self {
        let layout = Layout::pages(2, chunks * 4, len / 4, 2).unwrap();
        let blocks = |first| (first..layout.blocks() as u32).step_by(2).collect();
        Self {
            connector: Connector::new(manager, 1).unwrap(),
            chain: chain("model", chunks),
            source: Pages::new(driver, 0, &layout, 1),
            target: Pages::new(driver, 0, &layout, 2),
            from: blocks(0),
            to: blocks(1),
            page: len / 4,
        }
    }

    /// Eight small chunks, over a pool that is pinned already.
    pub(crate) async fn pinned(driver: &Driver, way: usize) -> Self {
        let mut engine = Self::new(driver, in_memory().await, 8, 4096);
        engine.connector = engine.connector.with_kernel_threshold(way);
        engine.pin().await;
        engine
    }

    pub(crate) async fn pin(&self) {
        drop(self.connector.pin_pool(&self.source.bind()).await);
    }

    pub(crate) fn manager(&self) -> &Manager {
        self.connector.manager()
    }

    pub(crate) async fn store(&self) -> Result<usize> {
        self.store_from(self.source.bind()).await
    }

    pub(crate) async fn store_from(&self, memory: PagedMemory<'_>) -> Result<usize> {
        let all = 0..self.chain.len();
        self.connector.store(&self.chain, all, &memory, &self.from, Wait::ForRoom).await
    }

    pub(crate) async fn load(&self) -> Result<usize> {
        self.load_into(self.target.bind()).await
    }

    pub(crate) async fn load_into(&self, mut memory: PagedMemory<'_>) -> Result<usize> {
        let lease = self.manager().lookup(&self.chain).await;
        self.connector.load(&lease, 0..self.chain.len(), &mut memory, &self.to).await
    }

    pub(crate) async fn round_trip(&self) {
        let all = self.chain.len();
        assert_eq!(self.store().await, Ok(all));
        self.manager().flush().await.unwrap();
        assert_eq!(self.load().await, Ok(all));
        assert!(self.holds(0..all));
    }

    /// Whether these chunks of the source have arrived, and no other byte has changed.
    pub(crate) fn holds(&self, chunks: impl Iterator<Item = usize> + Clone) -> bool {
        let (mut expected, page) = (noise(&self.target.layout, 2), self.page);
        for (layer, source) in expected.iter_mut().zip(self.source.read()) {
            for block in chunks.clone().flat_map(|chunk| [2 * chunk, 2 * chunk + 1]) {
                let (from, to) = (self.from[block] as usize * page, self.to[block] as usize * page);
                layer[to..][..page].copy_from_slice(&source[from..][..page]);
            }
        }
        self.target.read() == expected
    }

    /// Whether some of eight chunks have arrived whole, `these` among them, and nothing else.
    pub(crate) fn holds_at_least(&self, these: usize) -> bool {
        (0..256).any(|set| self.holds((0..8).filter(move |&it| it < these || set >> it & 1 == 1)))
    }

    pub(crate) async fn pool_bytes(&self) -> u64 {
        self.manager().status().await.unwrap().pool.used_bytes
    }
}

/// Polls `future`, which must not end, until other threads have made `condition` true.
pub(crate) async fn poll_until(mut future: Pin<&mut impl Future>, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(future.as_mut().now_or_never().is_none(), "it ended too soon");
        assert!(started.elapsed() < Duration::from_secs(60), "it is stuck");
        tokio::task::yield_now().await;
        thread::yield_now();
    }
}
