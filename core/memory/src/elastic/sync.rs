//! The locks and threads of this module, which loom replaces.

use std::{
    io,
    sync::{self, PoisonError},
    thread,
    time::Duration,
};
pub(super) use std::{sync::MutexGuard, thread::JoinHandle};

pub(super) use kvrack_lock::Mutex;

#[derive(Default)]
pub(super) struct Condvar(sync::Condvar);

impl Condvar {
    pub(super) fn wait<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        most: Duration,
    ) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, most).unwrap_or_else(PoisonError::into_inner).0
    }

    pub(super) fn notify_all(&self) {
        self.0.notify_all();
    }
}

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("kvrack-pages".into()).spawn(work)
}
