//! What each process has one of, and what keeps a forked child away from its parent's.
//!
//! A child has none of its parent's threads, and any lock may have been taken at the fork. So it
//! never uses or drops what it inherited, and starts a runtime of its own.

use std::{mem, process, sync::OnceLock, time::Duration};

use kvrack::Manager;
use pyo3::prelude::*;
use tokio::{
    runtime::Runtime,
    sync::{oneshot, watch},
    time::timeout,
};

use crate::{
    error::{ClosedError, OrRaise},
    logs::Logs,
};

/// How often a long call looks for Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the interpreter's exit waits for stores that were left open.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The first of a list with an entry for each ancestor that used kvrack, and last this process.
static FIRST: OnceLock<&'static Process> = OnceLock::new();

/// It is never dropped, so that nothing waits for its threads.
pub(crate) struct Process {
    id: u32,
    child: OnceLock<&'static Process>,
    /// Has a receiver for each store that is not closed yet.
    exiting: watch::Sender<bool>,
    pub(crate) runtime: Runtime,
    logs: Logs,
}

impl Process {
    /// This process's, which starts with the first call.
    pub(crate) fn current(py: Python<'_>) -> PyResult<&'static Self> {
        if let Some(process) = Self::started() {
            return Ok(process);
        }
        let logs = Logs::start(py, || Some(&Self::started()?.logs))?;
        // Hooks run last to first, so what closing logs is still forwarded.
        py.import("atexit")?.call_method1("register", (wrap_pyfunction!(close_stores, py)?,))?;
        // Python code has run, so another thread may have come first. From here on the GIL is
        // held, which also keeps a fork out.
        if let Some(process) = Self::started() {
            return Ok(process);
        }
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let threads = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, 8);
        let runtime = builder.worker_threads(threads).thread_name("kvrack").enable_all().build();
        let runtime = runtime
            .map_err(|error| kvrack::Error::from(error).context("starting kvrack's threads"))
            .or_raise()?;
        let (id, exiting) = (process::id(), watch::Sender::new(false));
        let process = Self { id, child: OnceLock::new(), exiting, runtime, logs };
        let place = Self::last().map_or(&FIRST, |parent| &parent.child);
        Ok(place.get_or_init(|| Box::leak(Box::new(process))))
    }

    pub(crate) fn started() -> Option<&'static Self> {
        Self::last().filter(|last| last.id == process::id())
    }

    fn last() -> Option<&'static Self> {
        std::iter::successors(FIRST.get(), |process| process.child.get()).last().copied()
    }

    /// Runs `work` on this thread without the GIL. Ctrl-C drops it and raises.
    pub(crate) fn wait<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Future<Output = kvrack::Result<T>> + Send,
    ) -> PyResult<T> {
        let mut work = Box::pin(work);
        loop {
            let step = async { timeout(SIGNAL_INTERVAL, &mut work).await };
            if let Ok(result) = py.detach(|| self.runtime.block_on(step)) {
                return result.or_raise();
            }
            if let Err(signal) = py.check_signals() {
                py.detach(|| self.drop_within(work));
                return Err(signal);
            }
        }
    }

    /// Closes `manager` when the result is dropped or the interpreter exits, whichever is first.
    pub(crate) fn close_later(&self, manager: Manager) -> oneshot::Sender<()> {
        let (keeper, dropped) = oneshot::channel();
        let mut exiting = self.exiting.subscribe();
        self.runtime.spawn(async move {
            tokio::select! {
                // Whoever sends has closed it, and has heard how that went.
                closed = dropped => if closed.is_ok() { return },
                _ = async { exiting.wait_for(|exiting| *exiting).await.is_ok() } => {}
            }
            if let Err(error) = manager.close().await {
                tracing::warn!("closing a store that was left open: {error}");
            }
        });
        keeper
    }

    /// A drop may spawn a task.
    pub(crate) fn drop_within<T>(&self, value: T) {
        let _context = self.runtime.enter();
        drop(value);
    }
}

#[pyfunction]
fn close_stores(py: Python<'_>) -> PyResult<()> {
    let Some(process) = Process::started() else { return Ok(()) };
    process.exiting.send_replace(true);
    process.wait(py, async {
        if timeout(EXIT_TIMEOUT, process.exiting.closed()).await.is_err() {
            tracing::warn!("exiting before a store has closed; close it to wait for its writes");
        }
        Ok(())
    })
}

/// A value of the process that made it. In a forked child it is an error to use, and never dropped.
pub(crate) struct Local<T> {
    process: &'static Process,
    /// There until the drop.
    value: Option<T>,
}

impl<T> Local<T> {
    pub(crate) fn new(process: &'static Process, value: T) -> Self {
        Self { process, value: Some(value) }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        let owner = self.process.id;
        self.value.as_ref().filter(|_| owner == process::id()).ok_or_else(|| {
            ClosedError::new_err(format!(
                "this belongs to process {owner}, and cannot be used after a fork; \
                 open, connect or make it again in this process"
            ))
        })
    }

    pub(crate) fn process(&self) -> &'static Process {
        self.process
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        match self.process.id == process::id() {
            true => self.process.drop_within(self.value.take()),
            false => mem::forget(self.value.take()),
        }
    }
}
