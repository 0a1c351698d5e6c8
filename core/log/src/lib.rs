//! A bounded queue of lines, and the thread that writes them. No caller ever waits for the output.
//!
//! Lines that find the queue full, or that the output refuses, are lost and counted.
#![forbid(unsafe_code)]

mod file;

use std::{
    io, mem,
    sync::{Arc, Condvar, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

pub use file::LogFile;
use kvrack_lock::Mutex;

/// How many bytes may wait, of a sink that [weighs](Sink::bytes) its lines.
const MAX_BYTES: usize = 1 << 20;

/// Where a log's lines go. Only the log's thread writes to it, so it may block.
pub trait Sink: Send + 'static {
    /// One line, in whatever form is cheapest for those who log.
    type Line: Send;
    /// How many lines may wait, beside the batch that the thread is writing.
    const MAX_LINES: usize;
    /// How long lines gather, where a wake-up for each would cost more than the line.
    const LINGER: Duration = Duration::ZERO;

    /// The memory that a line holds, where that has no bound of its own.
    fn bytes(_line: &Self::Line) -> usize {
        0
    }

    /// Writes at least the first of `lines`, and says how many it wrote.
    fn write(&mut self, lines: &[Self::Line]) -> io::Result<usize>;

    /// Tells the reader that `count` more lines were lost. After an error it is asked again.
    fn report_loss(&mut self, _count: u64) -> io::Result<()> {
        Ok(())
    }
}

/// When it is dropped, the thread writes what is left and ends.
pub struct Log<S: Sink>(Arc<Shared<S>>);

struct Shared<S: Sink> {
    queue: Mutex<Queue<S>>,
    changed: Condvar,
}

struct Queue<S: Sink> {
    /// It has room for all that may wait, so that no push allocates.
    lines: Vec<S::Line>,
    bytes: usize,
    /// Lines that the thread has taken, and that count as neither written nor lost yet.
    in_flight: u64,
    written: u64,
    lost: u64,
    /// Whether somebody waits for the lines, so that they should not linger.
    is_urgent: bool,
    /// Whether the thread has to be woken for a line. While lines keep coming, it looks by itself.
    is_asleep: bool,
    is_dropped: bool,
}

impl<S: Sink> Queue<S> {
    fn is_due(&self) -> bool {
        self.is_urgent || self.is_dropped || self.lines.len() >= S::MAX_LINES / 8
    }

    fn unwritten(&self) -> u64 {
        self.lines.len() as u64 + self.in_flight
    }
}

impl<S: Sink> Log<S> {
    /// Starts the thread. If `sink` fails, a warning calls the log `name`.
    pub fn start(name: String, sink: S) -> io::Result<Self> {
        let lines = Vec::with_capacity(S::MAX_LINES);
        let (bytes, in_flight, written, lost, is_urgent, is_asleep, is_dropped) =
            Default::default();
        let queue =
            Queue { lines, bytes, in_flight, written, lost, is_urgent, is_asleep, is_dropped };
        let shared = Arc::new(Shared { queue: queue.into(), changed: Condvar::new() });
        let writer = Writer { shared: shared.clone(), sink, reported: 0 };
        thread::Builder::new().name("kvrack-log".into()).spawn(move || writer.run(&name))?;
        Ok(Self(shared))
    }

    /// Queues the lines, and says whether there was room for all of them.
    pub fn push(&self, lines: impl IntoIterator<Item = S::Line>) -> bool {
        let mut queue = self.0.queue.lock();
        let (was_due, lost_before) = (queue.is_due(), queue.lost);
        for line in lines {
            if queue.lines.len() < S::MAX_LINES && queue.bytes < MAX_BYTES {
                queue.bytes += S::bytes(&line);
                queue.lines.push(line);
            } else {
                queue.lost += 1;
            }
        }
        let needs_waking = mem::take(&mut queue.is_asleep) || queue.is_due() != was_due;
        let had_room = queue.lost == lost_before;
        drop(queue);
        if needs_waking {
            self.0.changed.notify_all();
        }
        had_room
    }

    /// How many lines have been written, and how many lost.
    pub fn counts(&self) -> (u64, u64) {
        let queue = self.0.queue.lock();
        (queue.written, queue.lost)
    }

    /// Blocks until every line is written, or `timeout` has passed.
    pub fn flush(&self, timeout: Duration) {
        let mut queue = self.0.queue.lock();
        queue.is_urgent = true;
        self.0.changed.notify_all();
        self.0.wait(queue, timeout, |queue| queue.unwritten() == 0).is_urgent = false;
    }

    /// Gives up the lines that are not written yet, and counts them as lost.
    pub fn discard(&self) {
        let mut queue = self.0.queue.lock();
        queue.lost += queue.unwritten();
        (queue.in_flight, queue.bytes) = (0, 0);
        queue.lines.clear();
    }
}

impl<S: Sink> Drop for Log<S> {
    fn drop(&mut self) {
        self.0.queue.lock().is_dropped = true;
        self.0.changed.notify_all();
    }
}

impl<S: Sink> Shared<S> {
    fn wait<'a>(
        &self,
        queue: MutexGuard<'a, Queue<S>>,
        timeout: Duration,
        until: impl Fn(&mut Queue<S>) -> bool,
    ) -> MutexGuard<'a, Queue<S>> {
        let waited = self.changed.wait_timeout_while(queue, timeout, |queue| !until(queue));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Swaps the next lines into `batch`, and gives the lines lost so far. `None` is the end.
    fn take(&self, batch: &mut Vec<S::Line>) -> Option<u64> {
        batch.clear();
        let mut queue = self.wait(self.queue.lock(), S::LINGER, |queue| queue.is_due());
        if queue.lines.is_empty() {
            queue = self.wait(queue, Duration::MAX, |queue| {
                queue.is_asleep = queue.lines.is_empty() && !queue.is_dropped;
                !queue.is_asleep
            });
            queue = self.wait(queue, S::LINGER, |queue| queue.is_due());
        }
        mem::swap(batch, &mut queue.lines);
        (queue.in_flight, queue.bytes) = (batch.len() as u64, 0);
        (!batch.is_empty() || !queue.is_dropped).then_some(queue.lost)
    }
}

struct Writer<S: Sink> {
    shared: Arc<Shared<S>>,
    sink: S,
    /// How many lost lines the sink has been told of.
    reported: u64,
}

impl<S: Sink> Writer<S> {
    fn run(mut self, name: &str) {
        let (mut batch, mut is_failing) = (Vec::with_capacity(S::MAX_LINES), false);
        while let Some(lost) = self.shared.take(&mut batch) {
            let outcome = self.report_loss(lost).and_then(|()| self.write(&batch));
            if !mem::replace(&mut is_failing, outcome.is_err())
                && let Err(error) = outcome
            {
                tracing::warn!("{name} loses lines until it can write: {error}");
            }
            let mut queue = self.shared.queue.lock();
            queue.lost += mem::take(&mut queue.in_flight);
            self.shared.changed.notify_all();
        }
        // No further line will bring up the last losses.
        let lost = self.shared.queue.lock().lost;
        let _ = self.report_loss(lost);
    }

    fn report_loss(&mut self, lost: u64) -> io::Result<()> {
        if lost > self.reported {
            self.sink.report_loss(lost - self.reported)?;
            self.reported = lost;
        }
        Ok(())
    }

    /// Stops early if the lines are [discarded](Log::discard) meanwhile.
    fn write(&mut self, mut lines: &[S::Line]) -> io::Result<()> {
        while !lines.is_empty() {
            let count = self.sink.write(lines)?;
            let mut queue = self.shared.queue.lock();
            if queue.in_flight == 0 {
                break;
            }
            queue.in_flight -= count as u64;
            queue.written += count as u64;
            lines = &lines[count..];
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use super::*;

    /// Tells of each call, and ends a write only when the test lets it.
    struct Gated(Sender<String>, Receiver<io::Result<usize>>);

    impl Sink for Gated {
        type Line = String;
        const MAX_LINES: usize = 2;

        fn bytes(line: &String) -> usize {
            line.len()
        }

        fn write(&mut self, lines: &[String]) -> io::Result<usize> {
            self.0.send(lines[0].clone()).unwrap();
            self.1.recv().unwrap()
        }

        fn report_loss(&mut self, count: u64) -> io::Result<()> {
            self.0.send(format!("lost {count}")).map_err(io::Error::other)
        }
    }

    /// A log whose thread is in the middle of writing a line.
    fn stalled() -> (Log<Gated>, Receiver<String>, Sender<io::Result<usize>>) {
        let ((said, heard), (gate, outcomes)) = (channel(), channel());
        let log = Log::start("log".into(), Gated(said, outcomes)).unwrap();
        assert!(log.push(["first".into()]));
        assert_eq!(heard.recv().unwrap(), "first");
        (log, heard, gate)
    }

    #[test]
    fn lines_that_overflow_or_fail_are_counted_and_reported() {
        let (log, heard, gate) = stalled();
        assert!(!log.push(["a", "b", "c"].map(String::from)));
        for outcome in [Err(io::Error::other("full")), Ok(1), Ok(1)] {
            gate.send(outcome).unwrap();
        }
        log.flush(Duration::MAX);
        assert_eq!(log.counts(), (2, 2));
        drop(log);
        assert_eq!(Vec::from_iter(heard), ["lost 2", "a", "b"]);
    }

    #[test]
    fn a_flush_that_times_out_loses_nothing_and_a_discard_loses_the_rest() {
        let (log, heard, gate) = stalled();
        assert!(log.push(["x".repeat(MAX_BYTES)]) && !log.push(["over the bytes".into()]));
        log.flush(Duration::ZERO);
        assert_eq!(log.counts(), (0, 1));
        log.discard();
        gate.send(Ok(1)).unwrap();
        drop(log);
        assert_eq!(Vec::from_iter(heard), ["lost 3"]);
    }
}
