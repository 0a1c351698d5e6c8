//! The calls in flight. Each owns the buffers that it lent, until the plugin completes it.
//!
//! So dropping a future abandons the wait and never the memory. A plugin names a call by a number,
//! so completing one twice, or one that never was, does no harm.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll},
    thread,
};

use futures_util::task::AtomicWaker;
use kvrack_abi as abi;
use kvrack_backend::{Buffer, BufferMut, Result};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{
    answer::{self, Answer},
    instance::Instance,
};

static NEXT_CALL: AtomicU64 = AtomicU64::new(1);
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
    instance: &'a Instance,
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
        if !self.completion.is_terminated() && self.completion.is_empty() {
            self.instance.cancel(self.call);
        }
    }
}

/// Starts a call.
///
/// # Safety
///
/// The items' headers are valid, and their spans point into `lent`: into `targets` for a get.
pub(crate) unsafe fn submit<'a>(
    instance: &'a Arc<Instance>,
    op: u32,
    items: &[abi::Item],
    cursor: &[u8],
    lent: Lent,
) -> Waiting<'a> {
    let call = NEXT_CALL.fetch_add(1, Ordering::Relaxed);
    let (waiter, completion) = oneshot::channel();
    let bell = Arc::<Bell>::default();
    let record = Call {
        instance: instance.clone(),
        op,
        items: items.len(),
        lent,
        bell: bell.clone(),
        waiter,
    };
    IN_FLIGHT.lock().insert(call, record);
    let cursor = abi::Bytes::new(cursor);
    let request = abi::Request { call, op, items: items.as_ptr(), item_count: items.len(), cursor };
    // SAFETY: the record keeps the spans and the instance alive until the call is completed.
    unsafe { instance.submit(&request) };
    Waiting { instance, call, bell, completion }
}

/// [`abi::Host::wake`].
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
        return tracing::warn!(call, "a plugin completed a call that is not in flight");
    };
    // SAFETY: the plugin keeps its answer valid until this returns.
    let answer = unsafe { answer::read(raw, op, items) };
    // Both go before the waiter wakes, which may count on its memory and its files being free.
    drop(lent.sources);
    if let Some(last) = Arc::into_inner(instance) {
        release_elsewhere(last);
    }
    // If nobody waits any more, this frees the buffers.
    drop(waiter.send(answer.map(|answer| (answer, lent.targets))));
}

/// This thread is inside the plugin, whose `release` may well join it.
fn release_elsewhere(instance: Instance) {
    // Without a thread, a leak is the only safe way.
    let instance = mem::ManuallyDrop::new(instance);
    let release = move || drop(mem::ManuallyDrop::into_inner(instance));
    if let Err(error) = thread::Builder::new().name("kvrack-release".to_owned()).spawn(release) {
        tracing::warn!(%error, "no thread to release a plugin's backend, which stays open");
    }
}
