//! Chunks that go straight between a tier and the device.

use std::{pin::pin, ptr::NonNull, sync::Arc};

use futures_util::FutureExt;
use kvrack_backend::*;
use kvrack_cuda::Device;
use kvrack_manager::{Config, Manager};
use kvrack_mock::{Mock, Op};
use kvrack_stand_in_cuda::{Driver, driver};
use serde_json::json;

use crate::rig::{Engine, WAYS};

/// The mock, as a backend that takes any memory. Like a file, it moves the padding too.
struct Direct<T>(T);

fn copy(to: NonNull<[u8]>, from: NonNull<[u8]>) {
    let address = |span: NonNull<[u8]>| span.cast::<u8>().expose_provenance().get() as u64;
    let stream = Device::open(0).unwrap().stream().unwrap();
    // SAFETY: the caller holds both buffers.
    unsafe { stream.copy(address(to), address(from), to.len().min(from.len())) }.unwrap();
    stream.finish().unwrap();
}

#[async_trait]
impl Factory for Direct<Mock> {
    fn name(&self) -> &str {
        "m"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.0.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Direct(self.0.open(settings).await?)))
    }
}

#[async_trait]
impl Backend for Direct<Arc<dyn Backend>> {
    fn info(&self) -> Info {
        let mut info = self.0.info();
        info.takes_device_buffers = true;
        info
    }

    async fn put(&self, mut records: Vec<Record>) -> Vec<Result<()>> {
        for Record { payload, .. } in &mut records {
            let host = BufferMut::zeroed(payload.span().len());
            copy(host.span(), payload.span());
            let (bytes, padding) = host.bytes().unwrap().split_at(payload.len());
            if payload.location() != Location::Host {
                assert!(payload.is_aligned() && payload.segment().is_some());
                assert!(padding.iter().all(|&byte| byte == 0));
            }
            *payload = bytes.to_vec().into();
        }
        self.0.put(records).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let bounce = |read: &Read| Read { key: read.key, into: BufferMut::zeroed(read.into.len()) };
        let answers = self.0.get(reads.iter().map(bounce).collect()).await;
        let answer = |(read, answer): (Read, Result<Option<Found>>)| {
            let Some(found) = answer? else { return Ok(None) };
            copy(read.into.span(), found.buffer.span());
            Ok(Some(Found { buffer: read.into, ..found }))
        };
        reads.into_iter().zip(answers).map(answer).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.0.contains(keys).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.0.remove(keys).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.0.scan(cursor).await
    }
}

async fn engine(driver: &Driver, way: usize, len: usize) -> (Engine, Mock) {
    let (mock, config) =
        (Mock::new("m").persistent(), json!({"tiers": [{"type": "m", "capacity": "64MiB"}]}));
    let builder = Manager::builder(Config::from_value(config).unwrap());
    let manager = builder.backend(Direct(mock.clone())).open().await.unwrap();
    let mut engine = Engine::new(driver, manager, 4, len);
    engine.connector = engine.connector.with_kernel_threshold(way);
    (engine, mock)
}

#[tokio::test]
async fn chunks_pass_the_pool_by_with_their_padding_zeroed_and_the_hosts_checksum() {
    let driver = driver();
    // The shorter chunks have their padding where the longer ones have left bytes.
    for (way, len) in WAYS.into_iter().flat_map(|way| [(way, 8192), (way, 5004)]) {
        let (engine, _) = engine(&driver, way, len).await;
        engine.round_trip().await;
        let status = engine.manager().status().await.unwrap();
        assert_eq!((status.tiers[0].direct_chunks, status.pool.mapped_bytes), (8, 0));
        let verified = engine.manager().verify(|_, _| ()).await.unwrap();
        assert_eq!((verified[0].chunks, verified[0].damaged), (4, 0));
    }
}

#[tokio::test]
async fn a_flipped_byte_is_caught_before_it_is_scattered() {
    let driver = driver();
    let (engine, mock) = engine(&driver, 0, 5004).await;
    assert_eq!(engine.store().await, Ok(4));
    engine.manager().flush().await.unwrap();
    assert!(mock.damage(engine.chain.keys()[2]));
    assert_eq!(engine.load().await, Ok(2));
    assert!(engine.holds(0..2));
    let status = engine.manager().status().await.unwrap();
    assert_eq!((status.tiers[0].damaged_chunks, status.pool.mapped_bytes), (1, 0));
}

#[tokio::test]
async fn two_loads_for_one_device_share_a_read() {
    let driver = driver();
    let (engine, mock) = engine(&driver, 0, 4096).await;
    let other = Engine::new(&driver, engine.manager().clone(), 4, 4096);
    engine.round_trip().await;
    let alone = mock.count(Op::Get);
    let (mut first, mut second) = (pin!(engine.load()), pin!(other.load()));
    // No read starts before this thread awaits.
    assert!(first.as_mut().now_or_never().or(second.as_mut().now_or_never()).is_none());
    assert_eq!(tokio::join!(first, second), (Ok(4), Ok(4)));
    assert!(other.holds(0..4));
    assert_eq!(mock.count(Op::Get), 2 * alone);
    assert_eq!(engine.manager().status().await.unwrap().tiers[0].direct_chunks, 16);
}

mod stand_in {
    use super::*;

    #[tokio::test]
    async fn a_device_without_room_for_staging_uses_the_pool() {
        let driver = driver();
        let controls = controls!(driver);
        // No other test has made this device's staging.
        let (mut engine, _) = engine(&driver, 0, 4096).await;
        let layout = engine.source.bind().layout().clone();
        [engine.source, engine.target] =
            [1, 2].map(|seed| crate::rig::Pages::new(&driver, 1, &layout, seed));
        drop(engine.source.bind());
        controls.fail("cuMemAlloc_v2", 1, 2);
        engine.round_trip().await;
        assert_eq!(engine.manager().status().await.unwrap().tiers[0].direct_chunks, 0);
    }
}
