//! One manager from its start to its end: takes each step on it and on the model, and compares.

use std::{collections::VecDeque, time::Duration};

use futures_util::FutureExt;
use kvrack_manager::{Lease, Load, Manager, Slot, Store, TierState, Wait};
use kvrack_mock::{Fault, Mock, Op};
use tokio::time::{Instant, sleep, timeout};

use super::{
    expected::{Edition, Model},
    steps::{Ending, LONGEST_CHUNK, Prompt, Setup, Step},
};
use crate::rig::{MIB, Rig, assert_at_rest, pass, status};

const LEASE_TIME: Duration = Duration::from_secs(60);
/// No step takes this long, unless it waits without a deadline.
const FOR_EVER: Duration = Duration::from_secs(3600);
/// Of loads, and of stores. More could use up the pool.
const MOST_UNFINISHED: usize = 3;

struct Storing {
    edition: Edition,
    store: Store,
    slot: Option<Slot>,
}

struct Loading {
    edition: Edition,
    lease: Lease,
    load: Load,
    loaded: usize,
    /// Until when the lease must hold, unless there has been a fault.
    holds_until: Option<Instant>,
}

pub(super) struct Life<'a> {
    rig: &'a Rig,
    model: &'a mut Model,
    setup: &'a Setup,
    manager: Manager,
    stores: VecDeque<Storing>,
    loads: VecDeque<Loading>,
}

impl<'a> Life<'a> {
    pub(super) async fn begin(rig: &'a Rig, model: &'a mut Model, setup: &'a Setup) -> Self {
        let manager = rig.open(&setup.tiers()).await;
        let (stores, loads) = Default::default();
        let mut life = Self { rig, model, setup, manager, stores, loads };
        life.set_capacity(setup.capacity);
        for prompt in Prompt::all() {
            life.look_up(prompt, false).await;
        }
        life
    }

    pub(super) async fn end(self, ending: Ending) {
        self.model.flush(ending == Ending::Close && self.manager.close().await.is_ok());
    }

    pub(super) async fn take(&mut self, step: Step) {
        timeout(FOR_EVER, self.dispatch(step)).await.expect("the step hangs");
        assert!(status(&self.manager).leases <= self.loads.len() as u64, "a lease has leaked");
    }

    async fn dispatch(&mut self, step: Step) {
        match step {
            Step::Store(prompt, wait) => self.store(prompt, wait).await,
            Step::Load { prompt, borrows } => {
                let loading = self.look_up(prompt, borrows).await;
                self.finish_load(loading).await;
            }
            Step::BeginStore(prompt) => {
                let storing = self.begin_store(prompt, Wait::Never).await;
                self.stores.truncate(MOST_UNFINISHED - 1);
                self.stores.push_back(storing);
            }
            Step::BeginLoad { prompt, chunks } => {
                let mut loading = self.look_up(prompt, false).await;
                self.load(&mut loading, chunks).await;
                self.loads.truncate(MOST_UNFINISHED - 1);
                self.loads.push_back(loading);
            }
            Step::FinishStore => {
                let Some(storing) = self.stores.pop_front() else { return };
                self.finish_store(storing).await;
            }
            Step::FinishLoad => {
                let Some(loading) = self.loads.pop_front() else { return };
                self.finish_load(loading).await;
            }
            Step::Cancel(prompt) => {
                let mut loading = self.look_up(prompt, false).await;
                self.load(&mut loading, 1).now_or_never();
            }
            Step::Flush => self.model.flush(self.manager.flush().await.is_ok()),
            Step::Clear(owner, which) => {
                self.model.clear(&owner.scope(which));
                // One that cannot erase the bytes fails, and holds all the same.
                let cleared = self.manager.clear(owner.scope(which)).await;
                assert!(cleared.is_ok() || self.model.is_faulty, "{cleared:?}");
            }
            Step::Resize { ram, capacity } => self.resize(ram, capacity).await,
            Step::Squeeze(prompt) => {
                let loading = self.look_up(prompt, false).await;
                for capacity in [LONGEST_CHUNK, 4 * MIB] {
                    self.resize(true, capacity).await;
                    self.resize(false, capacity).await;
                }
                self.finish_load(loading).await;
            }
            Step::Pass { millis } => sleep(Duration::from_millis(millis)).await,
            Step::Fail(op, fault) => self.fail(op, fault).await,
            Step::Spoil { prompt, deletes } => {
                let key = *prompt.chain().keys().last().unwrap();
                let spoil = if deletes { Mock::delete } else { Mock::damage };
                if spoil(&self.rig.slow, key) {
                    self.model.suspect(key);
                }
            }
            Step::Heal => self.heal().await,
        }
    }

    async fn store(&mut self, prompt: Prompt, wait: Wait) {
        let storing = self.begin_store(prompt, wait).await;
        let is_whole = self.finish_store(storing).await == prompt.chain().len();
        let may_drop = wait == Wait::Never || self.model.is_faulty || !self.model.has_room();
        if self.setup.write == "always" {
            assert!(is_whole || may_drop, "chunks were dropped");
            if is_whole {
                self.model.accept(&prompt.chain());
            }
        }
    }

    async fn begin_store(&mut self, prompt: Prompt, wait: Wait) -> Storing {
        let edition = self.model.edition(prompt);
        let chunks = 0..edition.chain.len();
        let mut store = self.manager.store(&edition.chain, chunks, edition.len, wait).unwrap();
        Storing { slot: store.next().await, store, edition }
    }

    /// Says how many chunks were accepted.
    async fn finish_store(&mut self, Storing { edition, mut store, mut slot }: Storing) -> usize {
        self.model.offer(&edition);
        while let Some(mut filled) = slot {
            filled.buffer.bytes_mut().unwrap().copy_from_slice(&edition.bytes(filled.index));
            store.commit(filled);
            slot = store.next().await;
        }
        store.finish().await.unwrap()
    }

    async fn look_up(&mut self, prompt: Prompt, borrows: bool) -> Loading {
        let edition = self.model.edition(prompt);
        let lease = self.manager.lookup(&edition.chain).await;
        let (hit, expected) =
            (lease.chunks(), self.model.owed(&edition)..=self.model.allowed(&edition));
        assert!(expected.contains(&hit), "a hit of {hit} chunks, where {expected:?} are right");
        // A record is checked only at its first loan, so later damage would not show.
        let borrows = borrows && self.model.sound(&edition) >= hit;
        let load = if borrows { lease.borrow(0..hit) } else { lease.load(0..hit) };
        let holds_until = (!self.model.is_faulty).then(|| Instant::now() + LEASE_TIME);
        Loading { edition, lease, load, loaded: 0, holds_until }
    }

    async fn load(&mut self, loading: &mut Loading, at_most: usize) {
        let Loading { edition, load, loaded, .. } = loading;
        self.model.touch(edition);
        while *loaded < at_most
            && let Some(chunk) = load.next().await
        {
            assert!(self.model.is_current(edition), "chunk {loaded} came after its clear");
            assert!(chunk.bytes().unwrap() == edition.bytes(*loaded), "chunk {loaded} is wrong");
            *loaded += 1;
        }
    }

    async fn finish_load(&mut self, mut loading: Loading) {
        self.load(&mut loading, usize::MAX).await;
        let Loading { edition, lease, loaded, holds_until, .. } = loading;
        if self.model.is_current(&edition) && Some(Instant::now()) < holds_until {
            let owed = lease.chunks().min(self.model.sound(&edition));
            assert!(loaded >= owed, "only {loaded} of {owed} leased chunks loaded");
            self.model.owed_loads += owed;
        }
    }

    async fn resize(&mut self, ram: bool, capacity: usize) {
        let name = if ram && self.setup.ram.is_some() { "cpu" } else { "slow" };
        let resized = self.manager.resize(name, capacity as u64, Duration::from_secs(2)).await;
        assert!(resized.is_ok() || self.model.is_faulty, "{resized:?}");
        if name == "slow" {
            let is_complete = resized.is_ok_and(|resized| resized.complete);
            self.set_capacity(if is_complete {
                capacity
            } else {
                capacity.min(self.model.capacity())
            });
        }
    }

    /// A tier with a `ttl` owes no more than one with no room.
    fn set_capacity(&mut self, capacity: usize) {
        self.model.set_capacity(if self.setup.ttl.is_some() { 0 } else { capacity });
    }

    async fn fail(&mut self, op: Op, fault: Fault) {
        let spoils =
            matches!((op, fault), (_, Fault::Damage | Fault::ShortRead) | (Op::Get, Fault::Error));
        if spoils {
            // The model does not know which reads are under way.
            pass(1).await;
        }
        self.rig.slow.fail(op, fault);
        self.model.fail(spoils);
        self.loads.iter_mut().for_each(|loading| loading.holds_until = None);
    }

    async fn heal(&mut self) {
        self.rig.slow.heal();
        (self.stores, self.loads) = Default::default();
        pass(100).await;
        self.model.flush(self.manager.flush().await.is_ok());
        self.model.heal();
        assert!(status(&self.manager).tiers.iter().all(|tier| tier.state == TierState::Ready));
        self.manager.verify(|_, _| {}).await.unwrap();
        assert_at_rest(self.rig, &self.manager).await;
    }
}
