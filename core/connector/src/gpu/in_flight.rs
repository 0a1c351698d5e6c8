//! The copies of one store or load that are queued or running, in order.
//!
//! A copy is given to the device only once the engine's earlier work has ended. Until then it can
//! be called off, so nothing here ever has to wait for an engine whose stream is stalled.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_cuda::{CopyStream, Task};
use kvrack_lock::Mutex;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::oneshot,
    task::block_in_place,
    time::{Instant, timeout, timeout_at},
};

use super::{
    OnDevice,
    device::{Job, thread_lost},
    error::failed,
};
use crate::memory::Owners;

/// Enough to keep the streams busy while the future waits its turn on the runtime.
const DEPTH: usize = 4;
/// How long the copies that have started get to end. A sound device needs milliseconds.
const STOP_TIME: Duration = Duration::from_secs(5);

/// A copy, as its store or load sees it.
struct Pending<T> {
    job: Arc<Job>,
    due: Instant,
    outcome: oneshot::Receiver<Result<(T, Owners)>>,
    /// Closes with `outcome`. A thread can wait for this one under a deadline.
    ended: mpsc::Receiver<()>,
}

/// `T` owns a chunk's buffer. A copy keeps that, and the owners of the engine's memory, until it is
/// known to have ended. Dropping this blocks until then, for a few seconds at most.
pub(super) struct InFlight<'a, T> {
    memory: &'a OnDevice,
    owners: &'a Owners,
    deadline: Duration,
    copies: VecDeque<Pending<T>>,
}

impl<'a, T: Send + 'static> InFlight<'a, T> {
    pub(super) fn new(memory: &'a OnDevice, owners: &'a Owners, deadline: Duration) -> Self {
        Self { memory, owners, deadline, copies: VecDeque::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.copies.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.copies.len() < DEPTH
    }

    /// # Safety
    ///
    /// From the memory's events on, what [`CopyStream::run`] asks holds while its owners live.
    pub(super) unsafe fn start(&mut self, task: Task, buffer: T) -> Result<()> {
        let OnDevice { gpu, after, .. } = self.memory;
        let (direction, ordinal) = (task.direction, gpu.device.ordinal());
        let ((sender, outcome), (running, ended)) = (oneshot::channel(), mpsc::channel());
        let held = (buffer, self.owners.clone());
        let work = move |stream: kvrack_cuda::Result<&mut CopyStream>| {
            // SAFETY: the caller's promise, since the events have passed and the owners go along.
            let copied = stream.and_then(|stream| unsafe { stream.run(&task, held) });
            drop(sender.send(copied.map_err(failed(ordinal))));
            drop(running);
        };
        let after = after.iter().map(|(_, event)| event.clone()).collect();
        let job = Arc::new(Job { after, work: Mutex::new(Some(Box::new(work))) });
        gpu.submit(direction, job.clone())?;
        self.copies.push_back(Pending { job, due: Instant::now() + self.deadline, outcome, ended });
        Ok(())
    }

    /// Waits for the oldest copy, if there is one, and gives its buffer back. Dropping the future
    /// loses nothing.
    pub(super) async fn oldest(&mut self) -> Result<Option<T>> {
        let Some(Pending { due, outcome, .. }) = self.copies.front_mut() else { return Ok(None) };
        let Ok(outcome) = timeout_at(*due, outcome).await else {
            return Err(self.timed_out(format!(
                "a copy was called off after {:?}, since the work ahead of it has not ended; look \
                 for a kernel that hangs on the engine's stream",
                self.deadline
            )));
        };
        self.copies.pop_front();
        outcome.map_err(|_| thread_lost())?.map(|(buffer, _)| Some(buffer))
    }

    /// Does what the drop would, without blocking. It fails if a copy is still running.
    pub(super) async fn stop(mut self) -> Result<()> {
        self.call_off();
        let limit = self.stop_time();
        let ended = async {
            while let Some(copy) = self.copies.front_mut() {
                drop((&mut copy.outcome).await);
                self.copies.pop_front();
            }
        };
        let ended = timeout(limit, ended).await;
        self.copies.clear();
        ended.map_err(|_| self.still_running())
    }
}

impl<T> InFlight<'_, T> {
    /// Those that have not started never will.
    fn call_off(&self) {
        self.copies.iter().for_each(|copy| drop(copy.job.take()));
    }

    fn stop_time(&self) -> Duration {
        self.deadline.min(STOP_TIME)
    }

    fn still_running(&self) -> Error {
        self.timed_out(
            "a copy has started and does not end, so it may yet touch its blocks; do not use them \
             again, restart the process, and look for an Xid in dmesg",
        )
    }

    fn timed_out(&self, message: impl Into<String>) -> Error {
        let ordinal = self.memory.gpu.device.ordinal();
        Error::new(ErrorKind::Timeout, message.into())
            .context(format_args!("CUDA device {ordinal}"))
    }
}

impl<T> Drop for InFlight<'_, T> {
    fn drop(&mut self) {
        if self.copies.is_empty() {
            return;
        }
        self.call_off();
        let due = std::time::Instant::now() + self.stop_time();
        let have_ended = || {
            self.copies.iter().all(|copy| {
                let left = due.saturating_duration_since(std::time::Instant::now());
                copy.ended.recv_timeout(left) == Err(mpsc::RecvTimeoutError::Disconnected)
            })
        };
        // The worker's other tasks move to another thread meanwhile.
        let has_workers = |it: Handle| it.runtime_flavor() == RuntimeFlavor::MultiThread;
        if Handle::try_current().is_ok_and(has_workers) {
            // It panics within a `LocalSet`, and no panic may cut the wait short.
            let _ = catch_unwind(AssertUnwindSafe(|| block_in_place(have_ended)));
        }
        if !have_ended() {
            tracing::error!("{}", self.still_running());
        }
    }
}
