//! Leases against eviction, cancellation and the end of a read, under loom.
//!
//! A lease is taken and ended under the manager's one lock, so loom switches threads between
//! calls, in every order that two preemptions can give. The manager itself is the real one.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, atomic::Ordering::AcqRel},
};

use futures_util::FutureExt;
use kvrack_manager::{Lease, Load, Manager, Wait};
use kvrack_mock::Op;
use loom::{
    sync::atomic::AtomicUsize,
    thread::{self, JoinHandle},
};
use tokio::runtime::{Builder, Runtime};

use crate::rig::*;

/// One thread at a time makes a call, and then the manager's tasks run until they wait.
#[derive(Clone)]
struct Turns {
    runtime: Arc<Runtime>,
    taken: Arc<AtomicUsize>,
}

impl Turns {
    fn take<T>(&self, call: impl Future<Output = T>) -> T {
        // The only place at which loom can switch.
        self.taken.fetch_add(1, AcqRel);
        self.runtime.block_on(call.then(|result| pass(1).map(|()| result)))
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: fn(Self, Manager) -> T,
        on: &Manager,
    ) -> JoinHandle<T> {
        let (turns, manager) = (self.clone(), on.clone());
        with_a_stack(move || work(turns, manager))
    }
}

/// The usual one of a loom thread is too small for a runtime.
fn with_a_stack<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(MIB / 8).spawn(work).unwrap()
}

/// Looks the prompt up, and starts or joins its reads.
fn begin_loading(turns: Turns, manager: Manager) -> (Lease, Load) {
    let lease = turns.take(manager.lookup(&chain(0, 2)));
    let mut load = lease.load(0..2);
    turns.take(async { load.next().now_or_never() });
    (lease, load)
}

fn give_up_loading(turns: Turns, manager: Manager) {
    let loading = turns.take(async {
        let lease = manager.lookup(&chain(0, 2)).await;
        let mut load = lease.load(0..2);
        load.next().now_or_never();
        (lease, load)
    });
    turns.take(async { drop(loading) });
}

fn flood(turns: Turns, manager: Manager) {
    for other in 1..=2 {
        turns.take(put_as(&manager, &chain(other, other as usize), PAGE, Wait::Never));
    }
}

/// Gives the length of the hit that was kept.
fn race() -> usize {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (rig, prompt) = (Rig { staging: 16 * PAGE, ..Rig::new() }, chain(0, 2));
    let manager = runtime.block_on(rig.open(&[with(slow(2 * PAGE), "eviction", "lru".into())]));
    let turns = Turns { runtime: Arc::new(runtime), taken: Arc::default() };
    turns.take(put(&manager, &prompt, PAGE));

    let reads = rig.slow.gate(Op::Get);
    let keeper = turns.spawn(begin_loading, &manager);
    let others = [turns.spawn(give_up_loading, &manager), turns.spawn(flood, &manager)];
    turns.take(async { reads.open() });
    others.into_iter().for_each(|thread| thread.join().unwrap());
    let (lease, begun) = keeper.join().unwrap();

    let hit = lease.chunks();
    assert_eq!(turns.take(load(&lease, &prompt, PAGE)), hit);
    turns.take(async { drop((lease, begun)) });
    turns.take(async { assert_eq!(status(&manager).leases, 0) });
    assert_eq!(turns.take(put(&manager, &chain(3, 2), PAGE)), 2);
    turns.take(assert_at_rest(&rig, &manager));
    hit
}

#[test]
fn a_lease_loads_what_it_found_in_every_order_of_a_flood_a_cancel_and_a_read() {
    static HITS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(2);
    explorer.check(|| {
        let hit = with_a_stack(race).join().unwrap();
        HITS.lock().unwrap().insert(hit);
    });
    assert_eq!(*HITS.lock().unwrap(), [0, 1, 2].into());
}
