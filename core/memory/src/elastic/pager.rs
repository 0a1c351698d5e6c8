//! Makes a region follow an allocator's books, for callers and on a thread of its own.
//!
//! The mapper is never called under the state's lock, so allocating from mapped pages waits for no
//! mapping. Instead one caller at a time has the [`Turn`] to map and unmap.

use std::{
    mem,
    time::{Duration, Instant},
};

use kvrack_backend::{Error, ErrorKind, Result};

use super::{
    books::{Block, Books},
    budget::{Hoarder, Need},
    options::{Geometry, KvOptions},
    region::Region,
    sync::{Condvar, Mutex, MutexGuard},
};

/// The deadline of the calls that are given none.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    Awake,
    /// Waiting for leases and mappings to end. No new ones start.
    Draining,
    /// Allocation has stopped, and the bytes are still there to be saved.
    Paused,
    #[default]
    Asleep,
    /// Mapped, and waiting for the other workers to be.
    Reserved,
}

pub(super) struct Pager {
    pub(super) region: Region,
    pub(super) geometry: Geometry,
    pub(super) options: KvOptions,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) books: Books,
    pub(super) phase: Phase,
    pub(super) leases: usize,
    /// How many pauses have ended, by which one knows that it has.
    pub(super) pauses: u64,
    /// Someone has the turn.
    pub(super) busy: bool,
    /// The thread's orders. A failure withdraws one, so that it does not spin.
    pub(super) top_up: bool,
    pub(super) shed: bool,
    pub(super) closed: bool,
}

pub(super) type Guard<'a> = MutexGuard<'a, State>;

impl State {
    pub(super) fn check_awake(&self) -> Result<()> {
        if self.phase == Phase::Awake { Ok(()) } else { Err(self.refusal()) }
    }

    /// Why the phase does not allow a call.
    pub(super) fn refusal(&self) -> Error {
        let message = match self.phase {
            Phase::Awake => return Error::input("the model is awake already"),
            Phase::Draining | Phase::Paused => "the model is going to sleep; try again later",
            Phase::Asleep => "the model is asleep; wake it first",
            Phase::Reserved => "the model is waking; commit or abort that first",
        };
        Error::new(ErrorKind::Closed, message).with_retryable(true)
    }

    pub(super) fn has_orders(&self) -> bool {
        self.phase == Phase::Awake && (self.top_up || self.shed)
    }
}

/// The right to map and unmap. It takes the state's lock when it drops.
pub(super) struct Turn<'a>(&'a Pager);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.state.lock().busy = false;
        self.0.changed.notify_all();
    }
}

impl Pager {
    /// One that is asleep.
    pub(super) fn new(region: Region, geometry: Geometry, options: KvOptions) -> Self {
        let state = Mutex::new(State { books: Books::new(geometry), ..State::default() });
        Self { region, geometry, options, state, changed: Condvar::default() }
    }

    pub(super) fn wait(&self, most: Duration, done: impl Fn(&State) -> bool) -> Result<Guard<'_>> {
        let (start, mut state) = (Instant::now(), self.state.lock());
        while !done(&state) {
            let Some(left) = most.checked_sub(start.elapsed()) else {
                let message = match state.leases {
                    leases if leases > 0 && state.phase == Phase::Draining => {
                        format!("mapping leases are still held after {most:?}; drop all {leases}")
                    }
                    _ => format!("a mapping has not ended in {most:?}; check the device"),
                };
                return Err(Error::new(ErrorKind::Timeout, message));
            };
            state = self.changed.wait(state, left);
        }
        Ok(state)
    }

    /// Trades the lock of a state that is not busy for the turn.
    pub(super) fn turn(&self, mut state: Guard<'_>) -> Turn<'_> {
        state.busy = true;
        Turn(self)
    }

    /// Blocks out of the mapped pages, if they have the room.
    pub(super) fn take(&self, state: &mut State, count: usize) -> Result<Option<Vec<Block>>> {
        state.check_awake()?;
        let idle = state.books.idle.len();
        let blocks = state.books.take(count);
        // Waking the thread costs more than all the rest, so it is left until a quarter remain.
        let left = state.books.idle.len();
        if left < idle && left <= self.options.map_ahead.div_ceil(4) && self.options.map_ahead > 0 {
            self.order(&mut state.top_up);
        }
        Ok(blocks)
    }

    /// Maps what `count` blocks lack, and takes them.
    pub(super) fn grow(&self, count: usize) -> Result<Vec<Block>> {
        let mut state = self.wait(PATIENCE, |state| !state.busy || state.books.room >= count)?;
        if let Some(blocks) = self.take(&mut state, count)? {
            return Ok(blocks);
        }
        let mut pages = state.books.plan(count)?;
        let turn = self.turn(state);
        // Others may take blocks while this maps.
        loop {
            let mut state = self.map(&turn, &pages, Need::Now)?;
            if let Some(blocks) = self.take(&mut state, count)? {
                return Ok(blocks);
            }
            pages = state.books.plan(count)?;
        }
    }

    /// Has the thread unmap what is past the bound.
    pub(super) fn bound_idle(&self, state: &mut State) {
        if state.books.idle.len() > self.options.max_idle {
            self.order(&mut state.shed);
        }
    }

    pub(super) fn trim(&self) -> Result<()> {
        let mut state = self.wait(PATIENCE, |state| !state.busy)?;
        match state.phase {
            Phase::Asleep => self.unmap_all(state),
            Phase::Reserved => Ok(()),
            _ => {
                state.top_up = false;
                self.shed(state, 0)
            }
        }
    }

    /// For a state that is not busy and has no leases.
    pub(super) fn unmap_all(&self, mut state: Guard<'_>) -> Result<()> {
        if mem::replace(&mut state.phase, Phase::Asleep) != Phase::Asleep {
            state.books = Books::new(self.geometry);
        }
        let _turn = self.turn(state);
        self.region.unmap(0..self.region.size())
    }

    /// The thread's work, until the allocator drops.
    pub(super) fn run(&self) {
        let is_due = |state: &State| state.closed || (state.has_orders() && !state.busy);
        while let Ok(mut state) = self.wait(Duration::MAX, is_due) {
            if state.closed {
                return;
            }
            let outcome = if mem::take(&mut state.shed) {
                self.shed(state, self.options.max_idle)
            } else {
                self.top_up(state)
            };
            if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::Full) {
                tracing::warn!("idle KV pages: {error}");
            }
        }
    }

    fn order(&self, order: &mut bool) {
        if !mem::replace(order, true) {
            self.changed.notify_all();
        }
    }

    /// One page a turn, so that a caller never waits behind more.
    fn top_up(&self, mut state: Guard<'_>) -> Result<()> {
        let is_short = state.books.idle.len() < self.options.map_ahead;
        let Some(&page) = state.books.free.first().filter(|_| is_short) else {
            state.top_up = false;
            self.changed.notify_all();
            return Ok(());
        };
        let turn = self.turn(state);
        self.map(&turn, &[page], Need::Later).map(drop).inspect_err(|_| {
            self.state.lock().top_up = false;
        })
    }

    /// Returns with the lock, so that the pages are still idle.
    fn map(&self, _: &Turn, pages: &[usize], need: Need) -> Result<Guard<'_>> {
        let outcome = self.region.map_pages(&self.geometry.runs(pages), need);
        let mut state = self.state.lock();
        if let Err(error) = outcome {
            state.books.torn.extend(pages);
            return Err(error);
        }
        state.books.note_mapped(pages);
        self.bound_idle(&mut state);
        Ok(state)
    }

    fn shed(&self, mut state: Guard<'_>, keep: usize) -> Result<()> {
        let mut pages = state.books.shed(keep, self.options.min_pages);
        pages.extend(mem::take(&mut state.books.torn));
        let _turn = self.turn(state);
        let outcome = self.region.unmap_pages(&self.geometry.runs(&pages));
        outcome.inspect_err(|_| self.state.lock().books.torn.extend(pages))
    }
}

impl Hoarder for Pager {
    fn give_back(&self) {
        if let Err(error) = self.trim() {
            tracing::warn!("idle KV pages cannot be reclaimed: {error}");
        }
    }
}
