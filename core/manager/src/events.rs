//! One ring of the latest stores, hits and removals. Listeners and the followers of a server all
//! read it, each from its own place, so none that is slow costs the cache anything.

use std::{
    collections::VecDeque,
    sync::Arc,
    thread::{self, Thread},
};

use kvrack_backend::{Change, Event, Key, Listener, Result};
use kvrack_lock::Mutex;
use tokio::sync::oneshot;

/// How many events a reader may fall behind before it loses some.
const BACKLOG: usize = 1 << 16;
/// The most that a reader takes at once.
const BATCH: usize = 1024;

/// One record in one tier.
#[derive(Clone, Copy)]
pub(crate) struct Holding {
    pub(crate) tier: u8,
    pub(crate) key: Key,
    pub(crate) len: u32,
}

/// A reader's place: how many events lie before it, and how many of those are no hits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Position {
    events: u64,
    pub(crate) changes: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Events(Arc<Mutex<Ring>>);

#[derive(Default)]
struct Ring {
    /// It stays empty while nobody reads it.
    entries: VecDeque<(Change, Holding)>,
    end: Position,
    readers: usize,
    /// Each listener's thread, and how many events it has taken or lost.
    listeners: Vec<(Thread, u64)>,
    lost: u64,
    is_closed: bool,
}

impl Ring {
    fn first(&self) -> u64 {
        self.end.events - self.entries.len() as u64
    }

    fn from(&self, event: u64) -> Option<Vec<(Change, Holding)>> {
        let skipped = event.checked_sub(self.first())? as usize;
        Some(self.entries.range(skipped..).take(BATCH).copied().collect())
    }

    fn join(&mut self) {
        self.readers += 1;
        self.entries.reserve_exact(BACKLOG - self.entries.len());
    }
}

impl Events {
    /// It is called under the manager's lock, which gives events their order.
    pub(crate) fn emit(&self, change: Change, holding: Holding) {
        let ring = &mut *self.0.lock();
        if change == Change::Hit && ring.listeners.is_empty() {
            return;
        }
        if ring.entries.len() == BACKLOG {
            let first = ring.first();
            ring.lost += ring.listeners.iter().filter(|(_, taken)| *taken <= first).count() as u64;
            ring.entries.pop_front();
        }
        ring.entries.extend((ring.readers > 0).then_some((change, holding)));
        ring.end.events += 1;
        ring.end.changes += u64::from(change != Change::Hit);
        ring.listeners.iter().for_each(|(thread, _)| thread.unpark());
    }

    /// The events that listeners were too slow for.
    pub(crate) fn lost(&self) -> u64 {
        self.0.lock().lost
    }

    pub(crate) fn end(&self) -> Position {
        self.0.lock().end
    }

    /// The next stores and removals, unless some are gone. It moves `position` past them.
    pub(crate) fn changes(&self, position: &mut Position) -> Option<Vec<(Change, Holding)>> {
        let mut changes = Vec::new();
        while changes.is_empty() {
            changes = self.0.lock().from(position.events)?;
            if changes.is_empty() {
                break;
            }
            position.events += changes.len() as u64;
            changes.retain(|(change, _)| *change != Change::Hit);
        }
        position.changes += changes.len() as u64;
        Some(changes)
    }

    pub(crate) fn join(&self) {
        self.0.lock().join();
    }

    pub(crate) fn leave(&self) {
        let mut ring = self.0.lock();
        ring.readers -= 1;
        if ring.readers == 0 {
            ring.entries = VecDeque::new();
        }
    }

    /// Runs a listener on a thread of its own. The result resolves when it has been dropped.
    pub(crate) fn listen(
        &self,
        mut listener: Box<dyn Listener>,
        tiers: Vec<Arc<str>>,
    ) -> Result<oneshot::Receiver<()>> {
        let (events, mut ring, (end, ended)) = (self.clone(), self.0.lock(), oneshot::channel());
        let (number, start) = (ring.listeners.len(), ring.end.events);
        let thread = thread::Builder::new().name("kvrack-listener".into()).spawn(move || {
            while let Some((lost, batch)) = events.wait_for_batch(number) {
                if lost > 0 {
                    listener.on_lost(lost);
                }
                for (change, Holding { tier, key, len }) in batch {
                    let tier = tiers[usize::from(tier)].clone();
                    listener.on_event(&Event::new(change, tier, key, len as usize));
                }
            }
            drop((listener, end));
        })?;
        ring.listeners.push((thread.thread().clone(), start));
        ring.join();
        Ok(ended)
    }

    /// Lets each listener end once it has heard all.
    pub(crate) fn close(&self) {
        let mut ring = self.0.lock();
        ring.is_closed = true;
        ring.listeners.iter().for_each(|(thread, _)| thread.unpark());
    }

    /// How many events a listener has lost, and those that follow.
    fn wait_for_batch(&self, listener: usize) -> Option<(u64, Vec<(Change, Holding)>)> {
        loop {
            let mut ring = self.0.lock();
            let taken = ring.listeners[listener].1;
            let start = taken.max(ring.first());
            if let Some(batch) = ring.from(start).filter(|batch| !batch.is_empty()) {
                ring.listeners[listener].1 = start + batch.len() as u64;
                return Some((start - taken, batch));
            } else if ring.is_closed {
                return None;
            }
            drop(ring);
            thread::park();
        }
    }
}
