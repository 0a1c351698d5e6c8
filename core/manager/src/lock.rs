//! The one lock around the manager's state. It tells the state the time, measures each hold, and
//! notices a panic under it.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::MutexGuard,
    thread,
    time::Duration,
};

use kvrack_index::Time;
use kvrack_lock::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::Instant;

use crate::{clock::Clock, state::State};

pub(crate) struct StateLock {
    state: Mutex<State>,
    opened: Instant,
    /// How long the managers that this one has replaced were open. Policies do not see it.
    earlier_uptime: Duration,
    policy_clock: Option<Box<dyn Clock>>,
    /// Whether holds are measured in the thread's CPU time, which costs two system calls each.
    in_cpu_time: bool,
}

pub(crate) struct StateGuard<'a> {
    state: MutexGuard<'a, State>,
    /// It comes after `state`, so it is dropped once the lock is free.
    warnings: Warnings,
    lock: &'a StateLock,
    start: Duration,
    was_panicking: bool,
}

/// They are logged outside the lock, since a subscriber may wait for its output.
struct Warnings(Vec<String>);

impl StateLock {
    pub(crate) fn new(
        state: State,
        policy_clock: Option<Box<dyn Clock>>,
        in_cpu_time: bool,
    ) -> Self {
        let (opened, earlier_uptime) = (Instant::now(), Duration::ZERO);
        Self { state: Mutex::new(state), opened, earlier_uptime, policy_clock, in_cpu_time }
    }

    /// Goes on with the clock of a manager that was open for this long.
    pub(crate) fn after(self, earlier_uptime: Duration) -> Self {
        Self { earlier_uptime, ..self }
    }

    pub(crate) fn lock(&self) -> StateGuard<'_> {
        let (state, was_panicking) = (self.state.lock(), thread::panicking());
        let (real, warnings) = (self.opened.elapsed(), Warnings(Vec::new()));
        let start = if self.in_cpu_time { cpu_time() } else { real };
        let mut guard = StateGuard { state, warnings, lock: self, start, was_panicking };
        let policy = self.policy_clock.as_ref().map_or(real, |clock| clock.now());
        guard.index.advance(Time { real: self.earlier_uptime + real, policy });
        guard
    }
}

impl Drop for StateGuard<'_> {
    fn drop(&mut self) {
        if thread::panicking() && !self.was_panicking {
            self.state.fail();
        }
        let end = if self.lock.in_cpu_time { cpu_time() } else { self.lock.opened.elapsed() };
        self.state.lock_holds.add(end.saturating_sub(self.start));
        self.warnings.0 = mem::take(&mut self.state.warnings);
    }
}

impl Drop for Warnings {
    fn drop(&mut self) {
        self.0.iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}

impl Deref for StateGuard<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for StateGuard<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
