//! No wait for a device lasts for ever, and what a copy may still touch stays out of use.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use kvrack_backend::ErrorKind;
use kvrack_stand_in_cuda::driver;

use crate::rig::{Engine, WAYS, poll_until};

const SHORT: Duration = Duration::from_millis(300);

#[tokio::test]
async fn a_load_behind_a_stalled_stream_is_called_off_and_never_writes() {
    let driver = driver();
    for (way, is_dropped) in WAYS.into_iter().zip([false, true]) {
        let mut engine = Engine::pinned(&driver, way).await;
        assert_eq!(engine.store().await, Ok(8));
        let original = engine.connector.clone();
        let (stream, owner) = (driver.stream(0), Arc::new(()));
        if !is_dropped {
            engine.connector = engine.connector.with_copy_deadline(SHORT);
        }
        let (gate, mut memory) = (stream.gate(), engine.target.bind());
        memory.keep_alive(owner.clone());
        // SAFETY: the stream is alive.
        unsafe { memory.after(stream.handle()) }.unwrap();
        if is_dropped {
            assert!(tokio::time::timeout(SHORT, engine.load_into(memory)).await.is_err());
        } else {
            let error = engine.load_into(memory).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert!(error.to_string().contains("was called off after 300ms"), "{error}");
        }
        assert_eq!(Arc::strong_count(&owner), 1);

        // This goes through the same queue, behind whatever was left in it.
        drop(gate);
        let other = Engine::new(&driver, original.manager().clone(), 8, 4096);
        assert_eq!(other.load().await, Ok(8));
        assert!(engine.holds(0..0));
    }
}

mod stand_in {
    use super::*;

    #[tokio::test]
    async fn a_copy_that_does_not_end_keeps_its_buffer_and_the_engines_memory_until_it_does() {
        let driver = driver();
        let controls = controls!(driver);
        for is_dropped in [false, true] {
            let mut engine = Engine::pinned(&driver, 0).await;
            engine.connector = engine.connector.with_copy_deadline(SHORT);
            let (idle, batches) = (engine.pool_bytes().await, controls.calls("cuMemcpyBatchAsync"));
            let (memory, owner) = (engine.source.bind(), Arc::new(()));
            memory.keep_alive(owner.clone());
            let (mut store, pause) = (Box::pin(engine.store_from(memory)), controls.pause());
            poll_until(store.as_mut(), || controls.calls("cuMemcpyBatchAsync") == batches + 2)
                .await;
            if !is_dropped {
                let error = store.as_mut().await.unwrap_err().to_string();
                assert!(error.contains("may yet touch its blocks"), "{error}");
            }
            drop(store);
            assert_eq!(
                (Arc::strong_count(&owner), engine.pool_bytes().await),
                (2, idle + 2 * 4096)
            );

            drop(pause);
            poll_until(pin!(pending::<()>()), || Arc::strong_count(&owner) == 1).await;
            assert_eq!((engine.pool_bytes().await, engine.load().await), (idle, Ok(0)));
        }
    }
}
