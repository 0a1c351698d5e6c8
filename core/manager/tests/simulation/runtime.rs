//! A tokio runtime on which a run repeats, and on which no panic goes unnoticed.

use std::{
    panic,
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

/// The first panic since it was last taken. Tokio catches those of tasks and carries on.
static PANIC: Mutex<Option<String>> = Mutex::new(None);

pub(crate) fn watch_for_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        PANIC.lock().unwrap().get_or_insert_with(|| info.to_string().replace('\n', " "));
        report(info);
    }));
}

pub(crate) fn has_panicked() -> bool {
    PANIC.lock().unwrap().is_some()
}

pub(crate) fn take_panic() -> Option<String> {
    PANIC.lock().unwrap().take()
}

/// One thread and a paused clock.
///
/// Work given to `spawn_blocking` would race with the tasks. So its thread waits until every task
/// is idle, and the tasks then wait until that thread has done all its work and has ended.
pub(crate) struct Runtime {
    tokio: tokio::runtime::Runtime,
    blocking: Arc<BlockingThread>,
}

impl Runtime {
    pub(crate) fn new() -> Self {
        let blocking = Arc::<BlockingThread>::default();
        let [spawned, started, stopped, idle] = [(); 4].map(|()| blocking.clone());
        let tokio = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .max_blocking_threads(1)
            .thread_keep_alive(Duration::ZERO)
            // This is the only hook that runs inside the call to `spawn_blocking`.
            .thread_name_fn(move || {
                spawned.set(Phase::Waiting);
                "blocking".into()
            })
            .on_thread_start(move || started.wait_for(Phase::Running))
            .on_thread_stop(move || stopped.set(Phase::Absent))
            .on_thread_park(move || idle.run())
            .build()
            .unwrap();
        Self { tokio, blocking }
    }

    pub(crate) fn block_on(&self, future: impl Future<Output = ()>) {
        self.tokio.block_on(future);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // Tokio joins the thread, so it must not be left waiting, even for work that a task starts
        // as it is dropped.
        self.blocking.run();
        self.blocking.set(Phase::Free);
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Absent,
    Waiting,
    Running,
    /// The runtime is ending, and nothing waits any more.
    Free,
}

#[derive(Default)]
struct BlockingThread {
    phase: Mutex<Phase>,
    changed: Condvar,
}

impl BlockingThread {
    /// Lets the thread run to its end, if there is one.
    fn run(&self) {
        if *self.phase.lock().unwrap() == Phase::Waiting {
            self.set(Phase::Running);
            self.wait_for(Phase::Absent);
        }
    }

    fn set(&self, phase: Phase) {
        let mut now = self.phase.lock().unwrap();
        if *now != Phase::Free {
            *now = phase;
        }
        self.changed.notify_all();
    }

    fn wait_for(&self, phase: Phase) {
        let is_early = |now: &mut Phase| ![phase, Phase::Free].contains(now);
        drop(self.changed.wait_while(self.phase.lock().unwrap(), is_early).unwrap());
    }
}
