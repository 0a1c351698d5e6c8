//! Random steps against a simple model of what a manager may and must serve.
//!
//! `KVRACK_TEST_SEEDS=FIRST..END` chooses the seeds.

mod expected;
mod life;
mod steps;

use std::{env, ops::Range, thread};

use fastrand::Rng;

use self::{
    expected::Model,
    life::Life,
    steps::{Ending, Prompt, Setup, Step},
};
use crate::rig::{MIB, Rig};

const USUAL_SEEDS: Range<u64> = 0..16;
const LIVES: usize = 5;
const MOST_STEPS: usize = 150;

/// What a seed has done so far, which a failure prints.
struct Log(Vec<String>);

impl Drop for Log {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", self.0.join("\n"));
        }
    }
}

/// Gives the number of chunks that had to load, and did.
fn run(seed: u64) -> usize {
    let (rig, mut random) = (Rig { staging: MIB, ..Rig::new() }, Rng::with_seed(seed));
    let (mut model, mut log) = (Model::default(), Log(vec![format!("seed {seed}")]));
    let mut prompt = Prompt::draw(&mut random);
    for _ in 0..LIVES {
        // Dropping it ends every task where it stands, as a kill does.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        let (setup, ending) = (Setup::draw(&mut random), Ending::draw(&mut random));
        log.0.push(format!("{setup:?}, until {ending:?}"));
        runtime.block_on(async {
            let mut life = Life::begin(&rig, &mut model, &setup).await;
            for _ in 0..random.usize(..MOST_STEPS) {
                let step = Step::draw(&mut random, &mut prompt);
                log.0.push(format!("  {step:?}"));
                life.take(step).await;
            }
            life.end(ending).await;
        });
        drop(runtime);
        if ending == Ending::PowerLoss {
            rig.slow.power_loss();
        }
    }
    model.owed_loads
}

fn seeds() -> Range<u64> {
    let Ok(seeds) = env::var("KVRACK_TEST_SEEDS") else { return USUAL_SEEDS };
    let range = seeds.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.expect("KVRACK_TEST_SEEDS is a range, such as 0..1000")
}

#[test]
fn a_manager_agrees_with_the_model_through_faults_resizes_and_restarts() {
    let owed_loads: usize = seeds().map(run).sum();
    assert!(owed_loads > 0, "the model never required a hit");
}
