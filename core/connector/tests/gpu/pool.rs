//! The pool under a device: how little of it is enough, and when it is pinned.

use kvrack_manager::Manager;
use kvrack_mock::{Mock, Op};
use kvrack_stand_in_cuda::driver;
use serde_json::json;

use crate::{
    common::{cpu, open},
    rig::{Engine, in_memory, poll_until},
};

async fn small_pool(mock: &Mock) -> Manager {
    let tiers = json!([{"type": "m", "capacity": "64MiB"}]);
    open(json!({"pool": {"staging": "4MiB"}, "tiers": tiers}), Some(mock)).await
}

#[tokio::test]
async fn a_prompt_streams_through_a_pool_that_holds_one_chunk() {
    let (driver, mock) = (driver(), Mock::new("m").persistent());
    Engine::new(&driver, small_pool(&mock).await, 3, 4 << 20).round_trip().await;
}

#[tokio::test]
async fn when_a_chunk_is_lost_those_before_it_are_valid_and_the_rest_untouched() {
    let (driver, mock) = (driver(), Mock::new("m").persistent());
    let engine = Engine::new(&driver, small_pool(&mock).await, 8, 4096);
    assert_eq!(engine.store().await, Ok(8));
    engine.manager().flush().await.unwrap();
    assert!(mock.damage(engine.chain.keys()[5]));
    assert_eq!(engine.load().await, Ok(5));
    assert!(engine.holds(0..5));
}

mod stand_in {
    use std::{future::pending, pin::pin};

    use kvrack_connector::pinned_bytes;

    use super::*;

    #[tokio::test]
    async fn a_tier_reads_on_while_a_chunk_is_being_copied() {
        let (driver, mock) = (driver(), Mock::new("m").persistent());
        let controls = controls!(driver);
        // The manager reads two of these ahead, so a third read needs the connector to ask for more.
        let engine = Engine::new(&driver, small_pool(&mock).await, 6, 1 << 20);
        assert_eq!(engine.store().await, Ok(6));
        engine.manager().flush().await.unwrap();
        let (mut load, pause) = (pin!(engine.load()), controls.pause());
        poll_until(load.as_mut(), || mock.count(Op::Get) >= 3).await;
        assert!(engine.holds(0..0));
        drop(pause);
        assert_eq!(load.await, Ok(6));
        assert!(engine.holds(0..6));
    }

    #[tokio::test]
    async fn a_segment_is_pinned_once_for_all_connectors_until_it_retires() {
        let driver = driver();
        let controls = controls!(driver);
        let none_is_pinned = async || {
            poll_until(pin!(pending::<()>()), || {
                pinned_bytes() == 0 && controls.registrations() == 0
            })
            .await;
        };
        none_is_pinned().await;

        let first = Engine::new(&driver, in_memory().await, 8, 4096);
        first.pin().await;
        let pieces = controls.registrations();
        let second = Engine::new(&driver, first.manager().clone(), 8, 3 << 20);
        let pageable = controls.calls("pageable copies");
        assert_eq!((second.store().await, second.load().await), (Ok(8), Ok(8)));
        second.connector.wait_for_pinning().await;
        assert_eq!(controls.calls("pageable copies"), pageable);
        assert_eq!((controls.calls("cuMemHostRegister_v2"), pinned_bytes()), (pieces, 36 << 20));
        assert!(second.holds(0..8));

        first.manager().close().await.unwrap();
        drop((first, second));
        none_is_pinned().await;
    }

    /// The stand-in refuses a copy that spans two registrations, or the edge of one.
    #[tokio::test]
    async fn chunks_lie_across_pieces_that_are_pinned_and_pieces_that_are_not() {
        let driver = driver();
        let controls = controls!(driver);
        for (way, pinned_pieces) in [(0, 2), (0, 99), (usize::MAX, 2)] {
            controls.fail_from("cuMemHostRegister_v2", pinned_pieces + 1, 2);
            let mut engine = Engine::new(&driver, in_memory().await, 3, 9 << 20);
            engine.connector = engine.connector.with_kernel_threshold(way);
            engine.pin().await;
            engine.round_trip().await;
        }
        assert_eq!(controls.longest_registration(), 8 << 20);
    }

    #[tokio::test]
    async fn a_pool_that_nobody_has_pinned_is_pinned_after_its_first_use_unless_that_is_off() {
        let driver = driver();
        let controls = controls!(driver);
        let mut engine = Engine::new(&driver, open(cpu(), None).await, 8, 4096);
        let pinning = engine.connector.clone();
        engine.connector = engine.connector.without_pinning();
        for is_pinned in [false, true] {
            engine.round_trip().await;
            engine.connector.wait_for_pinning().await;
            let pageable = controls.calls("pageable copies");
            assert_eq!(engine.load().await, Ok(8));
            assert_eq!(controls.calls("pageable copies") == pageable, is_pinned);
            engine.connector = pinning.clone();
        }
    }

    #[tokio::test]
    async fn a_pool_that_cannot_be_pinned_still_works_and_is_not_tried_again() {
        let driver = driver();
        let controls = controls!(driver);
        controls.fail_from("cuMemHostRegister_v2", 1, 2);
        Engine::pinned(&driver, usize::MAX).await.round_trip().await;
        assert_eq!(controls.calls("cuMemHostRegister_v2"), 1);
    }
}
