//! Lines that a thread of their own writes, so that a reader who has stalled holds up no one else.

use std::{
    io, mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

/// How much may wait. Further lines are dropped, and counted.
const MAX_BYTES: usize = 1 << 20;
/// How long a flush waits for the reader.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Backlog {
    waiting: Mutex<Waiting>,
    changed: Condvar,
}

#[derive(Default)]
struct Waiting {
    lines: Vec<String>,
    bytes: usize,
    dropped: u64,
    is_writing: bool,
}

impl Waiting {
    fn is_empty(&self) -> bool {
        self.lines.is_empty() && self.dropped == 0
    }
}

impl Backlog {
    /// `write` gets the lines in order, each batch with the number that were dropped after it.
    pub(super) fn start(write: impl Fn(&[String], u64) + Send + 'static) -> io::Result<Arc<Self>> {
        let backlog = Arc::new(Self::default());
        let shared = backlog.clone();
        thread::Builder::new().name("kvrack-log".into()).spawn(move || {
            loop {
                let Waiting { lines, dropped, .. } = shared.take();
                write(&lines, dropped);
            }
        })?;
        Ok(backlog)
    }

    pub(super) fn add(&self, line: &str) {
        let mut waiting = self.lock();
        if waiting.bytes < MAX_BYTES {
            waiting.bytes += line.len();
            waiting.lines.push(line.into());
        } else {
            waiting.dropped += 1;
        }
        self.changed.notify_all();
    }

    /// Waits until all is written, or the reader has taken too long.
    pub(super) fn flush(&self) {
        let is_behind = |waiting: &mut Waiting| waiting.is_writing || !waiting.is_empty();
        drop(self.changed.wait_timeout_while(self.lock(), PATIENCE, is_behind));
    }

    /// The next batch, given that the last has been written.
    fn take(&self) -> Waiting {
        let mut waiting = self.lock();
        waiting.is_writing = false;
        self.changed.notify_all();
        let woken = self.changed.wait_while(waiting, |waiting| waiting.is_empty());
        let mut waiting = woken.unwrap_or_else(PoisonError::into_inner);
        mem::replace(&mut waiting, Waiting { is_writing: true, ..Waiting::default() })
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
