//! `PrefixKeeper`: what comes back after a wake is right, and the rest is not claimed.

use std::{
    ptr, slice,
    sync::Arc,
    time::{Duration, Instant},
};

use kvrack_backend::{ErrorKind, Location};
use kvrack_connector::{Connector, PrefixKeeper};
use kvrack_manager::Manager;
use kvrack_memory::elastic::{Block, CudaMapper, HostMapper, KvOptions, Mapper, Model, PageBudget};
use kvrack_mock::{Fault, Mock, Op};
use kvrack_stand_in_cuda::{DeviceMemory, driver};
use serde_json::json;

use crate::common::{chain, cpu, open};

const BLOCK: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(60);

/// An awake model of 2 layers, with 8 blocks to a page and 2 to a chunk.
struct Rig {
    budget: PageBudget,
    model: Arc<Model>,
    keeper: PrefixKeeper,
}

impl Rig {
    fn new(mapper: impl Mapper, manager: &Manager) -> Self {
        let (budget, mut options) = (PageBudget::new(8), KvOptions::new(2, 64, BLOCK));
        options.map_ahead = 0;
        let model = Arc::new(Model::new(Arc::new(mapper), &budget, 0, &options).unwrap());
        model.wake().unwrap();
        let connector = Connector::new(manager.clone(), 1).unwrap();
        // SAFETY: the mapper is real, and a test writes only between its calls.
        let keeper = unsafe { PrefixKeeper::new(connector, model.clone(), 2) }.unwrap();
        Self { budget, model, keeper }
    }

    /// The address of each block in each layer, and the byte that belongs there.
    fn places(&self, blocks: &[Block], first: usize) -> Vec<(usize, u8)> {
        let layers = self.model.kv().layer_addresses();
        let starts = blocks.iter().flat_map(|it| layers.iter().map(|at| at + it.index() * BLOCK));
        starts.zip((1 + 2 * first as u8)..).collect()
    }

    fn prompt(&self, count: usize) -> Vec<Block> {
        let mut blocks = self.model.kv().allocate(count).unwrap();
        blocks.reverse();
        for (at, byte) in self.places(&blocks, 0) {
            match self.model.kv().location() {
                Location::Cuda(device) => {
                    DeviceMemory::borrowed(device, at as u64, BLOCK).write(0, &vec![byte; BLOCK]);
                }
                // SAFETY: the block is allocated.
                _ => unsafe { ptr::with_exposed_provenance_mut::<u8>(at).write_bytes(byte, BLOCK) },
            }
        }
        blocks
    }

    /// `blocks` are those of a prompt, from its block `first` on.
    fn assert_holds(&self, blocks: &[Block], first: usize) {
        for (at, byte) in self.places(blocks, first) {
            let bytes = match self.model.kv().location() {
                Location::Cuda(device) => DeviceMemory::borrowed(device, at as u64, BLOCK).read(),
                // SAFETY: the block is allocated.
                _ => unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(at), BLOCK) }
                    .to_vec(),
            };
            assert!(bytes == vec![byte; BLOCK], "block {} is wrong", (byte - 1) / 2);
        }
    }
}

async fn until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "it never happened");
        tokio::task::yield_now().await;
    }
}

async fn on_mock(mock: &Mock) -> Manager {
    open(json!({"tiers": [{"type": "m", "capacity": "64MiB"}]}), Some(mock)).await
}

async fn whole_chunks_come_back(mapper: impl Mapper) {
    let (rig, chain) = (Rig::new(mapper, &open(cpu(), None).await), chain("m", 5));
    let old = rig.prompt(11);
    assert_eq!(rig.keeper.sleep(&[(&chain, &old)], TIMEOUT).await.unwrap(), [5]);
    assert_eq!(rig.budget.usage().used, 0);
    assert_eq!(rig.keeper.restore(&chain, 0).await.unwrap_err().kind(), ErrorKind::Closed);

    rig.model.wake().unwrap();
    // Shifts the chunks, so that one lies across two pages.
    rig.model.kv().allocate(1).unwrap();
    for (first, count) in [(0, 10), (3, 4), (9, 0)] {
        let new = rig.keeper.restore(&chain, first).await.unwrap();
        assert_eq!(new.len(), count);
        rig.assert_holds(&new, 2 * first);
    }
}

#[tokio::test]
async fn whole_chunks_come_back_on_the_host() {
    whole_chunks_come_back(HostMapper::new()).await;
}

#[tokio::test]
async fn whole_chunks_come_back_on_a_device() {
    let _driver = driver();
    whole_chunks_come_back(CudaMapper::new(0).unwrap()).await;
}

#[tokio::test]
async fn a_save_has_what_the_engine_had_only_queued() {
    let driver = driver();
    let Some(controls) = driver.stand_in() else { return crate::left_out() };
    let rig = Rig::new(CudaMapper::new(0).unwrap(), &open(cpu(), None).await);
    let (chain, stream) = (chain("m", 1), driver.stream(0));
    let (blocks, gate) = (rig.model.kv().allocate(2).unwrap(), stream.gate());
    for (at, byte) in rig.places(&blocks, 0) {
        stream.fill(&DeviceMemory::borrowed(0, at as u64, BLOCK), 0..BLOCK, byte);
    }
    let open_gate = async {
        until(|| controls.calls("cuCtxSynchronize") > 0).await;
        drop(gate);
    };
    let prompts = [(&chain, &blocks[..])];
    tokio::join!(rig.keeper.sleep(&prompts, TIMEOUT), open_gate).0.unwrap();
    rig.model.wake().unwrap();
    let new = rig.keeper.restore(&chain, 0).await.unwrap();
    assert_eq!(new.len(), 2);
    rig.assert_holds(&new, 0);
}

#[tokio::test]
async fn a_damaged_chunk_ends_the_prefix_and_holds_no_block() {
    let (mock, chain) = (Mock::new("m").persistent(), chain("m", 4));
    let manager = on_mock(&mock).await;
    let rig = Rig::new(HostMapper::new(), &manager);
    rig.keeper.sleep(&[(&chain, &rig.prompt(8))], TIMEOUT).await.unwrap();
    manager.flush().await.unwrap();
    mock.fail_key(Op::Get, chain.keys()[2], Fault::Damage);
    rig.model.wake().unwrap();
    let new = rig.keeper.restore(&chain, 0).await.unwrap();
    assert_eq!((new.len(), rig.model.kv().usage().blocks), (4, 4));
    rig.assert_holds(&new, 0);
}

#[tokio::test]
async fn a_restore_that_is_dropped_or_has_no_room_holds_no_block() {
    let (mock, chain) = (Mock::new("m").persistent(), chain("m", 5));
    let manager = on_mock(&mock).await;
    let rig = Rig::new(HostMapper::new(), &manager);
    rig.keeper.sleep(&[(&chain, &rig.prompt(10))], TIMEOUT).await.unwrap();
    manager.flush().await.unwrap();
    rig.model.wake().unwrap();

    rig.budget.set_limit(2);
    assert_eq!(rig.keeper.restore(&chain, 0).await.unwrap_err().kind(), ErrorKind::Full);
    rig.budget.set_limit(8);
    let _gate = mock.gate(Op::Get);
    tokio::select! {
        _ = rig.keeper.restore(&chain, 0) => panic!("it has passed the gate"),
        () = until(|| rig.model.kv().usage().blocks == 10) => {}
    }
    // The allocation may still be ending on its own thread.
    until(|| rig.model.kv().usage().blocks == 0).await;
    rig.model.sleep(TIMEOUT).unwrap();
}

#[tokio::test]
async fn a_sleep_that_is_dropped_leaves_the_model_awake_at_once() {
    let rig = Rig::new(HostMapper::new(), &open(cpu(), None).await);
    let blocks = rig.prompt(2);
    let lease = rig.model.lease_weights().unwrap();
    tokio::select! {
        _ = rig.keeper.sleep(&[], TIMEOUT) => panic!("it has passed the lease"),
        () = until(|| !rig.model.is_awake()) => {}
    }
    assert!(rig.model.is_awake());
    drop(lease);

    // The second wait, which a lease that was taken during the pause holds up.
    let paused = Arc::new(rig.model.pause(TIMEOUT).unwrap());
    let (lease, sleeping) = (rig.model.lease_weights().unwrap(), paused.clone());
    let sleep = tokio::task::spawn_blocking(move || sleeping.sleep(TIMEOUT));
    until(|| rig.model.lease_weights().is_err()).await;
    paused.cancel();
    drop(lease);
    assert_eq!(sleep.await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert!(rig.model.is_awake());
    rig.assert_holds(&blocks, 0);
}

#[tokio::test]
async fn a_sleep_waits_for_the_device_once_for_all_its_pages() {
    let driver = driver();
    let Some(controls) = driver.stand_in() else { return crate::left_out() };
    let rig = Rig::new(CudaMapper::new(0).unwrap(), &open(cpu(), None).await);
    rig.model.kv().allocate(24).unwrap();
    let before = controls.calls("cuCtxSynchronize");
    rig.model.sleep(TIMEOUT).unwrap();
    assert_eq!(controls.calls("cuCtxSynchronize") - before, 1);
}

#[tokio::test]
async fn a_mistake_in_a_prompt_leaves_the_model_awake_and_whole() {
    let (rig, chain) = (Rig::new(HostMapper::new(), &open(cpu(), None).await), chain("m", 2));
    let (blocks, freed) = (rig.prompt(4), rig.prompt(4));
    rig.model.kv().free(&freed).unwrap();
    for wrong in [&blocks[..3], &freed] {
        let error = rig.keeper.sleep(&[(&chain, wrong)], TIMEOUT).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input, "{error}");
        assert!(rig.model.is_awake());
        rig.assert_holds(&blocks, 0);
    }
    assert_eq!(rig.keeper.restore(&chain, 0).await.unwrap(), []);
}
