//! Joins the two sides, and stands for a backend whose device reads on a thread of its own.

use std::{
    future::poll_fn,
    ptr,
    sync::Arc,
    task::{Poll, Waker},
};

use kvrack_abi as abi;
use kvrack_backend::{BufferMut, Header, Result};

use super::{
    host::calls,
    plugin::{
        answer::{self, Answer},
        sync::{Handle, Mutex},
        task::{Tasks, Threads},
        ticket::{HostMemory, Ticket},
    },
};

/// What the device writes.
pub(super) const BYTE: u8 = 7;

static HOST: abi::Host = {
    extern "C" fn log_enabled(_: u32) -> u32 {
        0
    }
    extern "C" fn log(_: u32, _: abi::Bytes, _: abi::Bytes) {}
    extern "C" fn extension(_: abi::Bytes) -> *const abi::Extension {
        ptr::null()
    }
    abi::Host {
        interface: abi::Version::CURRENT,
        complete: calls::complete,
        log_enabled,
        log,
        extension,
    }
};

/// The thread that makes the calls of a plugin which may block.
#[derive(Default)]
pub(crate) struct Caller(Handle);

impl Caller {
    pub(crate) fn run(&self, job: impl FnOnce() + 'static) {
        self.0.spawn(async { job() });
    }
}

pub(crate) struct Link {
    tasks: Arc<Tasks>,
    runtime: Handle,
    caller: Option<Caller>,
    /// How often the device wakes a call.
    wakes: usize,
    /// Whether the device has a buffer.
    pub(super) is_reading: Arc<Mutex<bool>>,
}

impl Link {
    pub(super) fn new(threads: Threads, caller: Option<Caller>, wakes: usize) -> Arc<Self> {
        let runtime = Handle::default();
        let tasks = Tasks::new(runtime.clone());
        if threads == Threads::Host {
            tasks.host_wake.set(calls::wake).unwrap();
        }
        Arc::new(Self { tasks, runtime, caller, wakes, is_reading: Arc::default() })
    }

    pub(crate) fn caller(&self) -> Option<&Caller> {
        self.caller.as_ref()
    }

    pub(crate) unsafe fn submit(&self, request: &abi::Request) {
        let ticket = Ticket::new(&HOST, request.call);
        // SAFETY: the request has one item, whose span is lent once.
        let into =
            BufferMut::new(unsafe { HostMemory::new(&(*request.items).payload, &ticket) }.unwrap());
        self.tasks.start(Box::pin(self.get(into)), ticket);
    }

    pub(crate) fn resume(&self, call: u64) {
        self.tasks.resume(call);
    }

    pub(crate) fn cancel(&self, call: u64) {
        self.caller.iter().for_each(|caller| caller.0.join());
        self.tasks.cancel(call);
    }

    pub(super) fn join(&self) {
        self.caller.iter().for_each(|caller| caller.0.join());
        self.runtime.join();
    }

    /// The device keeps the buffer until after its last wake.
    fn get(&self, mut into: BufferMut) -> impl Future<Output = Result<Answer>> + use<> {
        let (wakes, is_reading) = (self.wakes, self.is_reading.clone());
        let progress = Arc::new(Mutex::new((0, None::<Waker>)));
        let device = progress.clone();
        *is_reading.lock() = true;
        self.runtime.spawn(async move {
            for done in 1..=wakes {
                let (_, waker) = std::mem::replace(&mut *device.lock(), (done, None));
                waker.into_iter().for_each(Waker::wake);
            }
            into.bytes_mut().unwrap().fill(BYTE);
            *is_reading.lock() = false;
            drop(into);
        });
        poll_fn(move |context| match &mut *progress.lock() {
            (done, _) if *done == wakes => {
                Poll::Ready(Ok(Answer::each([Ok(1)], |len| answer::found(Header::default(), len))))
            }
            (_, waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
        })
    }
}
