//! One store or load, with several chunks in flight.
//!
//! It waits for memory only when it holds no buffer. So a pool with room for one chunk is
//! enough, and nothing is evicted for a buffer that was about to come back.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc, time::Duration};

use kvrack_backend::{Buffer, Location, Result, Segment};
use kvrack_cuda::{Direction, Place, Task, Tuning};
use kvrack_manager::{
    Load, Manager, Slot, Store,
    service::{self, Loading, Staging, Storing},
};

use super::{OnDevice, device::check_process, in_flight::InFlight, pinning};
use crate::{Layout, layout::Parts, memory::Owners};

pub(crate) struct Transfer<'a> {
    pub(crate) manager: &'a Manager,
    pub(crate) layout: &'a Layout,
    pub(crate) memory: &'a OnDevice,
    pub(crate) owners: &'a Owners,
    pub(crate) options: Options,
}

/// What a transfer deals with next.
enum Step<T> {
    /// The manager has given a buffer.
    Start(T),
    /// The oldest copy has ended.
    Ended(T),
    Done,
}

impl Transfer<'_> {
    /// `block_ids` start at the chunk `first`.
    pub(crate) async fn store(
        &self,
        store: Store,
        first: usize,
        block_ids: &[u32],
    ) -> Result<usize> {
        check_process()?;
        let (mut store, mut copies) = (service::storing(store), self.no_copies());
        if let Some(staging) = self.staging().await {
            store.stage(staging);
        }
        let gathered = self.gather(&mut *store, &mut copies, first, block_ids).await;
        copies.stop().await.and(gathered)?;
        store.finish().await
    }

    /// Says how many blocks are valid.
    pub(crate) async fn load(&self, load: Load, mut parts: Parts<'_>) -> Result<usize> {
        check_process()?;
        let (mut load, mut copies) = (service::loading(load), self.no_copies());
        if let Some(staging) = self.staging().await {
            load.stage(staging);
        }
        let scattered = self.scatter(&mut *load, &mut copies, &mut parts).await;
        copies.stop().await.and(scattered).map(|()| parts.taken())
    }

    fn no_copies<T: Send + 'static>(&self) -> InFlight<'_, T> {
        InFlight::new(self.memory, self.owners, self.options.deadline)
    }

    async fn staging(&self) -> Option<Arc<dyn Staging>> {
        let is_wanted = service::of(self.manager).wants_staging();
        if is_wanted { self.memory.gpu.staging().await } else { None }
    }

    async fn gather(
        &self,
        store: &mut dyn Storing,
        copies: &mut InFlight<'_, Slot>,
        first: usize,
        block_ids: &[u32],
    ) -> Result<()> {
        let each = self.layout.chunk_blocks();
        loop {
            let step = match copies.len() {
                0 => store.next().await.map_or(Step::Done, Step::Start),
                in_flight => next_step(copies, store.next_ahead(in_flight)).await?,
            };
            let slot = match step {
                Step::Start(slot) => slot,
                Step::Ended(slot) => {
                    store.commit(slot);
                    continue;
                }
                Step::Done => return Ok(()),
            };
            let (buffer, blocks) =
                (&slot.buffer, &block_ids[(slot.index - first) * each..][..each]);
            self.layout.check_chunk_len(slot.index, buffer.len())?;
            let place = self.place(buffer.location(), buffer.segment());
            let mut task = self.task(Direction::Gather, buffer.span(), place, 0, blocks);
            if buffer.location() != Location::Host {
                task.padding = buffer.span().len() - buffer.len();
            }
            // SAFETY: the slot is the only handle to a buffer of the chunk's length. The blocks are
            // this call's by the promise made to `PagedMemory::on_device`.
            unsafe { copies.start(task, slot) }?;
        }
    }

    async fn scatter(
        &self,
        load: &mut dyn Loading,
        copies: &mut InFlight<'_, Buffer>,
        parts: &mut Parts<'_>,
    ) -> Result<()> {
        loop {
            let step = match copies.len() {
                _ if parts.is_empty() => copies.oldest().await?.map_or(Step::Done, Step::Ended),
                0 => load.next().await.map_or(Step::Done, Step::Start),
                in_flight => next_step(copies, load.next_ahead(in_flight)).await?,
            };
            let chunk = match step {
                Step::Start(chunk) => chunk,
                Step::Ended(_) => continue,
                Step::Done => return Ok(()),
            };
            let (skipped, blocks) = parts.take(chunk.len())?;
            let place = self.place(chunk.location(), chunk.segment());
            let task = self.task(Direction::Scatter, chunk.span(), place, skipped, blocks);
            // SAFETY: the buffer is sealed, and has the chunk's length. The blocks are as above.
            unsafe { copies.start(task, chunk) }?;
        }
    }

    /// A segment that is new is pinned for later copies.
    ///
    /// It stays pinned until it retires, which it cannot while a copy holds a buffer of it.
    fn place(&self, location: Location, segment: Option<Segment>) -> Place {
        if let Location::Cuda(ordinal) = location {
            return Place::Device(ordinal);
        }
        if let Some(segment) = segment.filter(|_| self.options.pins_pool) {
            pinning::add(&segment, self.memory.gpu.device);
        }
        Place::Host
    }

    fn task(
        &self,
        direction: Direction,
        span: NonNull<[u8]>,
        place: Place,
        skipped: usize,
        block_ids: &[u32],
    ) -> Task {
        Task {
            direction,
            pages: self.memory.pages.clone(),
            block_ids: block_ids.to_vec(),
            chunk: span.cast::<u8>().expose_provenance().get() as u64,
            place,
            chunk_blocks: self.layout.chunk_blocks(),
            skipped,
            padding: 0,
            tuning: self.options.tuning,
        }
    }
}

/// Whichever comes first: the end of the oldest copy, or a further buffer if there is room for one.
async fn next_step<T: Send + 'static>(
    copies: &mut InFlight<'_, T>,
    further: impl Future<Output = Option<T>>,
) -> Result<Step<T>> {
    let has_room = copies.has_room();
    tokio::select! {
        biased;
        ended = copies.oldest() => Ok(ended?.map_or(Step::Done, Step::Ended)),
        Some(buffer) = further, if has_room => Ok(Step::Start(buffer)),
    }
}

/// How a connector copies on a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) tuning: Tuning,
    pub(crate) pins_pool: bool,
    /// How long one copy may take, with its wait for the engine's stream.
    pub(crate) deadline: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self { tuning: Tuning::default(), pins_pool: true, deadline: Duration::from_secs(60) }
    }
}
