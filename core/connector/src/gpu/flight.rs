//! The copies of one store or load that are queued or running, in order.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use kvrack_backend::Result;
use kvrack_cuda::{Lane, Task};
use kvrack_lock::Mutex;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::oneshot,
    task::block_in_place,
};

use super::{
    device::{Gpu, thread_lost},
    failed,
};

/// Enough to keep the lanes busy while the future waits its turn on the runtime.
const DEPTH: usize = 4;

type Work = Box<dyn FnOnce(&mut Lane) + Send>;

/// A copy. Whoever takes the work out first decides whether it ever starts, and the lock is held
/// for as long as it runs.
pub(super) struct Job(Mutex<Option<Work>>);

impl Job {
    pub(super) fn run(&self, lane: &mut Lane) {
        let mut held = self.0.lock();
        if let Some(work) = held.take() {
            work(lane);
        }
    }
}

/// `T` owns a chunk's buffer. Dropping this blocks until the copies that have started have ended.
pub(super) struct Flight<T> {
    gpu: &'static Gpu,
    copies: VecDeque<(Arc<Job>, oneshot::Receiver<Result<T>>)>,
}

impl<T: Send + 'static> Flight<T> {
    pub(super) fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, copies: VecDeque::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.copies.len() < DEPTH
    }

    /// # Safety
    ///
    /// What [`Lane::run`] asks holds until the copy has landed, or this has dropped.
    pub(super) unsafe fn start(&mut self, task: Task, owner: T) -> Result<()> {
        let (direction, ordinal) = (task.direction, self.gpu.device.ordinal());
        let (sender, outcome) = oneshot::channel();
        let work = move |lane: &mut Lane| {
            // SAFETY: the caller's promise, since a drop waits for this or keeps it from starting.
            let _ = sender.send(unsafe { lane.run(&task, owner) }.map_err(failed(ordinal)));
        };
        let job = Arc::new(Job(Mutex::new(Some(Box::new(work)))));
        self.gpu.submit(direction, job.clone())?;
        self.copies.push_back((job, outcome));
        Ok(())
    }

    /// Waits for the oldest copy, if there is one.
    pub(super) async fn land(&mut self) -> Option<Result<T>> {
        // It stays in the list meanwhile, where a drop finds it.
        let outcome = (&mut self.copies.front_mut()?.1).await;
        self.copies.pop_front();
        Some(outcome.unwrap_or_else(|_| Err(thread_lost())))
    }

    /// Waits for all that are left, so that the drop need not.
    pub(super) async fn abandon(mut self) {
        while self.land().await.is_some() {}
    }
}

impl<T> Drop for Flight<T> {
    fn drop(&mut self) {
        // The newest first, or they would start while the oldest are waited for.
        let wait = || self.copies.iter().rev().for_each(|(job, _)| drop(job.0.lock().take()));
        // The engine's stream may be stalled, so the worker's other tasks move to another thread.
        let has_workers = |it: Handle| it.runtime_flavor() == RuntimeFlavor::MultiThread;
        if !self.copies.is_empty() && Handle::try_current().is_ok_and(has_workers) {
            // It panics within a `LocalSet`, and no panic may cut the wait short.
            let _ = catch_unwind(AssertUnwindSafe(|| block_in_place(wait)));
        }
        wait();
    }
}
