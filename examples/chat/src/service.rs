//! The queue and its workers. Whoever takes a job out of the queue gives its final response.

use std::{
    collections::VecDeque,
    num::NonZeroUsize,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use anyhow::Result;
use kvrack::{Manager, radix::Dtype};
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;

use crate::{
    Failure, Request, Response, generate::Generation, interrupt::Interrupt, model::Model,
    pool::Pool,
};

/// What a service offers, and its bounds.
#[derive(Clone, Debug)]
pub struct Options {
    /// The folders and hub names that requests may ask for.
    pub models: Vec<String>,
    /// How many of them may be in memory at once.
    pub loaded_models: NonZeroUsize,
    /// How many requests run at once.
    pub workers: NonZeroUsize,
    /// How many more may wait.
    pub queue: NonZeroUsize,
    /// How the KV is stored.
    pub dtype: Dtype,
}

/// Answers requests on threads of its own. Dropping it ends them all, and waits for those threads.
pub struct Service {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    options: Options,
    manager: Manager,
    tokio: Handle,
    pool: Pool,
    queue: Mutex<VecDeque<Job>>,
    queued: Condvar,
    /// Set with the queue locked.
    stopping: AtomicBool,
}

struct Job {
    model: String,
    request: Request,
    respond: Box<dyn FnMut(Response) + Send>,
    cancelled: Arc<AtomicBool>,
}

/// Cancels a request.
pub struct Ticket {
    shared: Weak<Shared>,
    cancelled: Arc<AtomicBool>,
}

impl Service {
    /// `tokio` is the multi-threaded runtime that `manager` runs on. Models load on first use.
    pub fn start(options: Options, manager: Manager, tokio: Handle) -> Result<Self> {
        let (pool, count) = (Pool::new(options.loaded_models.get()), options.workers.get());
        let (queue, queued, stopping) = Default::default();
        let shared = Arc::new(Shared { options, manager, tokio, pool, queue, queued, stopping });
        let mut service = Self { shared, workers: Vec::new() };
        for _ in 0..count {
            let shared = service.shared.clone();
            service.workers.push(thread::Builder::new().spawn(move || shared.work())?);
        }
        Ok(service)
    }

    /// Queues a request and returns at once. `respond` gets each response in order, and the request
    /// pauses while it runs.
    pub fn submit(
        &self,
        request: Request,
        respond: impl FnMut(Response) + Send + 'static,
    ) -> Ticket {
        let Shared { options, queue, queued, stopping, .. } = &*self.shared;
        let model = request.model.as_ref().or(options.models.first()).cloned().unwrap_or_default();
        let job = Job { model, request, respond: Box::new(respond), cancelled: Arc::default() };
        let ticket =
            Ticket { shared: Arc::downgrade(&self.shared), cancelled: job.cancelled.clone() };
        let mut queue = queue.lock();
        let refusal = if !options.models.contains(&job.model) {
            let why =
                format!("there is no model {:?}; ask for one of {:?}", job.model, options.models);
            Failure::UnknownModel.because(why)
        } else if !(0.0..f32::INFINITY).contains(&job.request.temperature) {
            Failure::BadRequest.because("temperature must be 0 or more")
        } else if stopping.load(Relaxed) {
            shutdown()
        } else if queue.len() >= options.queue.get() {
            Failure::QueueFull.because(format!("{} requests wait; try again later", queue.len()))
        } else {
            queue.push_back(job);
            queued.notify_one();
            return ticket;
        };
        drop(queue);
        job.finish(refusal);
        ticket
    }

    /// Ends the requests that wait now, and those that run at their next step. It refuses new ones.
    pub fn stop(&self) {
        let mut queue = self.shared.queue.lock();
        self.shared.stopping.store(true, Relaxed);
        let waiting = std::mem::take(&mut *queue);
        drop(queue);
        self.shared.queued.notify_all();
        waiting.into_iter().for_each(|job| job.finish(shutdown()));
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Ticket {
    /// Ends a request that waits now, and one that runs at its next step.
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
        let Some(shared) = self.shared.upgrade() else { return };
        let mut queue = shared.queue.lock();
        let place = queue.iter().position(|job| Arc::ptr_eq(&job.cancelled, &self.cancelled));
        let job = place.and_then(|place| queue.remove(place));
        drop(queue);
        if let Some(job) = job {
            job.finish(cancelled());
        }
    }
}

impl Shared {
    fn work(&self) {
        while let Some(mut job) = self.next() {
            let last = catch_unwind(AssertUnwindSafe(|| self.run(&mut job)));
            job.finish(last.unwrap_or_else(|_| Failure::Internal.because("the worker panicked")));
        }
    }

    fn next(&self) -> Option<Job> {
        let mut queue = self.queue.lock();
        self.queued.wait_while(&mut queue, |it| it.is_empty() && !self.stopping.load(Relaxed));
        queue.pop_front()
    }

    fn run(&self, job: &mut Job) -> Response {
        let interruption = &|| match job.cancelled.load(Relaxed) {
            true => Some(cancelled()),
            false => self.stopping.load(Relaxed).then(shutdown),
        };
        let interrupt = Interrupt(&|| interruption().is_some());
        let load =
            || Model::load(&job.model, &self.manager, self.options.dtype, &self.tokio, interrupt);
        let (request, respond) = (&job.request, &mut *job.respond);
        let answer = |model: &Model| {
            Generation { model, request, respond, interruption }.run(&self.manager, &self.tokio)
        };
        match self.pool.with(&job.model, interrupt, load, answer) {
            Ok(answered) => answered.unwrap_or_else(|error| Failure::Internal.because(error)),
            Err(error) => interruption()
                .unwrap_or_else(|| Failure::BadModel.because(error.context(job.model.clone()))),
        }
    }
}

impl Job {
    fn finish(mut self, last: Response) {
        // One caller's panic must not cost the others a worker, or their final responses.
        drop(catch_unwind(AssertUnwindSafe(|| (self.respond)(last))));
    }
}

fn cancelled() -> Response {
    Failure::Cancelled.because("the request was cancelled")
}

fn shutdown() -> Response {
    Failure::Shutdown.because("the service is stopping")
}
