//! What is saved, when, and which blocks are held for it.

use std::time::Duration;

use kvrack_connector::engine::Pins;

use crate::rig::{CHUNK, Host, geometry, tables, text, with};

fn sorted(mut blocks: Vec<u32>) -> Vec<u32> {
    blocks.sort_unstable();
    blocks
}

/// The blocks of the first chunk, in `tables(50)`.
const FIRST_CHUNK: [u32; 6] = [70, 71, 72, 73, 84, 85];

#[test]
fn a_prompt_that_is_computed_in_pieces_is_saved_in_whole_chunks_once() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(30), 0);
    engine.compute(0..30, &tables(50));
    let mut hits = Vec::new();
    for computed in [7, 8, 15, 30, 30] {
        let due = engine.scheduler.is_due("r", computed);
        engine.scheduler.save("r", computed, &tables(50)).unwrap();
        let blocks = engine.scheduler.take_pins().hold.len();
        assert!(engine.run());
        hits.push((due, blocks, host.engine().hit(text(30))));
    }
    assert_eq!(hits, [(false, 0, 0), (true, 6, 8), (false, 0, 8), (true, 12, 24), (false, 0, 24)]);
}

#[test]
fn a_save_waits_for_the_forward_pass() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(9), 0);
    engine.scheduler.save("r", 9, &tables(50)).unwrap();
    let plan = engine.scheduler.take_plan();
    for worker in &mut engine.workers {
        worker.begin(plan.clone());
        assert!(worker.poll(Duration::from_secs(600)).is_empty());
    }
    engine.compute(0..9, &tables(50));
    assert!(engine.run());

    let mut other = host.engine();
    assert_eq!(other.admit(text(9), 0), 8);
    assert!(other.run());
    other.assert_holds(0..8, &tables(50));
}

#[test]
fn the_plan_of_a_save_does_not_grow_with_the_prompt_before_it() {
    let host = Host::new();
    let plan_bytes = |chunks: usize| {
        let mut scheduler = host.scheduler(geometry());
        let (tokens, tables) = (chunks * CHUNK, [vec![1; chunks * 4], vec![1; chunks * 2]]);
        scheduler.arrive("r", Some(text(tokens as u32))).unwrap();
        scheduler.save("r", tokens - CHUNK, &tables).unwrap();
        scheduler.take_plan();
        scheduler.save("r", tokens, &tables).unwrap();
        scheduler.take_plan().encode().unwrap().len()
    };
    assert!(plan_bytes(4096) < 2 * plan_bytes(2));
}

#[test]
fn a_hit_is_not_saved_again() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(17));
    assert_eq!(engine.admit(text(30), 0), 16);
    assert!(!engine.scheduler.is_due("r", 23));
    assert!(engine.scheduler.is_due("r", 24));
}

#[test]
fn blocks_are_held_until_every_rank_has_saved_them_even_after_an_abort() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.scheduler.arrive("other", None).unwrap();
    engine.admit(text(9), 0);
    engine.scheduler.save("r", 9, &tables(50)).unwrap();
    assert_eq!(sorted(engine.scheduler.take_pins().hold), FIRST_CHUNK);
    engine.step();
    engine.scheduler.finish("r");
    engine.hear(0);
    assert_eq!(engine.scheduler.take_pins(), Pins::default());
    assert!(engine.scheduler.holds_blocks());
    engine.hear(1);
    assert_eq!(sorted(engine.scheduler.take_pins().release), FIRST_CHUNK);
    assert!(!engine.scheduler.holds_blocks());
}

#[test]
fn an_idle_engine_holds_nothing_and_takes_the_blocks_again_before_it_allocates() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(9), 0);
    engine.scheduler.save("r", 9, &tables(50)).unwrap();
    engine.scheduler.take_pins();
    engine.step();
    engine.scheduler.finish("r");
    assert_eq!(sorted(engine.scheduler.take_pins().release), FIRST_CHUNK);
    assert!(!engine.scheduler.holds_blocks());

    engine.scheduler.arrive("next", None).unwrap();
    assert_eq!(sorted(engine.scheduler.take_pins().hold), FIRST_CHUNK);
    engine.scheduler.finish("next");
    engine.scheduler.take_pins();
    assert!(engine.run());
    assert_eq!(engine.scheduler.take_pins(), Pins::default());
}

#[test]
fn a_failed_save_is_tried_again_with_the_next_chunk_and_no_sooner() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(30), 0);
    engine.scheduler.save("r", 8, &tables(200)).unwrap();
    engine.step();
    assert!(engine.hear(0)[0].error.as_ref().unwrap().to_string().contains("past the end"));
    engine.hear(1);
    assert!(!engine.scheduler.is_due("r", 15));
    engine.scheduler.save("r", 16, &tables(50)).unwrap();
    assert!(engine.run());
    assert_eq!(host.engine().hit(text(30)), 16);
}

#[test]
fn a_request_that_is_not_to_be_stored_is_still_served() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.store(text(9));
    assert_eq!(engine.admit(with(text(30), |prompt| prompt.store = false), 0), 8);
    assert!(!engine.scheduler.is_due("r", 30));
    engine.scheduler.save("r", 30, &tables(50)).unwrap();
    assert!(engine.run());
    assert_eq!(engine.hit(text(30)), 8);
    assert!(engine.workers[0].poll(Duration::from_secs(600)).is_empty());
}

#[test]
fn a_suspended_worker_stores_nothing_until_it_is_resumed() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(30), 0);
    engine.workers.iter_mut().for_each(|worker| worker.set_suspended(true));
    engine.scheduler.save("r", 16, &tables(50)).unwrap();
    assert!(!engine.run());
    assert_eq!(engine.hit(text(30)), 0);

    engine.workers.iter_mut().for_each(|worker| worker.set_suspended(false));
    engine.scheduler.save("r", 30, &tables(50)).unwrap();
    assert!(engine.run());
    assert_eq!(engine.hit(text(30)), 24);
}

#[test]
fn blocks_that_are_released_before_their_reports_are_released_once() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(30), 0);
    engine.scheduler.save("r", 30, &tables(50)).unwrap();
    let mut held = engine.scheduler.take_pins().hold;
    engine.step();
    engine.workers.iter_mut().for_each(|worker| worker.settle(Duration::from_secs(600)).unwrap());

    engine.scheduler.release_saves();
    let mut released = engine.scheduler.take_pins().release;
    held.sort_unstable();
    released.sort_unstable();
    assert!(!held.is_empty() && released == held && !engine.scheduler.holds_blocks());
    assert_eq!((engine.hear(0).len(), engine.hear(1).len()), (1, 1));
    assert!(engine.scheduler.take_pins().release.is_empty());
}

#[test]
fn a_save_that_no_plan_has_carried_goes_when_its_blocks_are_released() {
    let host = Host::new();
    let mut engine = host.engine();
    engine.admit(text(9), 0);
    engine.scheduler.save("r", 9, &tables(50)).unwrap();
    engine.scheduler.release_saves();
    assert_eq!(sorted(engine.scheduler.take_pins().release), FIRST_CHUNK);
    assert!(engine.scheduler.take_plan().is_empty() && !engine.scheduler.holds_blocks());
}
