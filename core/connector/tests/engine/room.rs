//! Saves that are larger than the staging area, with no RAM tier.
//!
//! The runtime runs only while a test drives it, and its clock is paused. So a sleep in it ends
//! once every other task has gone as far as it can.

use std::time::Duration;

use kvrack_connector::engine::{Geometry, Prompt, Ranks, Scheduler, Worker};
use kvrack_mock::Op;

use crate::rig::{Host, full, matched, one_layer};

const CHUNK_TOKENS: usize = 256;
/// Over all ranks. The staging area holds 16.
const CHUNK_BYTES: usize = 256 << 10;
const BLOCKS: usize = 80;
const MOMENT: Duration = Duration::from_millis(1);

struct Engine {
    scheduler: Scheduler,
    workers: Vec<Worker>,
    host: Host,
}

impl Engine {
    fn paused(ranks: usize) -> Self {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        Self::on(Host::on(runtime.enable_all().start_paused(true).build().unwrap()), ranks)
    }

    fn on(host: Host, ranks: usize) -> Self {
        let geometry = Geometry::new(&full(&[CHUNK_TOKENS]), Ranks::new(ranks, 1), None).unwrap();
        let worker = |rank| host.worker(rank, vec![one_layer(BLOCKS, CHUNK_BYTES / ranks)]);
        let workers = (0..ranks).map(worker).collect();
        Self { scheduler: host.scheduler(geometry), workers, host }
    }

    /// One step, which saves prompts of these many chunks. A prompt is its id, again and again.
    fn step(&mut self, prompts: &[(u32, usize)]) {
        for &(id, chunks) in prompts {
            let (name, tokens) = (id.to_string(), chunks * CHUNK_TOKENS);
            let prompt = Prompt::new(vec![id; tokens + 1]);
            self.scheduler.arrive(&name, Some(prompt)).unwrap();
            self.scheduler.save(&name, tokens, &[(1..).take(chunks).collect()]).unwrap();
        }
        let plan = self.scheduler.take_plan();
        for worker in &mut self.workers {
            worker.begin(plan.clone());
            worker.computed();
        }
    }

    /// Lets `time` pass, and says of each job that has ended on a rank whether it is complete.
    fn after(&mut self, time: Duration) -> Vec<bool> {
        self.host.runtime.block_on(async { tokio::time::sleep(time).await });
        let finished = self.workers.iter_mut().flat_map(|worker| worker.poll(Duration::ZERO));
        let reports: Vec<_> = finished.map(|finished| finished.report).collect();
        reports.iter().for_each(|report| drop(self.scheduler.reported(*report)));
        reports.iter().map(|report| report.complete).collect()
    }
}

#[test]
fn every_chunk_of_a_step_of_8192_tokens_reaches_a_tier_that_is_slower_than_the_engine() {
    for ranks in [1, 4] {
        for prompts in [&[(1, 32)][..], &[(1, 20), (2, 12)]] {
            let mut engine = Engine::paused(ranks);
            let gate = engine.host.mock.gate(Op::Put);
            engine.step(prompts);
            let early = engine.after(MOMENT);
            assert!(engine.scheduler.holds_blocks());
            gate.open();
            assert_eq!([early, engine.after(MOMENT)].concat(), vec![true; ranks * prompts.len()]);
            engine.host.runtime.block_on(engine.host.manager.flush()).unwrap();
            assert_eq!(engine.host.mock.keys().len(), 32 * ranks);
        }
    }
}

#[test]
fn a_save_stops_waiting_when_later_steps_hold_over_an_eighth_of_the_blocks() {
    let mut engine = Engine::paused(1);
    let _gate = engine.host.mock.gate(Op::Put);
    engine.step(&[(1, 32)]);
    engine.step(&[(2, BLOCKS / 8)]);
    assert!(engine.after(MOMENT).is_empty());
    engine.step(&[(3, 1)]);
    assert_eq!(engine.after(MOMENT), [false]);
}

#[test]
fn the_blocks_of_a_step_come_back_from_a_hung_tier_after_ten_seconds() {
    let mut engine = Engine::paused(4);
    let _gate = engine.host.mock.gate(Op::Put);
    engine.step(&[(1, 20), (2, 12)]);
    assert!(!engine.after(Duration::from_secs(9)).contains(&false));
    assert!(engine.scheduler.holds_blocks());
    assert!(engine.after(Duration::from_secs(1) + 2 * MOMENT).contains(&false));
    assert!(!engine.scheduler.holds_blocks());
}

#[test]
fn settling_ends_the_wait_and_keeps_what_has_room() {
    let mut engine = Engine::on(Host::new(), 1);
    let gate = engine.host.mock.gate(Op::Put);
    engine.step(&[(1, 32)]);
    // This is shorter than the save would wait, and it counts nothing if it is cut short.
    engine.workers[0].settle(Duration::from_secs(9)).unwrap();
    assert!(!engine.workers[0].poll(Duration::ZERO)[0].report.complete);
    assert!(engine.host.runtime.block_on(engine.host.manager.status()).unwrap().dropped_chunks > 0);
    gate.open();
    engine.scheduler.arrive("r", Some(Prompt::new(vec![1; 8193]))).unwrap();
    assert!(matched(&mut engine.scheduler, "r", 0) > 0);
}
