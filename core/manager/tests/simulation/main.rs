//! A seeded simulation of the real manager, with faults and interleaving.
//!
//! One scheduler decides everything: which client takes its next step, when each backend call takes
//! effect, when and how it answers, and when time passes. An oracle that knows no eviction policy
//! checks the promises as it goes. Read `scheduler` first.
//!
//! `KVRACK_TEST_SEEDS=FIRST..END` chooses the seeds.
#![cfg(test)]

mod backend;
mod calls;
mod catalog;
mod clients;
mod faults;
mod medium;
mod oracle;
mod runtime;
mod scheduler;
mod setup;
mod tally;
mod trace;
mod world;

use std::{
    env,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    time::Instant,
};

use tempfile::TempDir;

use self::{
    runtime::Runtime,
    scheduler::Scheduler,
    setup::Setup,
    tally::{Count, Tally},
    world::{Handle, World},
};

const DEFAULT_SEEDS: Range<u64> = 0..48;
/// How often each seed opens a manager on the same backends.
const LIVES: usize = 5;
/// A failure prints this many steps, or all of them if there is only one seed.
const PRINTED_STEPS: usize = 200;
/// The run stops when this many seeds have failed.
const MAX_FAILURES: usize = 10;

fn seeds() -> Range<u64> {
    let Ok(seeds) = env::var("KVRACK_TEST_SEEDS") else { return DEFAULT_SEEDS };
    let range = seeds.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.expect("KVRACK_TEST_SEEDS is a range, such as 0..1000")
}

fn simulate(world: &Handle) {
    // Each clear syncs a file here, which on a real disk would take most of the time.
    let state_dir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
    // What a flush covered is owed only while the disk need not evict, in life after life.
    let disk_may_evict = world.lock().random.bool();
    for _ in 0..LIVES {
        let setup = Setup::draw(&mut world.lock().random, disk_may_evict);
        // Dropping the runtime ends every task where it stands, as a kill does.
        Runtime::new().block_on(Scheduler::live(world, setup, state_dir.path()));
        world.lock().end_life();
    }
}

#[test]
fn the_promises_hold_after_every_step_of_a_simulation_with_faults() {
    runtime::watch_for_panics();
    let (seeds, start) = (seeds(), Instant::now());
    let seed_count = seeds.end.saturating_sub(seeds.start);
    let (mut tally, mut failed, mut digest) = (Tally::default(), Vec::new(), 0);
    for seed in seeds {
        let world = World::new(seed, if seed_count == 1 { usize::MAX } else { PRINTED_STEPS });
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| simulate(&world)));
        let world = world.lock();
        tally.merge(&world.tally);
        digest ^= world.trace.digest();
        if let Some(message) = runtime::take_panic() {
            if failed.is_empty() {
                eprintln!("the last steps of seed {seed}:\n{}", world.trace);
            }
            failed.push(format!("seed {seed}: {message}"));
        } else {
            outcome.unwrap();
        }
        if failed.len() == MAX_FAILURES {
            break;
        }
    }
    let (faults, seconds) = (tally.faults(), start.elapsed().as_secs_f64());
    println!("{tally}{faults} faults in {seconds:.1} s; the digest of all steps is {digest:016x}");
    assert!(failed.is_empty(), "a promise was broken\n{}", failed.join("\n"));
    if seed_count >= DEFAULT_SEEDS.end {
        let unexercised: Vec<_> = Count::ALL.iter().filter(|it| tally.get(**it) == 0).collect();
        assert!(unexercised.is_empty(), "these never happened: {unexercised:?}");
    }
}
