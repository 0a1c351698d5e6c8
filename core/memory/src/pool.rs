//! Gives out buffers, and grows to its capacity.

use std::{
    io,
    ops::Range,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use kvrack_backend::{BufferMut, Error, MAX_PAYLOAD, Result, show_size};
use kvrack_lock::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, futures::Notified, watch},
};

use crate::{
    Numa,
    block::{Block, Segment},
    mapping::Mapping,
    placement::{HUGE_PAGE, Pages},
    space::{Space, padded},
};

/// Segments are about this share of the capacity: few enough for a file descriptor each, and small
/// enough that a lightly used pool takes little.
const SEGMENTS: u64 = 64;
const MAX_SEGMENT: u64 = MAX_PAYLOAD as u64;
/// How long the pool stays as it is after the system has refused it a segment.
const PAUSE: Duration = Duration::from_secs(1);

/// How a pool gets its memory.
#[derive(Clone, Debug, Default)]
pub struct PoolOptions {
    /// The most bytes that are ever mapped.
    pub capacity: u64,
    /// Map all of them at the start.
    pub preallocate: bool,
    /// Whether to use huge pages. `None` uses them where there are some.
    pub hugepages: Option<bool>,
    /// Where the pages lie.
    pub numa: Numa,
}

/// Why a pool has no buffer to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// A segment is on its way, and [`Pool::changed`] tells when it is there.
    Growing,
    /// Other buffers must go first.
    Full,
}

/// A pool's size in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// What it may grow to.
    pub capacity: u64,
    /// What it takes from the system.
    pub mapped: u64,
    /// What its buffers take, padding included.
    pub used: u64,
}

/// Aligned buffers out of a bounded amount of memory. A buffer returns when its last handle drops.
/// A clone is another handle to the same pool.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    epoch: u64,
    pub(crate) capacity: u64,
    pages: Pages,
    runtime: Handle,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Notify,
    retirements: watch::Sender<()>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) space: Space,
    segments_made: u64,
    growing: bool,
    refused_at: Option<Instant>,
}

impl Pool {
    /// A pool that grows on the blocking threads of `runtime`. It blocks while it preallocates.
    pub fn new(options: &PoolOptions, runtime: Handle) -> Result<Self> {
        let pages = Pages::resolve(options.hugepages, options.numa, options.capacity)?;
        let shared = Arc::new(Shared {
            epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            capacity: options.capacity - options.capacity % pages.granule(),
            pages,
            runtime,
            state: Mutex::default(),
            changed: Notify::new(),
            retirements: watch::Sender::new(()),
        });
        if options.preallocate {
            // The chunk size is not known yet. Long segments waste the least at their ends.
            for start in (0..shared.capacity).step_by(MAX_SEGMENT as usize) {
                shared.add_segment(MAX_SEGMENT.min(shared.capacity - start)).map_err(|error| {
                    let size = show_size(shared.capacity);
                    Error::config(format!("pool.preallocate: cannot get {size} of memory: {error}"))
                })?;
            }
        }
        Ok(Self(shared))
    }

    /// A buffer of 1 to [`MAX_PAYLOAD`] bytes, if that needs no wait. What it holds is arbitrary.
    pub fn reserve(&self, len: usize) -> Result<BufferMut, Shortage> {
        if len == 0 || len > MAX_PAYLOAD {
            return Err(Shortage::Full);
        }
        let mut state = self.0.state.lock();
        let block = state.space.allocate(len);
        // Growing ahead of need hides the time that faulting a segment in takes.
        let is_low = state.space.mapped - state.space.used < self.0.segment_len(padded(len)) / 2;
        let growth = (block.is_none() || is_low)
            .then(|| self.0.plan_growth(&mut state, padded(len), block.is_none()));
        let shortage = if state.growing { Shortage::Growing } else { Shortage::Full };
        drop(state);
        if let Some(growth) = growth.flatten() {
            self.0.runtime.spawn_blocking(growth);
        }
        block.map(Block::into_buffer).ok_or(shortage)
    }

    /// Resolves once a buffer has returned or the pool has grown, counting from this call.
    pub fn changed(&self) -> Notified<'_> {
        self.0.changed.notified()
    }

    /// What tells this pool from that of an earlier or later run.
    pub fn epoch(&self) -> u64 {
        self.0.epoch
    }

    /// The file of a segment, for another process to map as a [`View`](crate::View).
    pub fn export(&self, segment: u64) -> io::Result<OwnedFd> {
        let segment = self.0.state.lock().space.segment(segment);
        segment.ok_or(io::ErrorKind::NotFound)?.file.try_clone()
    }

    /// Whether the segment is part of the pool now. One that has retired never is again.
    pub fn has_segment(&self, segment: u64) -> bool {
        self.0.state.lock().space.segment(segment).is_some()
    }

    /// Changes whenever segments have retired, so that their views can be dropped.
    pub fn retirements(&self) -> watch::Receiver<()> {
        self.0.retirements.subscribe()
    }

    /// How large and how full it is.
    pub fn usage(&self) -> Usage {
        let space = &self.0.state.lock().space;
        Usage { capacity: self.0.capacity, mapped: space.mapped, used: space.used }
    }
}

impl Shared {
    pub(crate) fn release(&self, range: Range<u64>) {
        self.state.lock().space.release(range);
        self.changed.notify_waiters();
    }

    /// A whole number of buffers, since a cache's chunks are nearly all of one size.
    fn segment_len(&self, buffer: u64) -> u64 {
        let target = (self.capacity / SEGMENTS).clamp(HUGE_PAGE, MAX_SEGMENT);
        ((target / buffer).max(1) * buffer).next_multiple_of(self.pages.granule())
    }

    /// The blocking work that maps a segment for buffers of this size. If it is `needed`, empty
    /// segments, which must be too short, make way for it.
    fn plan_growth(
        self: &Arc<Self>,
        state: &mut State,
        buffer: u64,
        needed: bool,
    ) -> Option<impl FnOnce() + use<>> {
        let lacking = buffer.saturating_sub(self.capacity - state.space.mapped);
        let paused = state.refused_at.is_some_and(|at| at.elapsed() < PAUSE);
        if state.growing || paused || (lacking > 0 && !needed) {
            return None;
        }
        let retired = state.space.retire(lacking)?;
        let len = self.segment_len(buffer).min(self.capacity - state.space.mapped);
        state.growing = true;
        let pool = self.clone();
        Some(move || {
            for segment in retired {
                segment.discard();
                drop(segment);
                pool.retirements.send_replace(());
            }
            let refusal = pool.add_segment(len).err();
            if let Some(error) = &refusal {
                tracing::warn!("pool: cannot grow by {}: {error}", show_size(len));
            }
            let mut state = pool.state.lock();
            (state.growing, state.refused_at) = (false, refusal.map(|_| Instant::now()));
            drop(state);
            pool.changed.notify_waiters();
        })
    }

    fn add_segment(self: &Arc<Self>, len: u64) -> io::Result<()> {
        let (mapping, file) = Mapping::new(len as usize, &self.pages)?;
        let mut state = self.state.lock();
        let id = state.segments_made;
        state.segments_made += 1;
        state.space.add(Segment {
            epoch: self.epoch,
            id,
            mapping: Arc::new(mapping),
            file,
            pool: Arc::downgrade(self),
        });
        Ok(())
    }
}
