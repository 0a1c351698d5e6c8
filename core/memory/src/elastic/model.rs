//! A model's weights and KV on one device, and putting them to sleep.

use std::{mem, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};

use super::{
    allocator::PageAllocator,
    budget::PageBudget,
    lease::MappingLease,
    mapper::Mapper,
    options::KvOptions,
    pager::{Guard, PATIENCE, Pager, Phase, State},
    wake::{Worker, wake},
};

/// A model's memory on one device. Asleep it has only addresses, and it wakes into the same ones.
///
/// Sleep discards the weights and the KV. Load the weights after each wake.
pub struct Model {
    kv: PageAllocator,
    weights_size: usize,
}

impl Model {
    /// Reserves addresses for `weights_size` bytes and the KV. The model starts asleep.
    pub fn new(
        mapper: Arc<dyn Mapper>,
        budget: &PageBudget,
        weights_size: usize,
        kv: &KvOptions,
    ) -> Result<Self> {
        Ok(Self { kv: PageAllocator::asleep(mapper, budget, weights_size, kv)?, weights_size })
    }

    /// The allocator of its KV.
    pub fn kv(&self) -> &PageAllocator {
        &self.kv
    }

    /// Where the weights start, which never changes.
    pub fn weights_address(&self) -> usize {
        self.kv.address_of(self.kv.pager.geometry.weights().start)
    }

    /// The bytes of the weights.
    pub fn weights_size(&self) -> usize {
        self.weights_size
    }

    /// Keeps the weights mapped. It is allowed from [`Worker::reserve`] on, for loading them.
    pub fn lease_weights(&self) -> Result<MappingLease> {
        self.kv.lease(&[])
    }

    /// Whether it can allocate.
    pub fn is_awake(&self) -> bool {
        self.kv.pager.state.lock().phase == Phase::Awake
    }

    /// The pages of the budget that it holds.
    pub fn mapped_pages(&self) -> usize {
        self.kv.pager.region.mapped_pages()
    }

    /// Wakes a model that has only this worker, unless it is awake.
    pub fn wake(&self) -> Result<()> {
        wake(&[self]).or_else(|error| if self.is_awake() { Ok(()) } else { Err(error) })
    }

    /// [`pause`](Self::pause) and [`Paused::sleep`] in one, with nothing saved. On a sleeping model
    /// it unmaps what an earlier call failed to.
    pub fn sleep(&self, timeout: Duration) -> Result<()> {
        self.sleep_from(&[Phase::Awake], timeout)
    }

    /// The first half of sleep: stops allocation, and waits for mappings and leases to end. If
    /// they outlast `timeout` the model stays awake.
    pub fn pause(&self, timeout: Duration) -> Result<Paused> {
        let paused = self.start_pause()?;
        paused.wait(timeout).map(|()| paused)
    }

    /// [`pause`](Self::pause) without its [wait](Paused::wait), for a caller that may cancel that.
    pub fn start_pause(&self) -> Result<Paused> {
        let state = self.kv.pager.state.lock();
        state.check_awake()?;
        Ok(self.pause_from(state))
    }

    fn pause_from(&self, mut state: Guard<'_>) -> Paused {
        let before = mem::replace(&mut state.phase, Phase::Draining);
        Paused { pager: self.kv.pager.clone(), number: state.pauses, before }
    }

    fn sleep_from(&self, phases: &[Phase], timeout: Duration) -> Result<()> {
        let pager = &self.kv.pager;
        let mut state = pager.state.lock();
        if state.phase == Phase::Asleep {
            drop(state);
            state = pager.wait(timeout, |state| !state.busy || state.phase != Phase::Asleep)?;
        }
        match state.phase {
            Phase::Asleep => pager.unmap_all(state),
            phase if phases.contains(&phase) => self.pause_from(state).sleep(timeout),
            _ => Err(state.refusal()),
        }
    }
}

impl Worker for Model {
    fn reserve(&self) -> Result<()> {
        self.kv.reserve()
    }

    fn commit(&self) -> Result<()> {
        self.kv.commit()
    }

    fn abort(&self) -> Result<()> {
        self.sleep_from(&[Phase::Reserved, Phase::Awake], PATIENCE)
    }
}

/// A model that allocates nothing and still has its bytes: the time to lease and save its blocks.
/// Dropping this leaves the model awake.
#[must_use = "the model is awake again when this drops"]
pub struct Paused {
    pager: Arc<Pager>,
    number: u64,
    /// The phase to go back to.
    before: Phase,
}

impl Paused {
    /// Waits for mappings and leases to end. After a timeout the model is awake.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.drain(timeout)?.phase = Phase::Paused;
        Ok(())
    }

    /// Waits for leases to end, makes every block void, and unmaps everything.
    ///
    /// After a timeout the model is awake and whole. After any other error it is asleep, and holds
    /// the pages that the mapper failed on until a later sleep, trim or shortage unmaps them.
    pub fn sleep(&self, timeout: Duration) -> Result<()> {
        let mut state = self.drain(timeout)?;
        state.pauses += 1;
        self.pager.unmap_all(state)
    }

    /// Leaves the model awake and whole, and fails a wait or a sleep on another thread. It does
    /// nothing once the unmapping has begun.
    pub fn cancel(&self) {
        let mut state = self.pager.state.lock();
        if state.pauses == self.number {
            (state.phase, state.pauses) = (self.before, self.number + 1);
            self.pager.changed.notify_all();
        }
    }

    fn drain(&self, timeout: Duration) -> Result<Guard<'_>> {
        let has_ended = |state: &State| state.pauses != self.number;
        let mut state = self.pager.state.lock();
        if !has_ended(&state) {
            state.phase = Phase::Draining;
        }
        drop(state);
        let is_drained = |state: &State| !state.busy && state.leases == 0;
        let state = self.pager.wait(timeout, |state| has_ended(state) || is_drained(state));
        let state = state.map_err(|error| {
            self.cancel();
            error.context("the model cannot sleep")
        })?;
        if has_ended(&state) {
            return Err(Error::new(ErrorKind::Closed, "this pause has ended; pause again"));
        }
        Ok(state)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.cancel();
    }
}
