//! Lookups and loads.

use std::time::Duration;

use kvrack_connector::engine::Scheduler;
use kvrack_manager::Namespace;
use kvrack_mock::{Fault, Op};

use crate::rig::{CHUNK, Host, geometry, matched, tables, text, with};

#[test]
fn every_group_and_rank_gets_its_own_bytes_from_another_engine() {
    let host = Host::new();
    host.engine().store(text(30));
    let mut engine = host.engine();
    assert_eq!(engine.admit(text(30), 0), 24);
    assert!(engine.run());
    engine.assert_holds(0..24, &tables(50));
}

#[test]
fn a_load_spares_the_engines_own_blocks_and_the_last_tokens() {
    let host = Host::new();
    host.engine().store(text(32));
    for (computed, tokens, end) in [(4, 32, 28), (12, 17, 16), (4, 9, 8), (0, 8, 4), (28, 32, 28)] {
        let mut engine = host.engine();
        assert_eq!(engine.admit(text(tokens), computed), end - computed);
        assert!(engine.run());
        engine.assert_holds(computed..end, &tables(50));
    }
}

#[test]
fn the_lease_lasts_until_the_last_rank_has_reported() {
    let host = Host::new();
    host.engine().store(with(text(30), |prompt| prompt.load = false));
    let mut engine = host.engine();
    engine.admit(text(30), 0);
    engine.step();
    engine.workers[1].settle(Duration::from_secs(600)).unwrap();
    assert_eq!(engine.hear(0)[0].loaded.as_deref(), Some("r"));
    assert_eq!(host.leases(), 1);
    engine.hear(1);
    assert_eq!(host.leases(), 0);
}

#[test]
fn a_match_that_is_not_taken_keeps_no_lease() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(with(text(30), |prompt| prompt.load = false));
    assert_eq!(engine.hit(text(30)), 24);
    assert_eq!(host.leases(), 0);

    engine.scheduler.arrive("r", Some(text(30))).unwrap();
    assert_eq!(matched(&mut engine.scheduler, "r", 0), 24);
    engine.scheduler.allocated("r", 0, &[]).unwrap();
    assert_eq!(host.leases(), 0);
    assert!(engine.scheduler.take_plan().is_empty());
}

#[test]
fn after_one_failed_load_the_request_misses_and_stores_again() {
    let host = Host::new();
    host.engine().store(text(30));
    let mut engine = host.engine();
    assert!(host.mock.damage(host.mock.keys()[0]));
    assert_eq!(engine.admit(text(30), 0), 24);
    assert!(!engine.run());
    assert_eq!(engine.scheduler.matched("r", 0), Some(0));

    engine.compute(0..30, &tables(50));
    engine.scheduler.save("r", 30, &tables(50)).unwrap();
    assert!(engine.run());
    let mut next = host.engine();
    assert_eq!(next.admit(text(30), 0), 24);
    assert!(next.run());
    next.assert_holds(0..24, &tables(50));
}

#[test]
fn a_tier_that_fails_is_a_failed_load() {
    let host = Host::new();
    host.engine().store(text(30));
    let mut engine = host.engine();
    host.mock.fail(Op::Get, Fault::Error);
    engine.admit(text(30), 0);
    assert!(!engine.run());
    engine.assert_holds(0..0, &tables(50));
}

#[test]
fn a_slow_load_keeps_no_step_waiting_and_an_abort_ends_it() {
    let host = Host::new();
    host.engine().store(text(30));
    let (mut engine, gate) = (host.engine(), host.mock.gate(Op::Get));
    engine.admit(text(30), 0);
    engine.step();
    host.runtime.block_on(gate.arrived(1));
    assert!(engine.workers[0].poll(Duration::ZERO).is_empty());

    engine.scheduler.finish("r");
    engine.step();
    for rank in 0..2 {
        let finished = engine.hear(rank);
        assert_eq!((finished.len(), finished[0].report.complete), (1, false));
    }
    gate.open();
    assert_eq!(engine.hit(text(30)), 24);
    engine.assert_holds(0..0, &tables(50));
}

#[test]
fn settling_cuts_short_a_load_that_hangs() {
    let host = Host::new();
    host.engine().store(text(30));
    let (mut engine, _gate) = (host.engine(), host.mock.gate(Op::Get));
    engine.admit(text(30), 0);
    engine.step();
    engine.workers[0].settle(Duration::ZERO).unwrap();
    assert!(!engine.workers[0].poll(Duration::ZERO)[0].report.complete);
}

#[test]
fn a_preempted_request_finds_what_it_had_generated() {
    let host = Host::new();
    let mut engine = host.engine();
    assert_eq!(engine.admit(text(10), 0), 0);
    engine.scheduler.extend("r", &text(27).tokens[10..]);
    engine.scheduler.save("r", 26, &tables(50)).unwrap();
    assert!(engine.run());
    assert_eq!(matched(&mut engine.scheduler, "r", 0), 3 * CHUNK);
}

#[test]
fn a_request_that_may_not_load_misses() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(30));
    assert_eq!(engine.hit(with(text(30), |prompt| prompt.load = false)), 0);
    engine.scheduler.arrive("r", None).unwrap();
    assert_eq!(engine.scheduler.matched("r", 0), Some(0));
}

#[test]
fn a_table_that_is_too_short_is_refused() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(30));
    engine.scheduler.arrive("r", Some(text(30))).unwrap();
    let tokens = matched(&mut engine.scheduler, "r", 0);
    let refused = engine.scheduler.allocated("r", tokens, &[vec![1], vec![2]]).unwrap_err();
    assert!(refused.to_string().contains("tokens 0..24 are not whole blocks"), "{refused}");
}

#[test]
fn a_long_queue_leases_only_for_its_first_requests_and_the_rest_still_hit() {
    let host = Host::new();
    host.engine().store(with(text(30), |prompt| prompt.load = false));
    let (runtime, mut scheduler) = scheduler_on_a_still_runtime(&host);
    (0..100).for_each(|id| scheduler.arrive(&id.to_string(), Some(text(30))).unwrap());
    assert_eq!(runtime.metrics().num_alive_tasks(), 32);
    runtime.block_on(async {
        while scheduler.matched("99", 0).inspect(|tokens| assert_eq!(*tokens, 24)).is_none() {
            tokio::task::yield_now().await;
        }
    });
}

/// Its lookups run only while the test drives the runtime.
fn scheduler_on_a_still_runtime(host: &Host) -> (tokio::runtime::Runtime, Scheduler) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (manager, handle) = (host.manager.clone(), runtime.handle().clone());
    (runtime, Scheduler::new(manager, handle, Namespace::builder("model"), geometry()).unwrap())
}
