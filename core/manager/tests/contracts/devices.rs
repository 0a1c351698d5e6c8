//! Registered segments, and chunks that go straight between a tier and a device.
#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use kvrack_backend::*;
use kvrack_lock::Mutex;
use kvrack_manager::{Chain, Manager, Wait, service};
use kvrack_mock::{Mock, Op};
use serde_json::Value;

use crate::{resizing::resize, rig::*};

/// Heap memory that says it is on a device, so that the manager cannot read it.
struct OnDevice(BufferMut);

// SAFETY: the span is that of the buffer inside.
unsafe impl Memory for OnDevice {
    fn span(&self) -> NonNull<[u8]> {
        self.0.span()
    }

    fn payload_len(&self) -> usize {
        self.0.len()
    }

    fn location(&self) -> Location {
        Location::Cuda(0)
    }
}

fn download(buffer: &Buffer) -> Vec<u8> {
    // SAFETY: it is host memory, whatever it says.
    unsafe { buffer.span().as_ref()[..buffer.len()].to_vec() }
}

fn upload(bytes: &[u8], buffer: &mut BufferMut) {
    // SAFETY: as above.
    unsafe { buffer.span().as_mut()[..bytes.len()].copy_from_slice(bytes) }
}

/// It gives this many buffers in all.
struct Staging(AtomicUsize);

impl service::Staging for Staging {
    fn reserve(&self, len: usize) -> Option<BufferMut> {
        self.0.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).ok()?;
        Some(BufferMut::new(OnDevice(BufferMut::zeroed(len))))
    }

    fn checksum(&self, payload: &Buffer) -> Result<u64> {
        Ok(kvrack_kernels::checksum(&[&download(payload)]))
    }
}

/// The mock, as a backend that registers segments and takes any memory.
#[derive(Clone)]
struct Direct {
    mock: Mock,
    inner: Option<Arc<dyn Backend>>,
    registered: Arc<Mutex<BTreeSet<u64>>>,
    /// A test holds it to keep segments registered.
    unregistering: Arc<tokio::sync::Mutex<()>>,
}

impl Direct {
    fn inner(&self) -> &dyn Backend {
        self.inner.as_deref().unwrap()
    }

    fn assert_registered(&self, segment: Option<Segment>) {
        assert!(segment.is_none_or(|segment| self.registered.lock().contains(&segment.id())));
    }
}

#[async_trait]
impl Factory for Direct {
    fn name(&self) -> &str {
        "slow"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        self.mock.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { inner: Some(self.mock.open(settings).await?), ..self.clone() }))
    }
}

#[async_trait]
impl Backend for Direct {
    fn info(&self) -> Info {
        let mut info = self.inner().info();
        (info.registers_segments, info.takes_device_buffers) = (true, true);
        info.resizable = false;
        info
    }

    async fn put(&self, mut records: Vec<Record>) -> Vec<Result<()>> {
        for record in &mut records {
            self.assert_registered(record.payload.segment());
            record.payload = download(&record.payload).into();
        }
        self.inner().put(records).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        let bounce = |read: &Read| Read { key: read.key, into: BufferMut::zeroed(read.into.len()) };
        let answers = self.inner().get(reads.iter().map(bounce).collect()).await;
        let answer = |(mut read, answer): (Read, Result<Option<Found>>)| {
            self.assert_registered(read.into.segment());
            let Some(found) = answer? else { return Ok(None) };
            upload(found.buffer.bytes()?, &mut read.into);
            Ok(Some(Found { buffer: read.into, ..found }))
        };
        reads.into_iter().zip(answers).map(answer).collect()
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.inner().contains(keys).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.inner().remove(keys).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.inner().scan(cursor).await
    }

    async fn register(&self, segment: Segment) -> Result<()> {
        assert!(self.registered.lock().insert(segment.id()), "{segment:?} came twice");
        Ok(())
    }

    async fn unregister(&self, segment: u64) -> Result<()> {
        let _turn = self.unregistering.lock().await;
        assert!(self.registered.lock().remove(&segment));
        Ok(())
    }
}

async fn open(rig: &Rig, tiers: &[Value]) -> (Manager, Direct) {
    let (registered, unregistering) = Default::default();
    let direct = Direct { mock: rig.slow.clone(), inner: None, registered, unregistering };
    (rig.builder(tiers).backend(direct.clone()).open().await.unwrap(), direct)
}

/// Stores with staging for `staged` chunks, and says how many it was used for.
async fn put_staged(manager: &Manager, chain: &Chain, staged: usize) -> usize {
    let store = manager.store(chain, 0..chain.len(), PAGE, Wait::ForRoom).unwrap();
    let mut store = service::storing(store);
    store.stage(Arc::new(Staging(staged.into())));
    let mut on_device = 0;
    while let Some(mut slot) = store.next().await {
        upload(&payload(&chain.keys()[slot.index], PAGE), &mut slot.buffer);
        on_device += usize::from(slot.buffer.location() != Location::Host);
        store.commit(slot);
    }
    assert_eq!(store.finish().await, Ok(chain.len()));
    on_device
}

/// How many chunks are loaded, and how many of them into the staging.
async fn get_staged(manager: &Manager, chain: &Chain, staged: usize) -> (usize, usize) {
    let mut load = service::loading(manager.lookup(chain).await.load(0..chain.len()));
    load.stage(Arc::new(Staging(staged.into())));
    let (mut loaded, mut on_device) = (0, 0);
    while let Some(chunk) = load.next().await {
        assert!(download(&chunk) == payload(&chain.keys()[loaded], PAGE));
        loaded += 1;
        on_device += usize::from(chunk.location() != Location::Host);
    }
    (loaded, on_device)
}

#[tokio::test]
async fn staged_chunks_pass_the_pool_by_and_are_checked() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let (manager, _) = open(&rig, &[slow(MIB)]).await;
    assert_eq!(put_staged(&manager, &prompt, 4).await, 4);
    manager.flush().await.unwrap();
    assert_eq!(get_staged(&manager, &prompt, 4).await, (4, 4));
    assert_eq!((status(&manager).pool.mapped_bytes, tier(&manager, "slow").direct_chunks), (0, 8));
    assert_eq!(get(&manager, &prompt, PAGE).await, 4);
    rig.slow.damage(prompt.keys()[2]);
    assert_eq!(get_staged(&manager, &prompt, 4).await, (2, 2));
    assert_eq!(tier(&manager, "slow").damaged_chunks, 1);
}

#[tokio::test]
async fn an_audit_keeps_the_direct_way_and_finds_wrong_bytes_on_it() {
    let (rig, prompt) = (Rig::new(), chain(1, 3));
    let audit = serde_json::json!({"path": rig.state.path().join("log"), "read_back": true});
    let (manager, _) = open(&rig, &[with(slow(MIB), "audit", audit)]).await;
    rig.slow.fail_key(Op::Put, prompt.keys()[2], kvrack_mock::Fault::Damage);
    assert_eq!(put_staged(&manager, &prompt, 3).await, 3);
    assert!(manager.flush().await.is_err());
    assert_eq!(get_staged(&manager, &prompt, 3).await, (2, 2));
    rig.slow.damage(prompt.keys()[1]);
    assert_eq!(get_staged(&manager, &prompt, 3).await, (1, 1));
    assert_eq!(tier(&manager, "slow").audit.unwrap().wrong_chunks, 2);
}

#[tokio::test]
async fn the_pool_is_used_when_staging_runs_out_or_ram_wants_the_chunk() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let (manager, _) = open(&rig, &[slow(MIB)]).await;
    assert_eq!(put_staged(&manager, &prompt, 1).await, 1);
    manager.flush().await.unwrap();
    assert_eq!(get_staged(&manager, &prompt, 1).await, (4, 1));
    assert_eq!(tier(&manager, "slow").direct, Some(true));
    manager.close().await.unwrap();

    let (manager, _) = open(&rig, &[cpu(MIB), slow(MIB)]).await;
    assert_eq!(get_staged(&manager, &prompt, 4).await, (4, 0));
    assert_eq!(put_staged(&manager, &chain(2, 4), 4).await, 0);
    assert_eq!(tier(&manager, "cpu").chunks, 8);
    assert_says_why(&manager, "stores and loads go through the pool, since tier \"cpu\"");
}

fn assert_says_why(manager: &Manager, why: &str) {
    let slow = tier(manager, "slow");
    assert_eq!((slow.direct, tier(manager, "cpu").direct), (Some(false), None));
    assert!(slow.notices.concat().contains(why), "{slow:?}");
}

#[tokio::test]
async fn a_slower_tier_on_the_host_takes_only_stores_through_the_pool() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let (manager, _) = open(&rig, &[slow(MIB), cpu(MIB)]).await;
    assert_eq!(put_staged(&manager, &prompt, 4).await, 0);
    manager.flush().await.unwrap();
    assert_eq!(get_staged(&manager, &prompt, 4).await, (4, 4));
    assert_says_why(&manager, "'s stores go through the pool, since tier \"cpu\"");
}

#[tokio::test]
async fn a_slower_tier_that_writes_on_reuse_takes_only_loads_through_the_pool() {
    let (rig, prompt) = (Rig::new(), chain(1, 4));
    let (manager, _) = open(&rig, &[slow(MIB), with(cpu(MIB), "write", "on_reuse".into())]).await;
    assert_eq!(put_staged(&manager, &prompt, 4).await, 4);
    manager.flush().await.unwrap();
    assert_eq!(get_staged(&manager, &prompt, 4).await, (4, 0));
    assert_says_why(&manager, "'s loads go through the pool, since tier \"cpu\"");
}

#[tokio::test]
async fn a_load_into_the_host_never_gets_a_devices_memory() {
    let (rig, prompt) = (Rig::new(), chain(1, 1));
    let (manager, _) = open(&rig, &[slow(MIB)]).await;
    let writes = rig.slow.gate(Op::Put);
    put_staged(&manager, &prompt, 1).await;
    let write = async {
        writes.arrived(1).await;
        writes.open();
    };
    assert_eq!(tokio::join!(biased; get(&manager, &prompt, PAGE), write).0, 1);

    let reads = rig.slow.gate(Op::Get);
    let read = async {
        reads.arrived(2).await;
        reads.open();
    };
    let both =
        tokio::join!(biased; get_staged(&manager, &prompt, 1), get(&manager, &prompt, PAGE), read);
    assert_eq!(both, ((1, 1), 1, ()));
}

#[tokio::test]
async fn a_segment_is_registered_once_before_its_use_and_let_go_when_it_retires() {
    let rig = Rig::new();
    let (manager, direct) = open(&rig, &[slow(64 * MIB)]).await;
    for (prompt, len) in [(chain(1, 20), PAGE), (chain(2, 2), 4 * MIB)] {
        assert_eq!(put(&manager, &prompt, len).await, prompt.len());
        manager.flush().await.unwrap();
        assert_eq!(get(&manager, &prompt, len).await, prompt.len());
        let pool = service::of(&manager).pool().unwrap();
        let registered = direct.registered.lock();
        assert!(!registered.is_empty() && registered.iter().all(|id| pool.has_segment(*id)));
        assert_eq!(registered.contains(&0), len == PAGE);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shrink_is_complete_only_once_the_backend_has_unregistered_what_retires() {
    let rig = Rig::new();
    let (manager, direct) = open(&rig, &[cpu(16 * MIB), slow(64 * MIB)]).await;
    put(&manager, &chain(1, 16), MIB).await;
    manager.flush().await.unwrap();
    let slow_to_let_go = direct.unregistering.lock().await;
    let resized = resize(&manager, "cpu", 2 * MIB).await.unwrap();
    assert!(!resized.complete && resized.retiring_bytes >= 10 * MIB as u64);
    drop(slow_to_let_go);
    assert!(resize(&manager, "cpu", 2 * MIB).await.unwrap().complete);
    let pool = service::of(&manager).pool().unwrap();
    assert!(direct.registered.lock().iter().all(|id| pool.has_segment(*id)));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_cannot_resize_loses_nothing_to_an_attempt() {
    let (rig, prompt) = (Rig::new(), chain(1, 8));
    let (manager, _) = open(&rig, &[slow(8 * PAGE)]).await;
    put(&manager, &prompt, PAGE).await;
    let error = resize(&manager, "slow", PAGE).await.unwrap_err();
    assert!(error.to_string().contains("cannot change its capacity"), "{error}");
    assert_eq!(get(&manager, &prompt, PAGE).await, 8);
}
