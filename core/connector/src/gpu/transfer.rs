//! One store or load, with several chunks in flight.
//!
//! It waits for the manager only when it holds no buffer. So a pool with room for one chunk is
//! enough, and nothing is evicted for a buffer that was about to come back.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc};

use kvrack_backend::{Buffer, Location, Result, Segment};
use kvrack_cuda::{Direction, Place, Task};
use kvrack_manager::{
    Load, Manager, Slot, Store,
    service::{self, Loading, Staging, Storing},
};

use super::{OnDevice, device::check_process, flight::Flight, pins};
use crate::{Layout, connector::Parts};

pub(crate) struct Transfer<'a> {
    pub(crate) manager: &'a Manager,
    pub(crate) layout: &'a Layout,
    pub(crate) memory: &'a OnDevice,
    pub(crate) kernel_threshold: usize,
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
        let (mut store, mut flight) = (service::storing(store), Flight::new(self.memory.gpu));
        if let Some(staging) = self.staging().await {
            store.stage(staging);
        }
        let gathered = self.gather(&mut *store, &mut flight, first, block_ids).await;
        flight.abandon().await;
        gathered?;
        store.finish().await
    }

    /// Says how many blocks are valid.
    pub(crate) async fn load(&self, load: Load, mut parts: Parts<'_>) -> Result<usize> {
        check_process()?;
        let (mut load, mut flight) = (service::loading(load), Flight::new(self.memory.gpu));
        if let Some(staging) = self.staging().await {
            load.stage(staging);
        }
        let scattered = self.scatter(&mut *load, &mut flight, &mut parts).await;
        flight.abandon().await;
        scattered.map(|()| parts.taken())
    }

    async fn staging(&self) -> Option<Arc<dyn Staging>> {
        let is_wanted = service::of(self.manager).wants_staging();
        if is_wanted { self.memory.gpu.staging().await } else { None }
    }

    async fn gather(
        &self,
        store: &mut dyn Storing,
        flight: &mut Flight<Slot>,
        first: usize,
        block_ids: &[u32],
    ) -> Result<()> {
        let each = self.layout.chunk_blocks();
        loop {
            let slot = match flight.is_empty() {
                true => store.next().await,
                false => flight.has_room().then(|| store.try_next()).flatten(),
            };
            let Some(slot) = slot else {
                let Some(filled) = flight.land().await else { return Ok(()) };
                store.commit(filled?);
                continue;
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
            unsafe { flight.start(task, slot) }?;
        }
    }

    async fn scatter(
        &self,
        load: &mut dyn Loading,
        flight: &mut Flight<Buffer>,
        parts: &mut Parts<'_>,
    ) -> Result<()> {
        loop {
            let chunk = match (parts.is_empty(), flight.is_empty()) {
                (true, _) => None,
                (false, true) => load.next().await,
                // This also starts the reads of later chunks, which go on during the wait below.
                (false, false) => flight.has_room().then(|| load.try_next()).flatten(),
            };
            let Some(chunk) = chunk else {
                let Some(emptied) = flight.land().await else { return Ok(()) };
                drop(emptied?);
                continue;
            };
            let (skipped, blocks) = parts.take(chunk.len())?;
            let place = self.place(chunk.location(), chunk.segment());
            let task = self.task(Direction::Scatter, chunk.span(), place, skipped, blocks);
            // SAFETY: the buffer is sealed, and has the chunk's length. The blocks are as above.
            unsafe { flight.start(task, chunk) }?;
        }
    }

    /// A segment stays pinned until it retires, which it cannot while a copy holds a buffer of it.
    fn place(&self, location: Location, segment: Option<Segment>) -> Place {
        match (location, segment) {
            (Location::Cuda(ordinal), _) => Place::Device(ordinal),
            (_, Some(it)) if pins::is_pinned(&it, self.memory.gpu.device) => Place::Pinned,
            _ => Place::Pageable,
        }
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
            after: self.memory.after.iter().map(|(_, event)| event.clone()).collect(),
            kernel_threshold: self.kernel_threshold,
        }
    }
}
