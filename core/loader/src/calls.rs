//! The calls in flight. Each owns the buffers that it lent, until the plugin completes it.
//!
//! So dropping a future abandons the wait and never the memory. A plugin names a call by a number,
//! so completing one twice, or one that never was, does no harm.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, btree_map::Entry},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
};

use kvrack_abi as abi;
use kvrack_backend::{Buffer, BufferMut, Cursor, Header, Result};
use tokio::sync::oneshot;

use super::{
    answer::{self, Answer},
    instance::Instance,
    sync::{AtomicBool, AtomicWaker, Mutex},
};

/// Sets call numbers far apart, so that a plugin which is off by a little does not complete another
/// tier's call and free its buffers. It is odd, so no number repeats.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

static NEXT_CALL: AtomicU64 = AtomicU64::new(1);
static STRAYS: AtomicU64 = AtomicU64::new(0);
static IN_FLIGHT: Mutex<BTreeMap<u64, Call>> = Mutex::new(BTreeMap::new());

/// The buffers that a call's spans point into.
#[derive(Default)]
pub(crate) struct Lent {
    pub(crate) sources: Vec<Buffer>,
    pub(crate) targets: Vec<BufferMut>,
}

/// A call's answer, and the buffers that it read into.
type Completion = Result<(Answer, Vec<BufferMut>)>;

struct Call {
    instance: Arc<Instance>,
    op: u32,
    items: usize,
    /// Whether it still waits for the instance's thread, unknown to the plugin.
    is_queued: bool,
    lent: Lent,
    bell: Arc<Bell>,
    waiter: oneshot::Sender<Completion>,
}

/// Tells the waiter that the plugin wants its call resumed.
#[derive(Default)]
struct Bell {
    rung: AtomicBool,
    waker: AtomicWaker,
}

/// Waits for a call, and cancels it if dropped first.
pub(crate) struct Waiting<'a> {
    instance: &'a Arc<Instance>,
    call: u64,
    bell: Arc<Bell>,
    completion: oneshot::Receiver<Completion>,
}

impl Future for Waiting<'_> {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        self.bell.waker.register(context.waker());
        if self.bell.rung.swap(false, Ordering::SeqCst) {
            self.instance.resume(self.call);
        }
        let completion = Pin::new(&mut self.completion).poll(context);
        completion.map(|sent| sent.unwrap_or_else(|_| Err(answer::wrong("lost a call"))))
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.completion.is_terminated() || !self.completion.is_empty() {
            return;
        }
        // Taking back a queued call keeps buffers from piling up behind one that hangs.
        let queued = match IN_FLIGHT.lock().entry(self.call) {
            Entry::Occupied(call) if call.get().is_queued => Some(call.remove()),
            _ => None,
        };
        if queued.is_none() {
            self.instance.cancel(self.call);
        }
    }
}

/// Starts a call.
///
/// # Safety
///
/// The request's spans point into `lent`: into `targets` for a get.
pub(crate) unsafe fn submit(instance: &Arc<Instance>, request: Request, lent: Lent) -> Waiting<'_> {
    let call = NEXT_CALL.fetch_add(1, Ordering::Relaxed).wrapping_mul(SCATTER);
    let (waiter, completion) = oneshot::channel();
    let bell = Arc::<Bell>::default();
    let record = Call {
        instance: instance.clone(),
        op: request.op,
        items: request.items.len(),
        is_queued: instance.caller().is_some(),
        lent,
        bell: bell.clone(),
        waiter,
    };
    IN_FLIGHT.lock().insert(call, record);
    match instance.caller() {
        Some(caller) => caller.run(move || request.send_queued(call)),
        None => request.send(instance, call),
    }
    Waiting { instance, call, bell, completion }
}

/// All that a call asks but its buffers, in a form that can wait for the instance's thread.
#[derive(Default)]
pub(crate) struct Request {
    pub(crate) op: u32,
    pub(crate) items: Vec<abi::Item>,
    /// For a put. The items point to them only once the request is sent.
    pub(crate) headers: Vec<Header>,
    pub(crate) cursor: Cursor,
}

// SAFETY: of the items' pointers only the spans are used, and buffers may be sent.
unsafe impl Send for Request {}

impl Request {
    /// Gives the request to the plugin, unless its call has been taken back.
    fn send_queued(self, call: u64) {
        let instance = IN_FLIGHT.lock().get_mut(&call).map(|call| {
            call.is_queued = false;
            call.instance.clone()
        });
        if let Some(instance) = instance {
            self.send(&instance, call);
        }
    }

    /// For a call that is in flight, and is not queued.
    fn send(mut self, instance: &Instance, call: u64) {
        for (item, header) in self.items.iter_mut().zip(&self.headers) {
            item.header = abi::Bytes::new(header.as_bytes());
        }
        let (items, item_count) = (self.items.as_ptr(), self.items.len());
        let cursor = abi::Bytes::new(&self.cursor.0);
        // SAFETY: the record keeps the spans and the instance alive until the call is completed.
        unsafe { instance.submit(&abi::Request { call, op: self.op, items, item_count, cursor }) };
    }
}

/// [`abi::Waker::wake`].
pub(crate) extern "C" fn wake(call: u64) {
    let bell = IN_FLIGHT.lock().get(&call).map(|call| call.bell.clone());
    if let Some(bell) = bell {
        bell.rung.store(true, Ordering::SeqCst);
        bell.waker.wake();
    }
}

/// [`abi::Host::complete`].
pub(crate) unsafe extern "C" fn complete(call: u64, raw: *const abi::Answer) {
    let Some(Call { instance, op, items, lent, waiter, .. }) = IN_FLIGHT.lock().remove(&call)
    else {
        STRAYS.fetch_add(1, Ordering::Relaxed);
        return tracing::warn!(call, "a plugin completed a call that is not in flight");
    };
    // SAFETY: the plugin keeps its answer valid until this returns.
    let answer = unsafe { answer::read(raw, op, items) };
    // These go before the waiter wakes, which may count on its memory being free.
    drop((lent.sources, instance));
    // If nobody waits any more, this frees the buffers.
    drop(waiter.send(answer.map(|answer| (answer, lent.targets))));
}

/// How often any plugin in this process has completed a call that was not in flight.
pub fn stray_completions() -> u64 {
    STRAYS.load(Ordering::Relaxed)
}
