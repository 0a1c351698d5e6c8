//! Pins the pool's segments behind the copies that first use them, and unpins those that retire.
//!
//! The driver has one list of pinned memory for the process, so this has one too.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    sync::{
        OnceLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use kvrack_backend::{Segment, show_size};
use kvrack_cuda::{Device, Registration};
use kvrack_lock::Mutex;

/// How often the thread looks for segments that have retired.
const SWEEP: Duration = Duration::from_secs(1);

/// Whether each segment that was seen is pinned, by its address. No other segment can come to have
/// that address, since the thread holds a handle until it has removed the entry.
static PINNED: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());

enum Request {
    Pin(Segment, Device),
    /// Is dropped once all before it is done.
    Answer(mpsc::Sender<()>),
}

/// If the segment is new, it is pinned for later copies.
pub(super) fn is_pinned(segment: &Segment, device: Device) -> bool {
    let Some(requests) = requests() else { return false };
    *PINNED.lock().entry(address(segment)).or_insert_with(|| {
        let _ = requests.send(Request::Pin(segment.clone(), device));
        false
    })
}

/// Blocks until all segments seen so far are pinned or have failed to be, and those that have
/// retired are unpinned.
pub(crate) fn wait_for_pinning() {
    let (sender, done) = mpsc::channel();
    if requests().is_some_and(|requests| requests.send(Request::Answer(sender)).is_ok()) {
        let _ = done.recv();
    }
}

fn address(segment: &Segment) -> usize {
    segment.span().addr().get()
}

fn requests() -> Option<&'static mpsc::Sender<Request>> {
    static REQUESTS: OnceLock<Option<mpsc::Sender<Request>>> = OnceLock::new();
    let start = || {
        let (sender, requests) = mpsc::channel();
        let spawned = thread::Builder::new().name("kvrack-gpu-pin".into());
        let spawned = spawned.spawn(move || serve(&requests));
        spawned.inspect_err(|error| tracing::warn!("the pool is not pinned: {error}")).ok()?;
        Some(sender)
    };
    REQUESTS.get_or_init(start).as_ref()
}

fn serve(requests: &mpsc::Receiver<Request>) {
    let (mut held, mut has_warned) = (Vec::<(Option<Registration>, Segment)>::new(), false);
    loop {
        let request = requests.recv_timeout(if held.is_empty() { Duration::MAX } else { SWEEP });
        for (registration, segment) in held.extract_if(.., |(_, segment)| segment.is_retired()) {
            PINNED.lock().remove(&address(&segment));
            drop(registration);
        }
        match request {
            Ok(Request::Pin(segment, device)) => {
                // SAFETY: the handle is kept until after the registration, which drops only when no
                // buffer is left in the segment. Every copy holds its buffer.
                let registration = unsafe { device.register(segment.span()) };
                if let Err(error) = &registration
                    && !has_warned
                {
                    let size = show_size(segment.span().len() as u64);
                    tracing::warn!("cannot pin {size} of the pool, so copies are slower: {error}");
                    has_warned = true;
                }
                PINNED.lock().insert(address(&segment), registration.is_ok());
                held.push((registration.ok(), segment));
            }
            Ok(Request::Answer(answer)) => drop(answer),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
