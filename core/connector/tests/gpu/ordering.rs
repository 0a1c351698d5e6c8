//! Copies come after the engine's stream, and leave the engine's thread as it was.

use std::{ptr::null_mut, time::Duration};

use kvrack_stand_in_cuda::{Driver, Stream, driver, library};

use crate::rig::{Engine, Pages, WAYS, in_memory};

/// An engine's work that is slow to end.
const SLOW: Duration = Duration::from_millis(100);

fn overwrite(stream: &Stream, pages: &Pages) {
    for memory in &pages.allocations {
        stream.fill(memory, 0..(memory.range().end - memory.range().start) as usize, 7);
    }
}

/// Whether a store has the KV that the engine's stream writes once it gets past `hold`.
async fn store_is_right<T>(driver: &Driver, engine: &Engine, hold: impl Fn(&Stream) -> T) -> bool {
    let (stream, mut memory) = (driver.stream(0), engine.source.bind());
    let held = hold(&stream);
    overwrite(&stream, &engine.source);
    // SAFETY: the stream is alive.
    unsafe { memory.after(stream.handle()) }.unwrap();
    assert_eq!(engine.store_from(memory).await, Ok(8));
    drop(held);
    stream.synchronize();
    assert_eq!(engine.load().await, Ok(8));
    engine.holds(0..8)
}

/// Whether a load's bytes outlast the stream's last write for the blocks' former owner.
async fn load_is_right<T>(driver: &Driver, engine: &Engine, hold: impl Fn(&Stream) -> T) -> bool {
    assert_eq!(engine.store().await, Ok(8));
    let (stream, idle, mut memory) = (driver.stream(0), driver.stream(0), engine.target.bind());
    let (held, last) = (hold(&stream), engine.to[15] as usize * 1024);
    stream.fill(&engine.target.allocations[0], last..last + 1024, 7);
    for stream in [&stream, &idle] {
        // SAFETY: the stream is alive.
        unsafe { memory.after(stream.handle()) }.unwrap();
    }
    assert_eq!(engine.load_into(memory).await, Ok(8));
    drop(held);
    stream.synchronize();
    engine.holds(0..8)
}

#[tokio::test]
async fn stores_and_loads_wait_for_the_engines_stream() {
    let (driver, slow) = (driver(), |stream: &Stream| stream.delay(SLOW));
    for way in WAYS {
        assert!(store_is_right(&driver, &Engine::pinned(&driver, way).await, slow).await);
        assert!(load_is_right(&driver, &Engine::pinned(&driver, way).await, slow).await);
    }
    let unpinned = Engine::new(&driver, in_memory().await, 8, 4096);
    assert!(store_is_right(&driver, &unpinned, slow).await);
}

#[tokio::test]
async fn the_callers_context_is_left_as_it_was() {
    let driver = driver();
    let current = || {
        let mut context = null_mut();
        type Get = unsafe extern "C" fn(*mut *mut ()) -> i32;
        // SAFETY: the driver's signature, and it writes one handle.
        assert_eq!(unsafe { library().get::<Get>("cuCtxGetCurrent").unwrap()(&mut context) }, 0);
        context
    };
    let other = kvrack_cuda::Device::open(driver.devices() - 1).unwrap();
    for is_bound in [false, true] {
        let _bound = is_bound.then(|| other.bind().unwrap());
        let (before, engine) = (current(), Engine::pinned(&driver, 0).await);
        assert!(store_is_right(&driver, &engine, |_| ()).await);
        // SAFETY: 0 is the default stream.
        unsafe { engine.source.bind().after(0) }.unwrap();
        assert_eq!((current(), before.is_null()), (before, !is_bound));
    }
}

mod stand_in {
    use std::pin::pin;

    use super::*;
    use crate::rig::poll_until;

    #[tokio::test]
    async fn without_the_event_wait_the_bytes_are_wrong() {
        let driver = driver();
        controls!(driver).ignore_event_waits(true);
        for way in WAYS {
            assert!(
                !store_is_right(&driver, &Engine::pinned(&driver, way).await, Stream::gate).await
            );
            assert!(
                !load_is_right(&driver, &Engine::pinned(&driver, way).await, Stream::gate).await
            );
        }
    }

    #[tokio::test]
    async fn a_store_that_waits_holds_up_neither_the_runtime_nor_a_load_nor_the_device() {
        let driver = driver();
        let controls = controls!(driver);
        let (saving, loading) =
            (Engine::pinned(&driver, 0).await, Engine::pinned(&driver, 0).await);
        assert_eq!(loading.store().await, Ok(8));
        let wide = ["cuCtxSynchronize", "cuStreamSynchronize", "cuMemAlloc_v2", "cuMemFree_v2"];
        let before = wide.map(|function| controls.calls(function));

        let (stream, mut memory) = (driver.stream(0), saving.source.bind());
        let gate = stream.gate();
        // SAFETY: the stream is alive.
        unsafe { memory.after(stream.handle()) }.unwrap();
        // After a panic the gate must drop first.
        let (mut store, gate) = (pin!(saving.store_from(memory)), gate);
        poll_until(store.as_mut(), || controls.calls("waits for other threads") == 2).await;
        let loaded = loading.load().await;
        drop(gate);
        assert_eq!((loaded, store.await), (Ok(8), Ok(8)));
        assert_eq!(wide.map(|function| controls.calls(function)), before);
    }
}
