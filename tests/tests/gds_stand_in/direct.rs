//! Device pages to a `gds` tier and back. Where there is a GPU, driver and cuFile are NVIDIA's.
#![allow(unsafe_code)]

use std::{fs, future::pending, pin::pin, time::Duration};

use kvrack::{Chain, Config, Connector, Layout, Manager, Namespace, PagedMemory, Status, Wait};
use kvrack_server::{Server, Socket};
use kvrack_tests::{
    cuda::{Controls, DeviceMemory, Driver},
    nvidia, plugin,
};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    rig::{file, folder, overwrite},
    stand_in::{factory, library, turn},
};

/// A chunk is one block of one layer. Its length is no multiple of 4 KiB.
const BLOCK: usize = 16 * 2 * 1000;
const STORED: [u32; 4] = [2, 0, 3, 1];
const LOADED: [u32; 4] = [6, 4, 7, 5];

/// Eight blocks on a device: four of noise, then four of zeros.
struct Engine {
    device: u32,
    pages: DeviceMemory,
    before: Vec<u8>,
}

impl Engine {
    fn new(driver: &Driver, device: u32) -> Self {
        let mut before = vec![0; 8 * BLOCK];
        fastrand::Rng::with_seed(device.into()).fill(&mut before[..4 * BLOCK]);
        Self { device, pages: driver.upload(device, &before), before }
    }

    fn memory(&self) -> PagedMemory<'_> {
        let layout = Layout::packed("L|BNHC", &[1, 8, 16, 2, 1000], 1).unwrap();
        // SAFETY: the pages live as long as `self`, and only one transfer runs at a time.
        unsafe { PagedMemory::on_device(&layout, self.device, [self.pages.range()]) }.unwrap()
    }

    fn chain(&self) -> Chain {
        Namespace::builder("m").chunk_tokens(1).build().unwrap().chain(&[self.device; 4]).unwrap()
    }

    async fn store(&self, manager: &Manager) {
        let (connector, memory) = (Connector::new(manager.clone(), 1).unwrap(), self.memory());
        let stored = connector.store(&self.chain(), 0..4, &memory, &STORED, Wait::ForRoom).await;
        assert_eq!(stored, Ok(4));
        manager.flush().await.unwrap();
    }

    /// So many chunks load, each with its bytes, and no other byte of the pages changes.
    async fn assert_loads(&self, manager: &Manager, count: usize) {
        let (connector, lease) =
            (Connector::new(manager.clone(), 1).unwrap(), manager.lookup(&self.chain()).await);
        assert_eq!(connector.load(&lease, 0..4, &mut self.memory(), &LOADED).await, Ok(count));
        let mut expected = self.before.clone();
        for (from, to) in STORED.into_iter().zip(LOADED).take(count) {
            let from = from as usize * BLOCK;
            expected.copy_within(from..from + BLOCK, to as usize * BLOCK);
        }
        assert!(self.pages.read() == expected, "the pages have wrong bytes");
    }
}

fn config(driver: &Driver, folder: &TempDir, as_plugin: bool) -> Config {
    let cufile = if driver.stand_in().is_some() { library() } else { nvidia::cufile() };
    let options = json!({"path": folder.path().join("chunks"), "cufile": cufile});
    let mut tier = json!({"capacity": "8MiB", "options": options});
    match as_plugin {
        true => tier["library"] = json!(plugin("kvrack-plugin-gds")),
        false => tier["type"] = json!("gds"),
    }
    let server = json!({"socket": folder.path().join("socket")});
    Config::from_value(json!({"state_dir": folder.path(), "server": server, "tiers": [tier]}))
        .unwrap()
}

async fn open(config: &Config) -> Manager {
    Manager::builder(config.clone()).backend(factory()).open().await.unwrap()
}

async fn status(manager: &Manager) -> Status {
    manager.status().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_of_every_device_round_trip_without_the_pool() {
    for (as_plugin, direct_storage) in [(false, 0), (false, 1 << 4), (true, 1 << 4)] {
        let ((driver, knobs), folder) = (turn(), folder());
        knobs.direct_storage.set(direct_storage);
        let manager = open(&config(&driver, &folder, as_plugin)).await;
        for device in 0..driver.devices() {
            let engine = Engine::new(&driver, device);
            engine.store(&manager).await;
            engine.assert_loads(&manager, 4).await;
        }
        let Status { pool, tiers, .. } = status(&manager).await;
        let moved = 8 * u64::from(driver.devices());
        assert_eq!((tiers[0].direct, tiers[0].direct_chunks), (Some(true), moved));
        assert_eq!(pool.mapped_bytes, 0);
        manager.close().await.unwrap();
        if driver.stand_in().is_some() {
            assert_eq!(
                knobs.device_bytes.get() as u64,
                moved * BLOCK.next_multiple_of(4096) as u64
            );
            assert_eq!((knobs.unregistered_bytes.get(), knobs.registrations.get()), (0, 0));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flipped_byte_in_the_file_is_caught_before_its_chunk_is_scattered() {
    let ((driver, _), folder) = (turn(), folder());
    let (config, engine) = (config(&driver, &folder, false), Engine::new(&driver, 0));
    let manager = open(&config).await;
    engine.store(&manager).await;

    let data = file(folder.path().join("chunks"), "data");
    let end_of_third = &engine.before[..(STORED[2] as usize + 1) * BLOCK];
    let last = end_of_third.last_chunk::<32>().unwrap();
    let at = fs::read(&data).unwrap().windows(32).position(|it| it == last).unwrap() + 31;
    overwrite(&data, at, &[last[31] ^ 1]);

    engine.assert_loads(&manager, 2).await;
    let Status { pool, tiers, .. } = status(&manager).await;
    assert_eq!((tiers[0].damaged_chunks, pool.mapped_bytes), (1, 0));
    engine.store(&manager).await;
    engine.assert_loads(&manager, 4).await;
    manager.close().await.unwrap();
}

/// One side's sums are the kernel's and the other's the CPU's, so they must agree.
#[tokio::test(flavor = "multi_thread")]
async fn behind_a_server_chunks_go_through_the_pool_and_either_way_reads_the_others() {
    let ((driver, knobs), folder) = (turn(), folder());
    let config = config(&driver, &folder, false);
    let (engine, manager) = (Engine::new(&driver, 0), open(&config).await);
    engine.store(&manager).await;
    manager.close().await.unwrap();
    knobs.device_bytes.set(0);

    let (socket, served) = (Socket::claim(&config.server).await.unwrap(), open(&config).await);
    let server = tokio::spawn(Server::new(socket, served.clone(), &config).unwrap().run(pending()));
    let client = kvrack::connect(folder.path().join("socket")).await.unwrap();
    engine.assert_loads(&client, 4).await;
    client.clear(kvrack::Scope::All).await.unwrap();
    let engine = Engine::new(&driver, 0);
    engine.store(&client).await;
    let Status { pool, tiers, .. } = status(&client).await;
    assert_eq!((tiers[0].direct, tiers[0].direct_chunks), (Some(false), 0));
    assert!(pool.mapped_bytes > 0 && knobs.device_bytes.get() == 0);
    client.close().await.unwrap();
    server.abort();
    served.close().await.unwrap();

    let manager = open(&config).await;
    engine.assert_loads(&manager, 4).await;
    assert_eq!(status(&manager).await.tiers[0].direct_chunks, 4);
    manager.close().await.unwrap();
}

/// Ends `transfer` only after two of its copies have been on the device at once.
async fn with_two_copies_at_once(controls: &Controls, transfer: impl Future<Output = ()>) {
    let waits = controls.calls("cuEventSynchronize");
    let (mut transfer, pause) = (pin!(transfer), controls.pause());
    let both = async {
        while controls.calls("cuEventSynchronize") < waits + 2 {
            tokio::task::yield_now().await;
        }
    };
    let overlaps = tokio::select! {
        () = &mut transfer => false,
        both = tokio::time::timeout(Duration::from_secs(60), both) => both.is_ok(),
    };
    drop(pause);
    assert!(overlaps);
    transfer.await;
}

#[tokio::test]
async fn behind_a_server_several_chunks_are_copied_at_once() {
    let ((driver, _), folder) = (turn(), folder());
    let Some(controls) = driver.stand_in() else { return };
    let config = json!({
        "state_dir": folder.path(),
        "server": {"socket": folder.path().join("socket")},
        "pool": {"staging": "4MiB", "preallocate": true},
        "tiers": [{"type": "cpu", "capacity": "8MiB"}],
    });
    let config = Config::from_value(config).unwrap();
    let socket = Socket::claim(&config.server).await.unwrap();
    let served = kvrack::builder(config.clone()).open().await.unwrap();
    tokio::spawn(Server::new(socket, served, &config).unwrap().run(pending()));
    let client = kvrack::connect(folder.path().join("socket")).await.unwrap();
    let engine = Engine::new(&driver, 0);
    drop(engine.memory());
    with_two_copies_at_once(controls, engine.store(&client)).await;
    with_two_copies_at_once(controls, engine.assert_loads(&client, 4)).await;
}
