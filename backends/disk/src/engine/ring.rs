//! The io_uring queue: one thread that owns a ring and keeps it full.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    thread,
    time::Duration,
};

use io_uring::{IoUring, opcode, squeue, types::Fd};
use kvrack_lock::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use tokio::sync::oneshot;

use super::{piece::Piece, threads::Joined};

/// Pieces in flight in each direction. Reads never wait behind a backlog of writes.
const DEPTH: usize = 64;
/// Bytes in flight in each direction. Some devices finish all that they have at the same moment;
/// what waits here then keeps them busy while the callers make more.
const BYTES: usize = 60 << 20;
/// The tag of the request that waits for the bell. Any other is a position in `in_flight`.
const BELL: u64 = u64::MAX;

pub(super) struct Ring {
    inbox: Arc<Inbox>,
    _thread: Joined,
}

struct Inbox {
    /// `None` asks the thread to end once it has nothing in flight.
    pieces: Mutex<Option<Vec<Piece>>>,
    bell: OwnedFd,
}

impl Inbox {
    fn ring_bell(&self) {
        // It fails only with its counter at the maximum, and then it is ringing already.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }
}

impl Ring {
    /// Fails where the kernel or a sandbox refuses io_uring.
    pub(super) async fn start() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let inbox = Arc::new(Inbox { pieces: Mutex::new(Some(Vec::new())), bell });
        let ((report, started), shared) = (oneshot::channel(), inbox.clone());
        let thread = Joined::spawn("kvrack-ring", move || match Driver::new(shared) {
            Ok(driver) => {
                let _ = report.send(Ok(()));
                driver.run();
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        let ring = Self { inbox, _thread: thread };
        started.await.map_err(io::Error::other)?.map(|()| ring)
    }

    pub(super) fn submit(&self, pieces: Vec<Piece>) {
        let was_empty = self.inbox.pieces.lock().as_mut().is_some_and(|waiting| {
            let was_empty = waiting.is_empty();
            waiting.extend(pieces);
            was_empty
        });
        if was_empty {
            self.inbox.ring_bell();
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let unstarted = self.inbox.pieces.lock().take();
        drop(unstarted);
        self.inbox.ring_bell();
    }
}

#[derive(Default)]
struct IoQueue {
    backlog: VecDeque<Piece>,
    in_flight: usize,
    bytes: usize,
}

struct Driver {
    ring: IoUring,
    inbox: Arc<Inbox>,
    is_open: bool,
    /// By direction.
    queues: [IoQueue; 2],
    /// The kernel may use a piece's memory for as long as it is here.
    in_flight: Vec<Option<Piece>>,
    vacant: Vec<usize>,
}

impl Driver {
    fn new(inbox: Arc<Inbox>) -> io::Result<Self> {
        // Room for both directions and the bell, so that neither ring can overflow.
        let entries = 2 * DEPTH as u32 + 1;
        // Since Linux 6.1, completions can wait for this thread and need not interrupt it.
        let tuned = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(entries);
        let mut driver = Self {
            ring: tuned.or_else(|_| IoUring::new(entries))?,
            inbox,
            is_open: true,
            queues: Default::default(),
            in_flight: (0..2 * DEPTH).map(|_| None).collect(),
            vacant: (0..2 * DEPTH).collect(),
        };
        // A sandbox may allow making a ring and not entering it.
        driver.read_inbox();
        driver.ring.submit()?;
        Ok(driver)
    }

    fn run(mut self) {
        let mut completed = Vec::new();
        while self.is_open || self.queues.iter().any(|queue| queue.in_flight > 0) {
            // Requests in flight cannot be given up, so a kernel short of memory is waited for.
            if self.ring.submit_and_wait(1).is_err() {
                thread::sleep(Duration::from_millis(1));
            }
            completed.extend(self.ring.completion().map(|it| (it.user_data(), it.result())));
            for (tag, result) in completed.drain(..) {
                match tag {
                    BELL => self.read_inbox(),
                    position => self.complete(position as usize, result),
                }
            }
            self.fill();
        }
    }

    fn read_inbox(&mut self) {
        // The bell is silenced first, so that whatever comes after this look rings it again.
        let _ = rustix::io::read(&self.inbox.bell, &mut [0; 8]);
        let Some(pieces) = self.inbox.pieces.lock().as_mut().map(std::mem::take) else {
            self.is_open = false;
            return;
        };
        for piece in pieces {
            self.queues[piece.direction() as usize].backlog.push_back(piece);
        }
        let wait = opcode::PollAdd::new(Fd(self.inbox.bell.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(&wait.build().user_data(BELL)) };
    }

    fn complete(&mut self, position: usize, result: i32) {
        let Some(piece) = self.in_flight[position].take() else { return };
        self.vacant.push(position);
        let queue = &mut self.queues[piece.direction() as usize];
        queue.in_flight -= 1;
        queue.bytes -= piece.len();
        let outcome = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        if let Some(rest) = piece.advance(outcome) {
            queue.backlog.push_front(rest);
        }
    }

    fn fill(&mut self) {
        for queue in 0..self.queues.len() {
            while self.queues[queue].in_flight < DEPTH
                && self.queues[queue].bytes < BYTES
                && let Some(piece) = self.queues[queue].backlog.pop_front()
                && let Some(position) = self.vacant.pop()
            {
                self.queues[queue].in_flight += 1;
                self.queues[queue].bytes += piece.len();
                let request = self.in_flight[position].insert(piece).request();
                // SAFETY: the piece stays in `in_flight`, untouched, until the request completes,
                // and `run` does not return before that.
                unsafe { self.push(&request.user_data(position as u64)) };
            }
        }
    }

    /// # Safety
    ///
    /// All that `request` refers to must stay valid until it has completed.
    unsafe fn push(&mut self, request: &squeue::Entry) {
        // SAFETY: the caller's promise.
        let pushed = unsafe { self.ring.submission().push(request) };
        debug_assert!(pushed.is_ok(), "the queue has room for all that can be in flight");
    }
}
