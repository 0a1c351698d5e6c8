//! Sleep and wake.

use std::{thread, time::Duration};

use kvrack_backend::{
    Error,
    ErrorKind::{Closed, Full, Input, Io, Timeout},
    Result,
};
use kvrack_memory::elastic::{Model, Worker, wake};

use crate::rig::*;

pub(crate) fn two_models_take_turns_in_a_budget_that_fits_one<D: Device>() {
    let rig = Rig::<D>::new(2 * AWAKE - 1);
    let (first, second) = (rig.awake_model(), rig.model());
    let old = first.kv().allocate(1).unwrap();
    rig.mark(first.kv(), &old);
    fails(second.wake(), Full, "put a model to sleep");
    assert_eq!((second.is_awake(), second.mapped_pages()), (false, 0));

    first.sleep(LONG).unwrap();
    fails(first.kv().allocate(1), Closed, "asleep");
    fails(first.lease_weights(), Closed, "asleep");
    assert_eq!(rig.used(), 0);
    second.wake().unwrap();
    second.wake().unwrap();
    second.sleep(LONG).unwrap();

    first.wake().unwrap();
    let new = first.kv().allocate(1).unwrap();
    assert!(new[0].index() == old[0].index() && !rig.is_marked(first.kv(), &new));
    fails(first.kv().free(&old), Input, "before a sleep");
}

pub(crate) fn idle_pages_give_way_to_whoever_needs_them<D: Device>() {
    let rig = Rig::<D>::new(2 * AWAKE);
    let (hoarder, other) = (rig.awake_model(), rig.model());
    let hoard = || {
        hoarder.kv().free(&hoarder.kv().allocate(3 * PER_PAGE).unwrap()).unwrap();
        assert_eq!(rig.used(), 2 * AWAKE);
    };
    hoard();
    fails(rig.budget.try_take(1), Full, "has 0 of");
    drop(rig.budget.take(AWAKE).unwrap());
    hoard();
    other.wake().unwrap();
    // Each keeps its `min_pages`.
    fails(other.kv().allocate(PER_PAGE + 1), Full, "has 0 of");
    assert_eq!(hoarder.kv().allocate(PER_PAGE).unwrap().len(), PER_PAGE);
}

pub(crate) fn a_pause_stops_allocation_and_leaves_the_bytes_to_be_saved<D: Device>() {
    let rig = Rig::<D>::new(64);
    let model = rig.awake_model();
    let (kv, blocks) = (model.kv(), model.kv().allocate(2).unwrap());
    rig.mark(kv, &blocks);
    drop(model.pause(LONG).unwrap());
    assert!(model.is_awake());

    let paused = model.pause(LONG).unwrap();
    fails(kv.allocate(1), Closed, "going to sleep");
    fails(model.sleep(LONG), Closed, "going to sleep");
    fails(model.wake(), Closed, "going to sleep");
    let lease = kv.lease(&blocks).unwrap();
    assert!(rig.is_marked(kv, &blocks));
    drop(lease);
    paused.sleep(LONG).unwrap();
    assert_eq!((kv.holds(blocks[0]), rig.used()), (false, 0));
}

pub(crate) fn sleep_waits_for_leases_up_to_its_deadline<D: Device>() {
    let rig = Rig::<D>::new(64);
    let model = rig.awake_model();
    let (kv, blocks) = (model.kv(), model.kv().allocate(2).unwrap());
    rig.mark(kv, &blocks);
    let paused = model.pause(LONG).unwrap();
    let lease = model.lease_weights().unwrap();
    fails(paused.sleep(Duration::ZERO), Timeout, "leases are still held");
    fails(model.sleep(Duration::ZERO), Timeout, "leases are still held");
    assert!(model.is_awake() && kv.holds(blocks[0]));

    thread::scope(|scope| {
        let sleep = scope.spawn(|| model.sleep(LONG));
        while model.is_awake() {
            thread::yield_now();
        }
        fails(kv.lease(&blocks), Closed, "going to sleep");
        assert!(rig.is_marked(kv, &blocks));
        drop(lease);
        sleep.join().unwrap().unwrap();
    });
    assert_eq!(rig.used(), 0);
}

/// A rank whose commit fails.
struct Unreachable<'a>(&'a Model);

impl Worker for Unreachable<'_> {
    fn reserve(&self) -> Result<()> {
        self.0.reserve()
    }

    fn commit(&self) -> Result<()> {
        Err(Error::new(Io, "no answer"))
    }

    fn abort(&self) -> Result<()> {
        self.0.abort()
    }
}

pub(crate) fn a_model_wakes_on_all_its_workers_or_on_none<D: Device>() {
    let rigs = [(); 3].map(|()| Rig::<D>::new(AWAKE));
    let ranks = rigs.each_ref().map(Rig::model);
    let [first, second, third] = &ranks;
    let states = || (ranks.each_ref().map(Model::is_awake), rigs.each_ref().map(Rig::used));
    for (short, rig) in rigs.iter().enumerate() {
        let _taken = rig.budget.take(1).unwrap();
        fails(wake(&[first, second, third]), Full, &format!("worker {short} cannot wake"));
        assert_eq!(ranks.each_ref().map(Model::mapped_pages), [0; 3]);
    }
    fails(wake(&[first, &Unreachable(second), third]), Io, "worker 1 cannot wake: no answer");
    assert_eq!(states(), ([false; 3], [0; 3]));
    fails(first.commit(), Closed, "asleep");
    wake(&[first, second, third]).unwrap();
    fails(wake(&[first, second, third]), Input, "awake already");
    assert_eq!(states(), ([true; 3], [AWAKE; 3]));
}
