//! A bounded queue of lines, and the thread that writes them. No caller ever waits for the file.

use std::{
    io, mem,
    path::Path,
    sync::{Arc, Condvar, MutexGuard, PoisonError},
    thread,
    time::{Duration, SystemTime},
};

use kvrack_lock::Mutex;

use super::{
    file::LogFile,
    line::{Item, Line, Operation, Outcome, Printer},
};

/// How many lines may wait, beside those that the thread has in hand.
const BACKLOG: usize = 1 << 16;
/// So many are written at once, without lingering.
const PLENTY: usize = BACKLOG / 8;
/// Lines gather for this long, since a wake-up for each would cost more than the line.
const LINGER: Duration = Duration::from_millis(100);

/// When it is dropped, the thread writes what is left and ends.
pub(super) struct Log(Arc<Shared>);

struct Shared {
    tier: String,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// It has room for the whole backlog, so that no push allocates.
    lines: Vec<Line>,
    /// Lines that the thread has taken, and that count as neither written nor lost yet.
    in_hand: u64,
    written: u64,
    lost: u64,
    /// Whether somebody waits for the lines, so that they should not linger.
    is_urgent: bool,
    /// Whether the thread has to be woken for a line. While lines keep coming, it looks by itself.
    is_asleep: bool,
    is_dropped: bool,
}

impl Queue {
    fn is_due(&self) -> bool {
        self.is_urgent || self.is_dropped || self.lines.len() >= PLENTY
    }
}

impl Log {
    pub(super) fn open(path: &Path, tier: &str) -> io::Result<Self> {
        let (tier, file) = (serde_json::to_string(tier)?, LogFile::open(path)?);
        let printer = Printer::new(tier.clone());
        let queue = Mutex::new(Queue { lines: Vec::with_capacity(BACKLOG), ..Queue::default() });
        let shared = Arc::new(Shared { tier, queue, changed: Condvar::new() });
        let writer =
            Writer { shared: shared.clone(), file, printer, admitted: 0, is_failing: false };
        thread::Builder::new().name("kvrack-audit".into()).spawn(|| writer.run())?;
        Ok(Self(shared))
    }

    pub(super) fn push(&self, lines: impl Iterator<Item = Line>) {
        let mut queue = self.0.queue.lock();
        let was_due = queue.is_due();
        for line in lines {
            match queue.lines.len() < BACKLOG {
                true => queue.lines.push(line),
                false => queue.lost += 1,
            }
        }
        let is_news = mem::take(&mut queue.is_asleep) || queue.is_due() != was_due;
        drop(queue);
        if is_news {
            self.0.changed.notify_all();
        }
    }

    /// How many lines have been written, and how many lost.
    pub(super) fn counts(&self) -> (u64, u64) {
        let queue = self.0.queue.lock();
        (queue.written, queue.lost)
    }

    /// Blocks until every line is written. Those that are not within `patience` are lost.
    pub(super) fn drain(&self, patience: Duration) {
        let mut queue = self.0.queue.lock();
        queue.is_urgent = true;
        self.0.changed.notify_all();
        let unwritten = |queue: &Queue| queue.lines.len() as u64 + queue.in_hand;
        let mut queue = self.0.wait(queue, patience, |queue| unwritten(queue) == 0);
        let left = unwritten(&queue);
        (queue.lost, queue.in_hand, queue.is_urgent) = (queue.lost + left, 0, false);
        queue.lines.clear();
        let (lost, tier) = (queue.lost, &self.0.tier);
        drop(queue);
        if lost > 0 {
            tracing::warn!("tier {tier}: its audit has lost {lost} lines in all");
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.0.queue.lock().is_dropped = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn wait<'a>(
        &self,
        queue: MutexGuard<'a, Queue>,
        patience: Duration,
        until: impl Fn(&mut Queue) -> bool,
    ) -> MutexGuard<'a, Queue> {
        let waited = self.changed.wait_timeout_while(queue, patience, |queue| !until(queue));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Swaps the next lines into `batch`, and gives the lines lost so far. `None` is the end.
    fn take(&self, batch: &mut Vec<Line>) -> Option<u64> {
        batch.clear();
        let mut queue = self.wait(self.queue.lock(), LINGER, |queue| queue.is_due());
        if queue.lines.is_empty() {
            queue = self.wait(queue, Duration::MAX, |queue| {
                queue.is_asleep = queue.lines.is_empty() && !queue.is_dropped;
                !queue.is_asleep
            });
            queue = self.wait(queue, LINGER, |queue| queue.is_due());
        }
        mem::swap(batch, &mut queue.lines);
        queue.in_hand = batch.len() as u64;
        (!batch.is_empty() || !queue.is_dropped).then_some(queue.lost)
    }
}

struct Writer {
    shared: Arc<Shared>,
    file: LogFile,
    printer: Printer,
    /// How many lost lines the file has been told of.
    admitted: u64,
    is_failing: bool,
}

impl Writer {
    fn run(mut self) {
        let (mut batch, mut text) = (Vec::with_capacity(BACKLOG), Vec::new());
        while let Some(lost) = self.shared.take(&mut batch) {
            let outcome = (self.file.follow())
                .and_then(|()| self.admit(lost))
                .and_then(|()| self.write(&batch, &mut text));
            if !mem::replace(&mut self.is_failing, outcome.is_err())
                && let Err(error) = outcome
            {
                let tier = &self.shared.tier;
                tracing::warn!("tier {tier}: its audit loses lines until it can write: {error}");
            }
            let mut queue = self.shared.queue.lock();
            queue.lost += mem::take(&mut queue.in_hand);
            self.shared.changed.notify_all();
        }
        // No further line will bring up the last losses. A close has warned of them already.
        let lost = self.shared.queue.lock().lost;
        if lost > self.admitted {
            let _ = self.file.follow().and_then(|()| self.admit(lost));
        }
    }

    /// Tells the file of the lines that it has missed.
    fn admit(&mut self, lost: u64) -> io::Result<()> {
        let (count, tier) = (lost - self.admitted, &self.shared.tier);
        if count > 0 {
            let item = Item { count: Some(count), outcome: Outcome::Error, ..Item::default() };
            let (time, mut text) = (SystemTime::now(), Vec::new());
            let line = Line { time, operation: Operation::Lost, latency: Duration::ZERO, item };
            self.printer.print(&line, &mut text)?;
            self.file.append(&text)?;
            self.admitted = lost;
            tracing::warn!("tier {tier}: its audit has lost {count} lines");
        }
        Ok(())
    }

    fn write(&mut self, batch: &[Line], text: &mut Vec<u8>) -> io::Result<()> {
        text.clear();
        let mut count = 0;
        for line in batch {
            let whole = text.len();
            self.printer.print(line, text)?;
            if text.len() > self.file.stride() {
                if !self.append(&text[..whole], mem::take(&mut count))? {
                    return Ok(());
                }
                text.drain(..whole);
            }
            count += 1;
        }
        self.append(text, count).map(drop)
    }

    /// Says whether to go on, which it should not once a drain has given the lines up.
    fn append(&mut self, text: &[u8], lines: u64) -> io::Result<bool> {
        self.file.append(text)?;
        let mut queue = self.shared.queue.lock();
        let awaited = lines.min(queue.in_hand);
        queue.in_hand -= awaited;
        queue.written += awaited;
        Ok(queue.in_hand > 0)
    }
}
