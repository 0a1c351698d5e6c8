//! Pins the pool's segments, and unpins those that retire.
//!
//! Either holds a lock of the driver, for which the engine's own calls wait. So one thread does it
//! in small pieces, and pauses after each unless someone is waiting for it to finish.
//!
//! The driver has one list of pinned memory for the process, so this has one too.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ptr::NonNull,
    sync::{OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use kvrack_backend::{Segment, show_size};
use kvrack_cuda::{Device, Registration, rest_of_piece};
use kvrack_lock::Mutex;
use kvrack_manager::{Manager, service};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};

/// How often the thread looks for segments that have retired.
const SWEEP: Duration = Duration::from_secs(1);
/// A pause is this many times as long as the piece before it took.
const PAUSE_FACTOR: u32 = 4;
/// How often the pool is asked for new segments.
const POLL: Duration = Duration::from_millis(200);
/// The longest that an engine's start waits. vLLM gives all of a start ten minutes.
const START_TIME: Duration = Duration::from_secs(120);

/// For each segment that was seen, by its address: the address up to which it is pinned. No other
/// segment can come to lie there, since the thread holds a handle until it has removed the entry.
static PINNED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// While it lives, memory that the pool adds is pinned before it is needed.
#[derive(Debug, Default)]
#[must_use]
pub struct PinnedPool(Option<JoinHandle<()>>);

impl Drop for PinnedPool {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

/// Pins all that the pool has, at full speed, and follows the pool from then on.
pub(super) async fn pin_pool(manager: Manager, device: Device, chunk_bytes: usize) -> PinnedPool {
    let at_start = async {
        add_segments(&manager, device, chunk_bytes).await;
        wait_for_pinning().await;
    };
    if timeout(START_TIME, at_start).await.is_err() {
        tracing::warn!("pinning the pool takes over {START_TIME:?}, so the rest is done slowly");
    }
    PinnedPool(Some(tokio::spawn(async move {
        loop {
            sleep(POLL).await;
            add_segments(&manager, device, chunk_bytes).await;
        }
    })))
}

async fn add_segments(manager: &Manager, device: Device, chunk_bytes: usize) {
    loop {
        let segments = service::of(manager).segments(chunk_bytes).await;
        if segments.iter().filter(|segment| add(segment, device)).count() == 0 {
            return;
        }
    }
}

/// Has a segment pinned, and says whether it is new.
pub(super) fn add(segment: &Segment, device: Device) -> bool {
    let (Some(requests), start) = (requests(), address(segment.span())) else { return false };
    let mut pinned = PINNED.lock();
    let Entry::Vacant(new) = pinned.entry(start) else { return false };
    new.insert(start);
    requests.send(Request::Pin(segment.clone(), device)).is_ok()
}

/// Resolves once all segments seen so far are pinned or have failed to be, and those that have
/// retired are unpinned. Meanwhile the thread makes no pauses.
pub(crate) async fn wait_for_pinning() {
    let (sender, done) = oneshot::channel();
    if requests().is_some_and(|requests| requests.send(Request::Finish(sender)).is_ok()) {
        let _ = done.await;
    }
}

/// How much memory of pools this process has pinned.
pub fn pinned_bytes() -> usize {
    PINNED.lock().iter().map(|(start, end)| end - start).sum()
}

fn address(span: NonNull<[u8]>) -> usize {
    span.addr().get()
}

enum Request {
    Pin(Segment, Device),
    /// Is dropped once there is nothing left to do.
    Finish(oneshot::Sender<()>),
}

fn requests() -> Option<&'static mpsc::Sender<Request>> {
    static REQUESTS: OnceLock<Option<mpsc::Sender<Request>>> = OnceLock::new();
    let start = || {
        let (sender, requests) = mpsc::channel();
        let spawned = thread::Builder::new().name("kvrack-gpu-pin".into());
        let spawned = spawned.spawn(move || Pinner::default().serve(&requests));
        spawned.inspect_err(|error| tracing::warn!("the pool is not pinned: {error}")).ok()?;
        Some(sender)
    };
    REQUESTS.get_or_init(start).as_ref()
}

#[derive(Default)]
struct Pinner {
    /// Oldest first, which is the order in which the pool fills them.
    segments: Vec<Pinned>,
    waiters: Vec<oneshot::Sender<()>>,
    has_warned: bool,
}

struct Pinned {
    /// They drop before the handle, which keeps their memory mapped.
    pieces: Vec<Registration>,
    segment: Segment,
    device: Device,
    /// How many bytes, from its start, are pinned.
    bytes: usize,
    has_failed: bool,
}

impl Pinner {
    fn serve(mut self, requests: &mpsc::Receiver<Request>) {
        loop {
            requests.try_iter().for_each(|request| self.accept(request));
            let (has_unpinned, has_pinned) =
                (self.paced(Self::unpin_a_piece), self.paced(Self::pin_a_piece));
            if !has_unpinned && !has_pinned {
                self.waiters.clear();
                let idle = if self.segments.is_empty() { Duration::MAX } else { SWEEP };
                requests.recv_timeout(idle).into_iter().for_each(|request| self.accept(request));
            }
        }
    }

    fn accept(&mut self, request: Request) {
        match request {
            Request::Pin(segment, device) => {
                let pieces = Vec::new();
                self.segments.push(Pinned { pieces, segment, device, bytes: 0, has_failed: false });
            }
            Request::Finish(waiter) => self.waiters.push(waiter),
        }
    }

    /// `step` says whether it had anything to do, and so does this.
    fn paced(&mut self, step: fn(&mut Self) -> bool) -> bool {
        let started = Instant::now();
        let has_worked = step(self);
        self.waiters.retain(|waiter| !waiter.is_closed());
        if has_worked && self.waiters.is_empty() {
            thread::sleep((started.elapsed() * PAUSE_FACTOR).min(SWEEP));
        }
        has_worked
    }

    fn unpin_a_piece(&mut self) -> bool {
        let Some(index) = self.segments.iter().position(|it| it.segment.is_retired()) else {
            return false;
        };
        let Pinned { pieces, segment, .. } = &mut self.segments[index];
        if pieces.pop().is_none() {
            PINNED.lock().remove(&address(segment.span()));
            self.segments.remove(index);
        }
        true
    }

    fn pin_a_piece(&mut self) -> bool {
        let is_due = |it: &&mut Pinned| {
            it.bytes < it.segment.span().len() && !it.has_failed && !it.segment.is_retired()
        };
        let Some(next) = self.segments.iter_mut().find(is_due) else { return false };
        let span = next.segment.span();
        let start = span.cast::<u8>().map_addr(|start| start.saturating_add(next.bytes));
        let rest = span.len() - next.bytes;
        let len = rest.min(rest_of_piece(start.addr().get() as u64));
        // SAFETY: the piece lies in the segment, whose handle outlives the registration. That drops
        // only when no buffer is left in the segment, and every copy holds its buffer.
        match unsafe { next.device.register(NonNull::slice_from_raw_parts(start, len)) } {
            Ok(piece) => {
                next.pieces.push(piece);
                next.bytes += len;
                PINNED.lock().insert(address(span), address(span) + next.bytes);
            }
            Err(error) => {
                next.has_failed = true;
                if !std::mem::replace(&mut self.has_warned, true) {
                    let size = show_size(rest as u64);
                    tracing::warn!("cannot pin {size} of the pool, so copies are slower: {error}");
                }
            }
        }
        true
    }
}
