//! Drives each call's future to its end, its panic or its cancellation.
//!
//! A call is not a tokio task, because its steps may have to run on the host's threads.

use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::{Arc, OnceLock, atomic::Ordering::SeqCst},
    task::{Context, Poll, Wake, Waker},
};

use kvrack_backend::{Error, ErrorKind, Result};

use super::{
    answer::Answer,
    sync::{AtomicBool, Handle, Mutex},
    ticket::Ticket,
};

type Call = Pin<Box<dyn Future<Output = Result<Answer>> + Send>>;

/// Whose threads poll the calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// Those of the instance's runtime.
    Plugin,
    /// The one that waits for the call.
    Host,
}

/// Runs `work`, and gives its panic as an error.
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Error::new(ErrorKind::Internal, format!("the plugin panicked: {text}"))
    })
}

/// The unfinished calls of one instance.
pub(crate) struct Tasks {
    runtime: Handle,
    /// With this, calls are polled on the host's threads.
    pub(crate) host_wake: OnceLock<extern "C" fn(u64)>,
    by_call: Mutex<HashMap<u64, Arc<Task>>>,
}

impl Tasks {
    pub(crate) fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self { runtime, host_wake: OnceLock::new(), by_call: Mutex::default() })
    }

    pub(crate) fn start(self: &Arc<Self>, future: Call, ticket: Arc<Ticket>) {
        let task = Arc::new(Task {
            tasks: self.clone(),
            call: ticket.call(),
            running: Mutex::new(Some((future, ticket))),
            queued: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
        });
        self.by_call.lock().insert(task.call, task.clone());
        match self.host_wake.get() {
            None => task.wake(),
            Some(_) => task.step(),
        }
    }

    pub(crate) fn resume(&self, call: u64) {
        if let Some(task) = self.find(call) {
            task.step();
        }
    }

    /// The host resumes the call no more, so its last step is the runtime's.
    pub(crate) fn cancel(&self, call: u64) {
        if let Some(task) = self.find(call) {
            task.cancelled.store(true, SeqCst);
            task.step_on_runtime();
        }
    }

    fn find(&self, call: u64) -> Option<Arc<Task>> {
        self.by_call.lock().get(&call).cloned()
    }
}

struct Task {
    tasks: Arc<Tasks>,
    call: u64,
    running: Mutex<Option<(Call, Arc<Ticket>)>>,
    /// A step is on its way, and will see whatever a further wake is about.
    queued: AtomicBool,
    cancelled: AtomicBool,
}

impl Task {
    fn step_on_runtime(self: Arc<Self>) {
        self.tasks.runtime.clone().spawn(async move { self.step() });
    }

    fn step(self: &Arc<Self>) {
        let _context = self.tasks.runtime.enter();
        let mut running = self.running.lock();
        self.queued.swap(false, SeqCst);
        let Some((mut future, ticket)) = running.take() else { return };
        let answer = if self.cancelled.load(SeqCst) {
            Err(Error::new(ErrorKind::Closed, "the call was cancelled"))
        } else {
            let waker = Waker::from(self.clone());
            match catch(|| future.as_mut().poll(&mut Context::from_waker(&waker))) {
                Ok(Poll::Pending) => return *running = Some((future, ticket)),
                Ok(Poll::Ready(answer)) => answer,
                Err(panic) => Err(panic),
            }
        };
        drop(running);
        // The future goes before the ticket, so that a completed call holds nothing of the backend.
        drop(catch(|| drop(future)));
        self.tasks.by_call.lock().remove(&self.call);
        ticket.answer(answer);
    }
}

impl Wake for Task {
    /// It never polls here: whoever wakes a future may hold a lock that the future wants.
    fn wake(self: Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            match self.tasks.host_wake.get() {
                None => self.step_on_runtime(),
                Some(wake) => wake(self.call),
            }
        }
    }
}
