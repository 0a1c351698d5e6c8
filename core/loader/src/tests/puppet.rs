//! A plugin that only reports what the host does, and leaves every answer to the test.
//! It claims a later minor version, and has neither a layout nor extensions.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, ThreadId},
};

use kvrack_abi::{self as abi, Bytes, Status};
use kvrack_backend::{Backend, Factory, Result, Settings};
use kvrack_lock::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Plugin, host::HOST, library::Symbols};

/// Success, with no outcomes.
pub(super) const ANSWER: abi::Answer = abi::Answer {
    status: Status::OK,
    outcomes: ptr::null(),
    outcome_count: 0,
    more: 0,
    cursor: Bytes::EMPTY,
};

/// A record of 10 bytes.
pub(super) const OUTCOME: abi::Outcome =
    abi::Outcome { status: Status::OK, key: [0; 32], header: Bytes::EMPTY, len: 10 };

pub(super) struct Puppet {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) remote: Remote,
}

/// The test's end of an instance.
pub(super) struct Remote {
    /// `submit` blocks while the test holds this.
    pub(super) gate: Arc<tokio::sync::Mutex<()>>,
    /// The latest header that was submitted.
    pub(super) header: Arc<Mutex<Vec<u8>>>,
    submitted: UnboundedReceiver<u64>,
    pub(super) cancelled: UnboundedReceiver<u64>,
    pub(super) released: UnboundedReceiver<ThreadId>,
}

/// The plugin's end.
struct State {
    edit_info: fn(&mut abi::Info),
    gate: Arc<tokio::sync::Mutex<()>>,
    header: Arc<Mutex<Vec<u8>>>,
    submitted: UnboundedSender<u64>,
    cancelled: UnboundedSender<u64>,
    released: UnboundedSender<ThreadId>,
}

/// Instances about to be opened, by the capacity in their settings.
static PREPARED: Mutex<BTreeMap<u64, State>> = Mutex::new(BTreeMap::new());

impl Puppet {
    pub(super) async fn open() -> Self {
        Self::open_with(|_| ()).await.unwrap()
    }

    pub(super) async fn open_with(edit_info: fn(&mut abi::Info)) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let (calls, cancels, ends) =
            (unbounded_channel(), unbounded_channel(), unbounded_channel());
        let (gate, header) = (Arc::default(), Arc::default());
        let state = State {
            edit_info,
            gate: Arc::clone(&gate),
            header: Arc::clone(&header),
            submitted: calls.0,
            cancelled: cancels.0,
            released: ends.0,
        };
        PREPARED.lock().insert(number, state);
        let remote =
            Remote { gate, header, submitted: calls.1, cancelled: cancels.1, released: ends.1 };
        let settings = Settings::new("tier", Some(number), serde_json::Value::Null);
        Ok(Self { backend: plugin().open(&settings).await?, remote })
    }
}

impl Remote {
    /// Polls `call` until the plugin has it, and gives its number.
    pub(super) async fn start(&mut self, call: &mut (impl Future + Unpin)) -> u64 {
        tokio::select! {
            _ = call => panic!("the call ended unanswered"),
            number = self.submitted.recv() => number.unwrap(),
        }
    }

    pub(super) async fn answer<F>(&mut self, mut call: F, answer: *const abi::Answer) -> F::Output
    where
        F: Future + Unpin,
    {
        complete(self.start(&mut call).await, answer);
        call.await
    }
}

pub(super) fn complete(call: u64, answer: *const abi::Answer) {
    // SAFETY: each pointer in the tests' answers is valid, or wrong in a way that the host detects.
    unsafe { (HOST.complete)(call, answer) }
}

pub(super) fn plugin() -> Plugin {
    Plugin::new(&Symbols { entry, layout: None }).unwrap()
}

pub(super) extern "C" fn entry() -> *const abi::Plugin {
    static TABLE: abi::Plugin = abi::Plugin {
        interface: abi::Version { major: 1, minor: 7 },
        name: Bytes::new(b"puppet"),
        version: Bytes::EMPTY,
        describe: Some(describe),
        open: Some(open),
        info: Some(info),
        submit: Some(submit),
        cancel: Some(cancel),
        release: Some(release),
        extension: None,
    };
    &raw const TABLE
}

unsafe extern "C" fn describe(_: *const abi::Settings, out: *mut abi::Description) -> Status {
    // SAFETY: the host's pointer is valid.
    unsafe { (*out).options = Bytes::new(b"[]") };
    Status::OK
}

unsafe extern "C" fn open(settings: *const abi::Settings, out: *mut *mut abi::Instance) -> Status {
    // SAFETY: the host's pointers are valid.
    unsafe {
        let state = PREPARED.lock().remove(&(*settings).capacity).unwrap();
        *out = Box::into_raw(Box::new(state)).cast();
    }
    Status::OK
}

unsafe extern "C" fn info(instance: *mut abi::Instance, out: *mut abi::Info) -> Status {
    // SAFETY: the host's pointers are valid.
    unsafe { ((*instance.cast::<State>()).edit_info)(&mut *out) };
    Status::OK
}

unsafe extern "C" fn submit(instance: *mut abi::Instance, request: *const abi::Request) {
    // SAFETY: the host's pointers are valid.
    let (state, request) = unsafe { (&*instance.cast::<State>(), &*request) };
    if request.item_count > 0 {
        // SAFETY: so are those in its request.
        *state.header.lock() = unsafe { (*request.items).header.get(usize::MAX) }.unwrap().to_vec();
    }
    state.submitted.send(request.call).ok();
    if state.gate.try_lock().is_err() {
        drop(state.gate.blocking_lock());
    }
}

unsafe extern "C" fn cancel(instance: *mut abi::Instance, call: u64) {
    // SAFETY: the host's pointer is valid.
    unsafe { (*instance.cast::<State>()).cancelled.send(call) }.ok();
}

unsafe extern "C" fn release(instance: *mut abi::Instance) {
    // SAFETY: it came from `open`, and is released once.
    unsafe { Box::from_raw(instance.cast::<State>()) }.released.send(thread::current().id()).ok();
}
