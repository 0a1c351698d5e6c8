//! One thread that wakes event loops at an interval.

use std::{
    collections::BTreeMap,
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
    process,
    sync::{Arc, Condvar, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use kvrack_lock::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const LEAST_INTERVAL: Duration = Duration::from_millis(1);

/// The notifier, its thread, and the process that has that thread, as a forked child has not.
type Running = (PeriodicEventNotifier, JoinHandle<()>, u32);

static RUNNING: Mutex<Option<Running>> = Mutex::new(None);

/// A handle to the process's one notifier, which signals the registered descriptors at an interval
/// and sleeps while there are none. After [`shutdown`](Self::shutdown) a handle does nothing.
#[derive(Clone, Debug)]
pub struct PeriodicEventNotifier(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    /// Copies, so that a number that was closed and given to another file is never written.
    descriptors: BTreeMap<RawFd, OwnedFd>,
    interval: Duration,
    /// When they were last signalled.
    last: Option<Instant>,
    stopped: bool,
}

impl PeriodicEventNotifier {
    /// Starts the notifier, unless it runs already. It writes a 64-bit 1 if the descriptors are
    /// eventfds, and otherwise one byte, as for a pipe.
    pub fn create(interval: Duration, use_eventfd: bool) -> io::Result<Self> {
        with_running(|running| {
            if let Some((notifier, ..)) = running {
                return Ok(notifier.clone());
            }
            let interval = interval.max(LEAST_INTERVAL);
            let state =
                State { descriptors: BTreeMap::new(), interval, last: None, stopped: false };
            let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
            let notifier = Self(shared.clone());
            let thread = thread::Builder::new().name("kvrack-notifier".into());
            let signal = if use_eventfd { 1_u64.to_ne_bytes().to_vec() } else { vec![1] };
            *running =
                Some((notifier.clone(), thread.spawn(move || shared.run(&signal))?, process::id()));
            Ok(notifier)
        })
    }

    /// The notifier, if it runs.
    pub fn get() -> Option<Self> {
        with_running(|running| running.as_ref().map(|(notifier, ..)| notifier.clone()))
    }

    /// Stops the notifier, if it runs, and waits for its thread.
    pub fn shutdown() {
        if let Some((notifier, thread, _)) = with_running(Option::take) {
            notifier.change(|state| {
                state.descriptors.clear();
                state.stopped = true;
            });
            let _ = thread.join();
        }
    }

    /// Signals `fd` from now on: at once if it is the first. It is kept open until it is
    /// unregistered, and is passed over while it is full or has no reader.
    pub fn register_fd(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        let copy = fd.try_clone_to_owned()?;
        self.change(|state| {
            state.last.take_if(|_| state.descriptors.is_empty());
            state.descriptors.insert(fd.as_raw_fd(), copy);
        });
        Ok(())
    }

    /// No write to `fd` follows this. One that is not registered is ignored.
    pub fn unregister_fd(&self, fd: RawFd) {
        self.change(|state| drop(state.descriptors.remove(&fd)));
    }

    /// Changes the interval, to a millisecond at least, for the wait that is under way too.
    pub fn set_interval(&self, interval: Duration) {
        self.change(|state| state.interval = interval.max(LEAST_INTERVAL));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        if !state.stopped {
            change(&mut state);
            self.0.changed.notify_one();
        }
    }
}

fn with_running<T>(work: impl FnOnce(&mut Option<Running>) -> T) -> T {
    let mut running = RUNNING.lock();
    std::mem::forget(running.take_if(|(.., owner)| *owner != process::id()));
    work(&mut running)
}

impl Shared {
    fn run(&self, signal: &[u8]) {
        let mut state = self.state.lock();
        while !state.stopped {
            let left = state.last.map(|last| state.interval.saturating_sub(last.elapsed()));
            if state.descriptors.is_empty() {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            } else if let Some(left) = left.filter(|left| !left.is_zero()) {
                state = self
                    .changed
                    .wait_timeout(state, left)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            } else {
                state.descriptors.values().for_each(|fd| write_if_ready(fd, signal));
                state.last = Some(Instant::now());
            }
        }
    }
}

/// Whether the descriptor blocks is its owner's choice, so it is asked first.
fn write_if_ready(fd: &OwnedFd, signal: &[u8]) {
    let mut asked = [PollFd::new(fd, PollFlags::OUT)];
    if poll(&mut asked, Some(&Timespec::default())).is_ok() && asked[0].revents() == PollFlags::OUT
    {
        let _ = rustix::io::write(fd, signal);
    }
}
