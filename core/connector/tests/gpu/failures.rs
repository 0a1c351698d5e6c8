//! Futures that are dropped and calls that fail leave nothing running.

use futures_util::FutureExt;
use kvrack_stand_in_cuda::driver;

use crate::rig::{Engine, WAYS};

#[tokio::test]
async fn a_dropped_load_leaves_only_whole_chunks() {
    let driver = driver();
    for way in WAYS {
        let engine = Engine::pinned(&driver, way).await;
        assert_eq!(engine.store().await, Ok(8));
        let _ = engine.load().now_or_never();
        assert!(engine.holds_at_least(0));
        engine.round_trip().await;
    }
}

mod stand_in {
    use std::{future::pending, pin::pin, sync::mpsc, time::Duration};

    use kvrack_backend::{ErrorKind, Result};
    use tokio::sync::oneshot;

    use super::*;
    use crate::{common::chain, rig::poll_until};

    /// Whatever does not wait for a copy sees that it has not been made.
    const LATE: Duration = Duration::from_millis(30);
    const UNKNOWN: i32 = 999;

    #[tokio::test]
    async fn dropping_a_load_waits_for_the_copies_that_have_started() {
        let driver = driver();
        let controls = controls!(driver);
        for way in WAYS {
            let engine = Engine::pinned(&driver, way).await;
            assert_eq!(engine.store().await, Ok(8));
            let waits = controls.calls("cuEventSynchronize");
            let (mut load, pause) = (Box::pin(engine.load()), controls.pause());
            controls.delay(LATE);
            poll_until(load.as_mut(), || controls.calls("cuEventSynchronize") == waits + 2).await;
            drop((pause, load));
            let after_drop = engine.target.read();
            assert!(engine.holds_at_least(2));

            // This goes through the same queue, behind whatever was left in it.
            controls.delay(Duration::ZERO);
            let other = Engine::new(&driver, engine.manager().clone(), 8, 4096);
            assert_eq!(other.load().await, Ok(8));
            assert!(engine.target.read() == after_drop);
        }
    }

    #[tokio::test]
    async fn a_dropped_store_keeps_its_buffers_until_the_device_is_done_and_stores_nothing() {
        let driver = driver();
        let controls = controls!(driver);
        let engine = Engine::pinned(&driver, 0).await;
        let (idle, waits) = (engine.pool_bytes().await, controls.calls("cuEventSynchronize"));
        let (mut store, pause) = (Box::pin(engine.store()), controls.pause());
        controls.delay(LATE);
        poll_until(store.as_mut(), || controls.calls("cuEventSynchronize") == waits + 2).await;
        assert_eq!(engine.pool_bytes().await, idle + 8 * 4096);
        drop((pause, store));
        assert_eq!(engine.pool_bytes().await, idle);
        assert_eq!(engine.load().await, Ok(0));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_drop_that_waits_leaves_the_runtime_its_worker() {
        let driver = driver();
        let controls = controls!(driver);
        let engine = Engine::pinned(&driver, 0).await;
        let (waits, pause) = (controls.calls("cuEventSynchronize"), controls.pause());
        let (sender, bystander) = mpsc::channel();
        let (both_wait, waiting) = oneshot::channel();
        let dropping = tokio::spawn(async move {
            let mut store = Box::pin(engine.store());
            tokio::select! {
                _ = &mut store => panic!("it ended too soon"),
                _ = waiting => tokio::spawn(async move { sender.send(()) }),
            };
            drop(store);
        });
        poll_until(pin!(pending::<()>()), || controls.calls("cuEventSynchronize") == waits + 2)
            .await;
        both_wait.send(()).unwrap();
        let has_run = bystander.recv_timeout(Duration::from_secs(60)).is_ok();
        drop(pause);
        dropping.await.unwrap();
        assert!(has_run);
    }

    #[track_caller]
    fn assert_failed(outcome: Result<usize>, function: &str) {
        let error = outcome.unwrap_err();
        let start = format!("CUDA device 0: {function} failed with ");
        assert!(error.kind() == ErrorKind::Io && error.to_string().starts_with(&start), "{error}");
    }

    #[tokio::test]
    async fn a_call_that_fails_is_an_error_after_which_nothing_is_written_or_wrong() {
        let driver = driver();
        let controls = controls!(driver);
        for (way, function) in [
            (0, "cuMemcpyBatchAsync"),
            (0, "cuEventRecord"),
            (0, "cuEventSynchronize"),
            (usize::MAX, "cuMemcpyBatchAsync"),
            (usize::MAX, "cuMemcpyAsync"),
            (usize::MAX, "cuLaunchKernel"),
        ] {
            let engine = Engine::pinned(&driver, way).await;
            let [source, target] = [&engine.source, &engine.target].map(|pages| {
                let mut memory = pages.bind();
                // SAFETY: 0 is the default stream.
                unsafe { memory.after(0) }.map(|()| memory).unwrap()
            });
            controls.fail(function, 3, UNKNOWN);
            assert_failed(engine.store_from(source).await, function);
            assert_eq!(engine.store().await, Ok(8));

            controls.delay(LATE);
            controls.fail(function, 1, UNKNOWN);
            assert_failed(engine.load_into(target).await, function);
            let after_error = engine.target.read();
            controls.delay(Duration::ZERO);
            let other = Engine::new(&driver, engine.manager().clone(), 8, 4096);
            other.round_trip().await;
            assert!(engine.target.read() == after_error, "{function}");
        }
    }

    #[tokio::test]
    async fn a_failed_wait_is_made_up_for_before_the_error_is_given() {
        let driver = driver();
        let controls = controls!(driver);
        let engine = Engine::new(&driver, crate::rig::in_memory().await, 1, 4096);
        engine.pin().await;
        assert_eq!(engine.store().await, Ok(1));
        controls.delay(LATE);
        controls.fail("cuEventSynchronize", 1, UNKNOWN);
        assert_failed(engine.load().await, "cuEventSynchronize");
        assert!(engine.holds(0..1));
    }

    #[tokio::test]
    async fn a_buffer_whose_copy_cannot_be_waited_for_is_kept_until_it_can() {
        let driver = driver();
        let controls = controls!(driver);
        let mut engine = Engine::pinned(&driver, 0).await;
        let idle = engine.pool_bytes().await;
        controls.fail_from("cuEventSynchronize", 1, 700);
        controls.fail_from("cuStreamSynchronize", 1, 700);
        for _ in 0..3 {
            let error = engine.store().await.unwrap_err().to_string();
            assert!(error.contains("restart the process"), "{error}");
            // One for each stream at most, however often it is tried.
            assert!([4096, 8192].contains(&(engine.pool_bytes().await - idle)));
        }
        for mended in ["cuEventSynchronize", "cuStreamSynchronize"] {
            controls.fail(mended, u32::MAX, 700);
        }
        // Two copies that are held at once are on both streams.
        let (waits, pause) = (controls.calls("cuEventSynchronize"), controls.pause());
        engine.chain = chain("mended", 8);
        let mut store = Box::pin(engine.store());
        poll_until(store.as_mut(), || controls.calls("cuEventSynchronize") == waits + 2).await;
        drop(pause);
        assert_eq!(store.await, Ok(8));
        assert_eq!(engine.pool_bytes().await, idle + 8 * 4096);
    }
}
