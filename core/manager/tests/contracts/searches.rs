//! Moving chunks within the pool looks at no more of the cache than it must.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use kvrack_backend::{
    Backend, Buffer, Cursor, Description, Factory, Found, Info, Key, Page, Read, Record, Result,
    Settings, async_trait,
};
use kvrack_cpu::CpuFactory;
use kvrack_manager::Scope;
use serde_json::json;

use crate::{quotas::of, resizing::resize, rig::*};

/// `cpu`, with a count of the chunks that were looked at.
struct Counting(Arc<AtomicUsize>);
struct Counted(Arc<dyn Backend>, Arc<AtomicUsize>);

#[async_trait]
impl Factory for Counting {
    fn name(&self) -> &str {
        "counted"
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        CpuFactory.describe(settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Counted(CpuFactory.open(settings).await?, self.0.clone())))
    }
}

#[async_trait]
impl Backend for Counted {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn peek(&self, key: &Key) -> Option<Buffer> {
        self.1.fetch_add(1, Relaxed);
        self.0.peek(key)
    }

    async fn resize(&self, capacity: u64) -> Result<()> {
        self.0.resize(capacity).await
    }

    async fn scan(&self, cursor: Cursor) -> Result<Page> {
        self.0.scan(cursor).await
    }

    async fn remove(&self, keys: Vec<Key>) -> Vec<Result<()>> {
        self.0.remove(keys).await
    }

    async fn contains(&self, keys: Vec<Key>) -> Vec<Result<Option<usize>>> {
        self.0.contains(keys).await
    }

    async fn get(&self, reads: Vec<Read>) -> Vec<Result<Option<Found>>> {
        self.0.get(reads).await
    }

    async fn put(&self, records: Vec<Record>) -> Vec<Result<()>> {
        self.0.put(records).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_segment_is_waited_for_without_searching_the_cache() {
    let (rig, looks) = (Rig::new(), Arc::<AtomicUsize>::default());
    let tiers = [json!({"type": "counted", "capacity": "16MiB"})];
    let manager = rig.builder(&tiers).backend(Counting(looks.clone())).open().await.unwrap();
    let (prompt, mut held) = (chain(1, 16), Vec::new());
    put(&manager, &prompt, MIB).await;
    let mut load = manager.lookup(&prompt).await.load(0..16);
    while let Some(chunk) = load.next().await {
        held.push(chunk);
    }
    drop(load);
    let resized = resize(&manager, "counted", 2 * MIB).await.unwrap();
    assert!(resized.retiring_bytes > 0 && resized.excess_bytes == 0, "{resized:?}");
    assert!(looks.swap(0, Relaxed) > 0);
    put(&manager, &chain(2, 1), MIB).await;
    pass(60).await;
    assert_eq!(looks.load(Relaxed), 0);
    drop(held);
    pass(5).await;
    assert_eq!(status(&manager).pool.retiring_bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn compaction_does_not_look_at_chunks_that_are_too_long_to_move() {
    const LONG: usize = 50;
    let (rig, looks) = (Rig { staging: PAGE, ..Rig::new() }, Arc::<AtomicUsize>::default());
    let tiers = [json!({"type": "counted", "capacity": bytes((8 + 3 * LONG) * PAGE)})];
    let manager = rig.builder(&tiers).backend(Counting(looks.clone())).open().await.unwrap();
    for (prompt, salt) in (0..8).zip(["gap", "short"].iter().cycle()) {
        put(&manager, &of(salt, prompt, 1), PAGE).await;
    }
    put(&manager, &chain(1, LONG), 3 * PAGE).await;
    manager.clear(Scope::Tenant("gap".into())).await.unwrap();
    assert_eq!(put(&manager, &chain(2, 1), 3 * PAGE).await, 1);
    assert!((1..LONG).contains(&looks.load(Relaxed)), "{looks:?}");
    assert_eq!(tier(&manager, "counted").chunks as usize, 4 + LONG + 1);
}
