//! The copies of one store or load that are queued or running, in order.
//!
//! A copy is given to the device only once the engine's earlier work has ended. Until then it can
//! be called off, so nothing here ever has to wait for an engine whose stream is stalled.
//!
//! To wake a thread takes as long as to copy 2 MiB. So while the streams are busy, further chunks
//! collect in a batch, which is then one copy.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_cuda::{BOUNCE_BYTES, CopyStream, Task};
use kvrack_lock::Mutex;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::oneshot,
    task::block_in_place,
    time::{Instant, timeout, timeout_at},
};

use super::{
    OnDevice,
    device::{Job, STREAMS, thread_lost},
    error::failed,
};
use crate::memory::Owners;

/// Enough to keep the streams busy while the future waits its turn on the runtime.
const DEPTH: usize = 4;
/// The most in one copy, unless a chunk is longer.
const BATCH_BYTES: usize = BOUNCE_BYTES;
const BATCH_CHUNKS: usize = 256;
/// How long the copies that have started get to end. A sound device needs milliseconds.
const STOP_TIME: Duration = Duration::from_secs(5);

/// The chunks of one copy, which are all of one length, and their buffers. The device's thread
/// takes them out when it starts.
type Batch<T> = Arc<Mutex<(Vec<Task>, Vec<T>)>>;

/// A copy, as its store or load sees it.
struct Pending<T> {
    job: Arc<Job>,
    batch: Batch<T>,
    due: Instant,
    outcome: oneshot::Receiver<Result<(Vec<T>, Owners)>>,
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
    /// The buffers of copies that have ended.
    ended: VecDeque<T>,
    /// How many buffers it has not given back.
    chunks: usize,
}

impl<'a, T: Send + 'static> InFlight<'a, T> {
    pub(super) fn new(memory: &'a OnDevice, owners: &'a Owners, deadline: Duration) -> Self {
        Self {
            memory,
            owners,
            deadline,
            copies: VecDeque::new(),
            ended: VecDeque::new(),
            chunks: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.chunks
    }

    pub(super) fn has_room(&self) -> bool {
        self.copies.len() < DEPTH || self.last_batch().is_some_and(|it| can_grow(&it.lock().0))
    }

    /// The first copies go out alone, so that each stream has one at once.
    fn last_batch(&self) -> Option<&Batch<T>> {
        self.copies.back().filter(|_| self.copies.len() > STREAMS).map(|copy| &copy.batch)
    }

    /// # Safety
    ///
    /// From the memory's events on, what [`CopyStream::run`] asks holds while its owners live.
    pub(super) unsafe fn start(&mut self, task: Task, buffer: T) -> Result<()> {
        self.chunks += 1;
        if let Some(mut batch) = self.last_batch().map(|batch| batch.lock())
            && can_grow(&batch.0)
        {
            batch.0.push(task);
            batch.1.push(buffer);
            return Ok(());
        }
        let OnDevice { gpu, after, .. } = self.memory;
        let (direction, ordinal) = (task.direction, gpu.device.ordinal());
        let ((sender, outcome), (running, ended)) = (oneshot::channel(), mpsc::channel());
        let batch = Arc::new(Mutex::new((vec![task], vec![buffer])));
        let (shared, owners) = (batch.clone(), self.owners.clone());
        let work = move |stream: kvrack_cuda::Result<&mut CopyStream>| {
            let (tasks, buffers) = mem::take(&mut *shared.lock());
            let held = (buffers, owners);
            // SAFETY: the caller's promise, since the events have passed and the owners go along.
            let copied = stream.and_then(|stream| unsafe { stream.run(&tasks, held) });
            drop(sender.send(copied.map_err(failed(ordinal))));
            drop(running);
        };
        let after = after.iter().map(|(_, event)| event.clone()).collect();
        let job = Arc::new(Job { after, work: Mutex::new(Some(Box::new(work))) });
        gpu.submit(direction, job.clone())?;
        let due = Instant::now() + self.deadline;
        self.copies.push_back(Pending { job, batch, due, outcome, ended });
        Ok(())
    }

    /// Waits for the oldest chunk, if there is one, and gives its buffer back. Dropping the future
    /// loses nothing.
    pub(super) async fn oldest(&mut self) -> Result<Option<T>> {
        if self.ended.is_empty() {
            self.wait_for_a_copy().await?;
        }
        Ok(self.ended.pop_front().inspect(|_| self.chunks -= 1))
    }

    async fn wait_for_a_copy(&mut self) -> Result<()> {
        let Some(Pending { due, outcome, .. }) = self.copies.front_mut() else { return Ok(()) };
        let Ok(outcome) = timeout_at(*due, outcome).await else {
            return Err(self.timed_out(format!(
                "a copy was called off after {:?}, since the work ahead of it has not ended; look \
                 for a kernel that hangs on the engine's stream",
                self.deadline
            )));
        };
        self.copies.pop_front();
        outcome.map_err(|_| thread_lost())?.map(|(buffers, _)| self.ended.extend(buffers))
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

/// A batch that is empty has started.
fn can_grow(tasks: &[Task]) -> bool {
    let fits = |task: &Task| (tasks.len() + 1) * task.chunk_bytes() <= BATCH_BYTES;
    tasks.len() < BATCH_CHUNKS && tasks.first().is_some_and(fits)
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
