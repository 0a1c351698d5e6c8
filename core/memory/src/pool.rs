//! Gives out buffers, and grows to its capacity.

use std::{
    collections::BTreeSet,
    io,
    ops::Range,
    os::fd::OwnedFd,
    sync::{Arc, Weak},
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
    block::{Block, Owner, Segment},
    elastic::{PageBudget, Pages},
    mapping::Mapping,
    placement::{HUGE_PAGE, Paging},
    space::{MAX_SEGMENT, SEGMENTS, Space, padded},
};

/// How long the pool stays as it is after the system has refused it a segment.
const PAUSE: Duration = Duration::from_secs(1);
/// The free memory that [`Pool::grow_ahead`] keeps mapped. Pinning it takes about a second.
const HEADROOM: u64 = 2 << 30;

/// How a pool gets its memory.
#[derive(Clone, Debug, Default)]
pub struct PoolOptions {
    /// The most bytes that are mapped, until a [`resize`](Pool::resize).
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
    /// Memory is on its way: a new segment, or a part that is being [wiped](Pool::wipe).
    /// [`Pool::changed`] tells when it is there.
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
    /// What further buffers could take, if none of it lay scattered.
    pub spare: u64,
    /// The segments that a shrink has given up, and that a buffer or a handle still holds.
    pub retiring: u64,
}

/// Aligned buffers out of a bounded amount of memory. A buffer returns when its last handle drops.
/// A clone is another handle to the same pool.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    epoch: u64,
    preallocates: bool,
    pub(crate) paging: Paging,
    pub(crate) runtime: Handle,
    pub(crate) state: Mutex<State>,
    pub(crate) changed: Notify,
    pub(crate) retirements: watch::Sender<()>,
    /// Wipes take turns.
    pub(crate) wiping: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) struct State {
    pub(crate) space: Space,
    pub(crate) segments_made: u64,
    /// How many segments are on their way.
    coming: usize,
    /// The segments that a shrink has retired, and their lengths.
    pub(crate) retired: Vec<(Weak<Mapping>, u64)>,
    refused_at: Option<Instant>,
    /// The NUMA nodes that buffers have been asked for.
    wanted_nodes: BTreeSet<u32>,
}

impl Pool {
    /// A pool that grows on the blocking threads of `runtime`. It blocks while it preallocates.
    pub fn new(options: &PoolOptions, runtime: Handle) -> Result<Self> {
        let paging = Paging::resolve(options.hugepages, options.numa, options.capacity)?;
        let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let pool = Self::empty(options, paging, epoch, runtime)?;
        pool.0.preallocate().map_err(|error| {
            let size = show_size(options.capacity);
            Error::config(format!("pool.preallocate: cannot get {size} of memory: {error}"))
        })?;
        Ok(pool)
    }

    /// A pool with no segment yet.
    pub(crate) fn empty(
        options: &PoolOptions,
        paging: Paging,
        epoch: u64,
        runtime: Handle,
    ) -> Result<Self> {
        let granule = paging.granule() as usize;
        let space =
            Space::new(PageBudget::with_page_size(options.capacity as usize / granule, granule)?);
        let state = State {
            space,
            segments_made: 0,
            coming: 0,
            retired: Vec::new(),
            refused_at: None,
            wanted_nodes: BTreeSet::new(),
        };
        let shared = Arc::new(Shared {
            epoch,
            preallocates: options.preallocate,
            paging,
            runtime,
            state: Mutex::new(state),
            changed: Notify::new(),
            retirements: watch::Sender::new(()),
            wiping: Arc::default(),
        });
        Ok(Self(shared))
    }

    /// A buffer of 1 to [`MAX_PAYLOAD`] bytes, if that needs no wait. What it holds is arbitrary.
    pub fn reserve(&self, len: usize) -> Result<BufferMut, Shortage> {
        self.reserve_near(len, None)
    }

    /// The same, from the memory of a NUMA node if that has room. The pool grows on that node.
    pub fn reserve_near(&self, len: usize, node: Option<u32>) -> Result<BufferMut, Shortage> {
        if len == 0 || len > MAX_PAYLOAD {
            return Err(Shortage::Full);
        }
        let mut state = self.0.state.lock();
        if state.space.is_frozen() {
            return Err(Shortage::Growing);
        }
        let nodes = &self.0.paging.nodes;
        let node = node.filter(|node| nodes.len() > 1 && nodes.contains(node));
        state.wanted_nodes.extend(node);
        let block = state.space.allocate(len, node);
        let awaits_wipe = block.is_none() && state.space.awaits_wipe(padded(len));
        let is_needed = block.is_none() && !awaits_wipe;
        // Growing ahead of need hides the time that faulting a segment in takes.
        let is_low = state.space.unmapped() > 0
            && state.space.available(node) < self.0.segment_len(&state, padded(len)) / 2;
        let growth = (is_needed || is_low)
            .then(|| self.0.plan_growth(&mut state, padded(len), is_needed, node));
        let shortage =
            if state.coming > 0 || awaits_wipe { Shortage::Growing } else { Shortage::Full };
        drop(state);
        if let Some(growth) = growth.flatten() {
            self.0.runtime.spawn_blocking(growth);
        }
        block.map(Block::into_buffer).ok_or(shortage)
    }

    /// Adds a segment for buffers of `len` bytes if little is free, and waits for it. A GPU's client
    /// asks for this, so that it can pin memory before any buffer lies there.
    pub async fn grow_ahead(&self, len: usize) {
        let (growth, before) = {
            let mut state = self.0.state.lock();
            let node = self.0.neediest_node(&state);
            let counted = node.filter(|_| !state.wanted_nodes.is_empty());
            let is_low = len <= MAX_PAYLOAD && state.space.available(counted) < HEADROOM;
            let growth = is_low.then(|| self.0.plan_growth(&mut state, padded(len), false, node));
            (growth.flatten(), state.segments_made)
        };
        if let Some(growth) = growth {
            self.0.runtime.spawn_blocking(growth);
        }
        self.wait_while(|state| state.coming > 0 && state.segments_made == before).await;
    }

    /// Waits until a preallocated pool has the segments that are on their way. A resize or a sweep
    /// maps only what no [`reserve`](Self::reserve) has begun to map.
    pub async fn preallocated(&self) {
        self.wait_while(|state| self.0.preallocates && state.coming > 0).await;
    }

    pub(crate) async fn wait_while(&self, is_waiting: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed();
            if !is_waiting(&self.0.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// The segments that buffers may come from, oldest first.
    pub fn segments(&self) -> Vec<kvrack_backend::Segment> {
        self.0.state.lock().space.staying().map(Segment::handle).collect()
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

    /// A handle to a segment, even one that is leaving.
    pub fn segment(&self, id: u64) -> Option<kvrack_backend::Segment> {
        self.0.state.lock().space.segment(id).map(|segment| segment.handle())
    }

    /// Whether the segment is part of the pool now. One that has retired never is again.
    pub fn has_segment(&self, segment: u64) -> bool {
        self.0.state.lock().space.segment(segment).is_some()
    }

    /// Changes whenever segments have retired, so that their views can be dropped, and with the
    /// capacity.
    pub fn retirements(&self) -> watch::Receiver<()> {
        self.0.retirements.subscribe()
    }

    /// How large and how full it is.
    pub fn usage(&self) -> Usage {
        let State { space, retired, .. } = &*self.0.state.lock();
        let held = retired.iter().filter(|(mapping, _)| mapping.strong_count() > 0);
        Usage {
            capacity: space.capacity(),
            mapped: space.mapped(),
            used: space.used - space.quarantine.bytes(),
            spare: space.spare(),
            retiring: space.leaving_bytes() + held.map(|(_, len)| len).sum::<u64>(),
        }
    }

    /// What it may grow to.
    pub fn capacity(&self) -> u64 {
        self.0.state.lock().space.capacity()
    }
}

impl State {
    fn claim(&mut self, bytes: u64) -> Option<Pages> {
        self.space.claim(bytes).inspect(|_| self.coming += 1)
    }
}

impl Owner for Shared {
    fn release(self: Arc<Self>, range: Range<u64>) {
        let needs_thread = self.state.lock().space.release(range);
        self.changed.notify_waiters();
        if needs_thread {
            self.runtime.clone().spawn_blocking(move || self.zero_quarantine());
        }
    }
}

impl Shared {
    /// A whole number of buffers, since a cache's chunks are nearly all of one size.
    fn segment_len(&self, state: &State, buffer: u64) -> u64 {
        let target = (state.space.capacity() / SEGMENTS).clamp(HUGE_PAGE, MAX_SEGMENT);
        ((target / buffer).max(1) * buffer).next_multiple_of(self.paging.granule())
    }

    /// The node with the least free memory, among those that are in use if any are.
    fn neediest_node(&self, state: &State) -> Option<u32> {
        let is_wanted =
            |node: &u32| state.wanted_nodes.is_empty() || state.wanted_nodes.contains(node);
        let nodes = self.paging.nodes.iter().copied().filter(is_wanted);
        nodes.min_by_key(|node| state.space.available(Some(*node)))
    }

    /// The blocking work that maps a segment for buffers of this size. If it is `needed`, empty
    /// segments, which must be too short, make way for it.
    fn plan_growth(
        self: &Arc<Self>,
        state: &mut State,
        buffer: u64,
        needed: bool,
        node: Option<u32>,
    ) -> Option<impl FnOnce() + use<>> {
        let lacking = buffer.saturating_sub(state.space.unmapped());
        let paused = state.refused_at.is_some_and(|at| at.elapsed() < PAUSE);
        if state.coming > 0 || paused || (lacking > 0 && !needed) {
            return None;
        }
        let retired = state.space.retire(lacking)?;
        let len = self.segment_len(state, buffer);
        let pages = state.claim(len)?;
        let (pool, node) = (self.clone(), node.or_else(|| self.neediest_node(state)));
        Some(move || {
            pool.discard(retired);
            let len = pool.len_of(&pages);
            if let Err(error) = pool.add_segment(pages, node) {
                tracing::warn!("pool: cannot grow by {}: {error}", show_size(len));
            }
        })
    }

    /// Frees the pages of segments that have retired, and tells those who map or register them.
    pub(crate) fn discard(&self, retired: Vec<Arc<Segment>>) {
        for segment in retired {
            segment.discard();
            drop(segment);
            self.retirements.send_replace(());
        }
    }

    /// Maps all that the capacity allows, if the options say so.
    pub(crate) fn preallocate(self: &Arc<Self>) -> io::Result<()> {
        // The chunk size is not known yet. Long segments waste the least at their ends.
        let claim = || self.state.lock().claim(MAX_SEGMENT);
        while let Some(pages) = self.preallocates.then(claim).flatten() {
            let node = self.neediest_node(&self.state.lock());
            self.add_segment(pages, node)?;
        }
        Ok(())
    }

    fn len_of(&self, pages: &Pages) -> u64 {
        pages.count() as u64 * self.paging.granule()
    }

    /// Maps a segment that has been [claimed](State::claim).
    fn add_segment(self: &Arc<Self>, pages: Pages, node: Option<u32>) -> io::Result<()> {
        let made = Mapping::new(self.len_of(&pages) as usize, &self.paging, node);
        let mut state = self.state.lock();
        state.coming -= 1;
        state.refused_at = made.is_err().then(Instant::now);
        let added = made.map(|(mapping, file)| {
            let (id, pool) = (state.segments_made, Arc::<Self>::downgrade(self));
            state.segments_made += 1;
            state.space.add(
                Segment { epoch: self.epoch, id, mapping: mapping.into(), file, node, pool },
                pages,
            );
        });
        drop(state);
        self.changed.notify_waiters();
        added
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// The machine may lack the second node. The kernel then places those segments itself.
    fn on_two_nodes(capacity: u64) -> Pool {
        let options = PoolOptions { capacity, ..PoolOptions::default() };
        let paging = Paging::resolve(Some(false), Numa::Off, capacity).map(|mut paging| {
            paging.nodes = vec![0, 1];
            paging
        });
        Pool::empty(&options, paging.unwrap(), 0, Handle::current()).unwrap()
    }

    async fn reserve(pool: &Pool, node: u32) -> (BufferMut, Option<u32>) {
        loop {
            pool.wait_while(|state| state.coming > 0).await;
            if let Ok(buffer) = pool.reserve_near(MIB / 4, Some(node)) {
                let segment =
                    pool.0.state.lock().space.segment(buffer.placement().unwrap().segment);
                return (buffer, segment.unwrap().node);
            }
        }
    }

    #[tokio::test]
    async fn a_client_gets_its_own_nodes_memory_and_the_others_once_that_has_none() {
        let (pool, mut held) = (on_two_nodes(8 << 20), Vec::new());
        // The first buffer of a node may come from the other, while its own segment is on its way.
        for node in [0, 1] {
            drop(reserve(&pool, node).await);
        }
        for node in [0, 1, 1, 0].repeat(8) {
            let (buffer, placed) = reserve(&pool, node).await;
            assert_eq!(placed, Some(node));
            held.push(buffer);
        }
        held.drain(..2);
        assert_eq!(reserve(&pool, 1).await.1, Some(1));
        let (_own, other) = (reserve(&pool, 0).await, reserve(&pool, 0).await);
        assert_eq!(other.1, Some(1));
    }

    #[tokio::test]
    async fn the_kernel_tells_on_which_node_a_segment_lies() {
        let (mapping, _file) = Mapping::new(MIB, &on_two_nodes(0).0.paging, Some(0)).unwrap();
        // A sandbox may refuse the question.
        let is_refused = || io::Error::last_os_error().kind() != io::ErrorKind::InvalidInput;
        assert!(mapping.node().map_or_else(is_refused, |node| node == 0));
    }
}
