//! A client whose pages are on a device: its chunks in flight, and the pinning of the pool.
//!
//! These need the stand-in driver's controls, and do nothing on a real GPU.
#![allow(unsafe_code)]

use std::{pin::pin, time::Duration};

use kvrack::{Chain, Connector, Layout, PagedMemory, Wait};
use kvrack_connector::pinned_bytes;
use kvrack_tests::cuda::{Controls, DeviceMemory, Driver, driver};
use serde_json::{Value, json};

use crate::rig::{Rig, eventually, prompt};

const MIB: usize = 1 << 20;
const BATCHES: &str = "cuMemcpyBatchAsync";

/// A prompt whose chunks are one block each. They are stored from the first blocks, and loaded into
/// as many after them.
struct Engine {
    connector: Connector,
    chain: Chain,
    layout: Layout,
    pages: DeviceMemory,
}

impl Engine {
    async fn new(driver: &Driver, rig: &Rig, chunks: usize, len: usize) -> Self {
        let mut bytes = vec![0; 2 * chunks * len];
        let numbered = (1..).zip(bytes[..chunks * len].chunks_mut(MIB));
        numbered.for_each(|(number, part): (u32, _)| part.fill((number % 251) as u8));
        Self {
            connector: Connector::new(rig.connect().await, 1).unwrap(),
            chain: prompt("model", chunks),
            layout: Layout::pages(1, 2 * chunks, len, 1).unwrap(),
            pages: driver.upload(0, &bytes),
        }
    }

    fn memory(&self) -> PagedMemory<'_> {
        // SAFETY: the pages live as long as `self`, and only one transfer runs at a time.
        unsafe { PagedMemory::on_device(&self.layout, 0, [self.pages.range()]) }.unwrap()
    }

    async fn store(&self) {
        let (chunks, memory) = (self.chain.len(), self.memory());
        let blocks = Vec::from_iter(0..chunks as u32);
        let store = self.connector.store(&self.chain, 0..chunks, &memory, &blocks, Wait::ForRoom);
        assert_eq!(store.await, Ok(chunks));
        self.connector.manager().flush().await.unwrap();
    }

    async fn load(&self) {
        let (chunks, mut memory) = (self.chain.len(), self.memory());
        let blocks = Vec::from_iter(chunks as u32..2 * chunks as u32);
        let lease = self.connector.manager().lookup(&self.chain).await;
        assert_eq!(self.connector.load(&lease, 0..chunks, &mut memory, &blocks).await, Ok(chunks));
    }

    fn has_loaded(&self) -> bool {
        let bytes = self.pages.read();
        bytes[..bytes.len() / 2] == bytes[bytes.len() / 2..]
    }
}

fn with_default_staging(tier: Value) -> Rig {
    Rig::with(json!({"pool": {"staging": "256MiB"}, "tiers": [tier]}))
}

/// While the device finishes no copy, both of its streams get one, and the client gets `grants`.
async fn assert_in_flight(rig: &Rig, controls: &Controls, grants: u64, transfer: impl Future) {
    let (before, mut transfer, pause) = (controls.calls(BATCHES), pin!(transfer), controls.pause());
    let is_deep = |report: &kvrack_server::Report| {
        controls.calls(BATCHES) == before + 2 && report.clients.iter().any(|it| it.grants >= grants)
    };
    tokio::select! {
        _ = &mut transfer => panic!("it ended with no copy made"),
        _ = rig.until(is_deep) => drop(pause),
    }
    transfer.await;
}

#[tokio::test(flavor = "multi_thread")]
async fn several_large_chunks_are_in_flight_each_way() {
    let driver = driver();
    let Some(controls) = driver.stand_in() else { return };
    let ram = json!({"type": "cpu", "capacity": "1GiB"});
    let disk = json!({"type": "disk", "capacity": "256MiB", "options": {"path": "chunks"}});
    for (tier, chunks, len, grants) in
        [(&ram, 5, 32 * MIB, 4), (&ram, 2, 80 * MIB, 2), (&disk, 3, 32 * MIB, 2)]
    {
        let rig = with_default_staging(tier.clone());
        let _server = rig.serve();
        let engine = Engine::new(&driver, &rig, chunks, len).await;
        let _pinned = engine.connector.pin_pool(&engine.memory()).await;
        assert_in_flight(&rig, controls, grants, engine.store()).await;
        assert_in_flight(&rig, controls, grants, engine.load()).await;
        assert!(engine.has_loaded());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pool_is_pinned_before_the_first_hit_and_what_it_adds_later_in_small_pieces() {
    let driver = driver();
    let Some(controls) = driver.stand_in() else { return };
    let is_pinned = |bytes| eventually(async move || (pinned_bytes() == bytes).then_some(()));
    let rig = with_default_staging(json!({"type": "cpu", "capacity": "128MiB"}));
    let server = rig.serve();
    let earlier = Engine::new(&driver, &rig, 2, 32 * MIB).await;
    earlier.store().await;
    drop(earlier);
    is_pinned(0).await;

    let engine = Engine::new(&driver, &rig, 2, 32 * MIB).await;
    let _pinned = engine.connector.pin_pool(&engine.memory()).await;
    let counts = || ["pageable copies", "cuMemHostRegister_v2"].map(|it| controls.calls(it));
    let at_start = counts();
    engine.load().await;
    assert_eq!((counts(), pinned_bytes()), (at_start, 384 * MIB));
    assert!(engine.has_loaded());

    let manager = engine.connector.manager();
    manager.resize("cpu", 256 * MIB as u64, Duration::from_secs(30)).await.unwrap();
    is_pinned(512 * MIB).await;

    drop(server);
    is_pinned(0).await;
    let _server = rig.serve();
    is_pinned(384 * MIB).await;
    assert_eq!(controls.longest_registration(), 8 * MIB as u64);
}
