//! Drives each call's future to its end, its panic or its cancellation.
//!
//! A call is not a tokio task, because that would wake a worker just to start it. It can begin on
//! the host's thread, and goes to the runtime only when it has been woken.

use std::{
    collections::HashMap,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use kvrack_backend::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{answer::Answer, ticket::Ticket};

type Call = Pin<Box<dyn Future<Output = Result<Answer>> + Send>>;

/// Where a call is first polled.
#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// On a thread of the plugin.
    OnRuntime,
    /// On the host's thread that submits it.
    OnCaller,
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
    start: Start,
    by_call: Mutex<HashMap<u64, Arc<Task>>>,
}

impl Tasks {
    pub(crate) fn new(runtime: Handle, start: Start) -> Arc<Self> {
        Arc::new(Self { runtime, start, by_call: Mutex::default() })
    }

    pub(crate) fn start(self: &Arc<Self>, future: Call, ticket: Arc<Ticket>) {
        let call = ticket.call();
        let task = Arc::new(Task {
            tasks: self.clone(),
            running: Mutex::new(Some((future, ticket))),
            queued: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
        });
        self.by_call.lock().insert(call, task.clone());
        match self.start {
            Start::OnRuntime => task.wake(),
            Start::OnCaller => {
                let _context = self.runtime.enter();
                task.step();
            }
        }
    }

    pub(crate) fn cancel(&self, call: u64) {
        let task = self.by_call.lock().get(&call).cloned();
        if let Some(task) = task {
            task.cancelled.store(true, SeqCst);
            task.wake();
        }
    }
}

struct Task {
    tasks: Arc<Tasks>,
    running: Mutex<Option<(Call, Arc<Ticket>)>>,
    /// A step is on its way, and will see whatever a further wake is about.
    queued: AtomicBool,
    cancelled: AtomicBool,
}

impl Task {
    fn step(self: &Arc<Self>) {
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
        self.tasks.by_call.lock().remove(&ticket.call());
        ticket.answer(answer);
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// It never polls here: whoever wakes a future may hold a lock that the future wants.
    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            let task = self.clone();
            self.tasks.runtime.spawn(async move { task.step() });
        }
    }
}
