//! Stores and loads: the manager's buffers on one side, a gather or a scatter on the other.
//!
//! A copy of host memory runs within the caller's own poll, in short steps with a yield between
//! them. So a small chunk meets no other thread, a large one keeps no task of the runtime waiting
//! for long, and a future that is dropped, or even leaked, leaves nothing behind that could touch
//! the engine. Device memory is left to [`gpu`].

use std::{io, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Error, Result};
use kvrack_kernels::{Copier, Transfer};
use kvrack_manager::{Chain, Lease, Manager, Wait};

use crate::{
    Layout, PagedMemory, PinnedPool,
    gpu::{self, OnDevice},
    layout::{Parts, refused},
    memory::{Owners, Side},
};

/// Small chunks that never wait yield after this many bytes in all.
const YIELD_BYTES: usize = 4 << 20;

/// Stores an engine's blocks as chunks, and loads them back. A clone shares the threads.
///
/// Dropping a store or a load of device memory blocks until the copies that it has started have
/// ended. That takes milliseconds, and is [given up](PagedMemory::keep_alive) after 5 seconds.
#[derive(Clone)]
pub struct Connector {
    manager: Manager,
    copier: Arc<Copier>,
    gpu: gpu::Options,
}

impl Connector {
    /// Large chunks are copied by up to `threads` threads, from 1 to 64, the caller's among them.
    pub fn new(manager: Manager, threads: usize) -> Result<Self> {
        let copier = Copier::new(threads).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => Error::input(error.to_string()),
            _ => Error::from(error).context("starting the threads that copy"),
        })?;
        Ok(Self { manager, copier: Arc::new(copier), gpu: gpu::Options::default() })
    }

    /// Copies host memory with this copier.
    #[doc(hidden)]
    #[must_use]
    pub fn with_copier(self, copier: Copier) -> Self {
        Self { copier: Arc::new(copier), ..self }
    }

    /// On a device, runs shorter than `bytes` go through a kernel: none with 0, and with
    /// `usize::MAX` all that one can reach.
    #[doc(hidden)]
    #[must_use]
    pub fn with_kernel_threshold(mut self, bytes: usize) -> Self {
        self.gpu.tuning.kernel_threshold = Some(bytes);
        self
    }

    /// On a device, each launch of a kernel takes this many multiprocessors.
    #[doc(hidden)]
    #[must_use]
    pub fn with_multiprocessors(mut self, count: u32) -> Self {
        self.gpu.tuning.multiprocessors = Some(count);
        self
    }

    /// On a device, a copy that has not ended after `deadline` fails.
    #[doc(hidden)]
    #[must_use]
    pub fn with_copy_deadline(mut self, deadline: Duration) -> Self {
        self.gpu.deadline = deadline;
        self
    }

    /// Copies as it does where the pool cannot be pinned.
    #[doc(hidden)]
    #[must_use]
    pub fn without_pinning(mut self) -> Self {
        self.gpu.pins_pool = false;
        self
    }

    /// Pins the pool for the device that has `memory`. Call it before the engine serves, since it
    /// slows the engine's own calls of the driver. It does nothing for host memory.
    ///
    /// While the result lives, the pool keeps 2 GiB mapped ahead of use, and what it adds is pinned
    /// in small pieces with pauses. Without this call, memory is pinned that way after its first use.
    pub async fn pin_pool(&self, memory: &PagedMemory<'_>) -> PinnedPool {
        match &memory.side {
            Side::Device(device) if self.gpu.pins_pool => {
                device.pin_pool(&self.manager, memory.layout.chunk_bytes()).await
            }
            _ => PinnedPool::default(),
        }
    }

    /// Resolves once the segments that devices have used are pinned, and retired ones unpinned.
    #[doc(hidden)]
    pub async fn wait_for_pinning(&self) {
        gpu::wait_for_pinning().await;
    }

    /// The manager, for lookups.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// What large copies use on this CPU: `avx512`, `avx2` or `portable`.
    #[doc(hidden)]
    pub fn instruction_set(&self) -> &'static str {
        self.copier.instruction_set()
    }

    /// Stores the chunks of `range` that are not cached yet, and says how many of the range were
    /// stored or cached already.
    ///
    /// `block_ids` has exactly the blocks of `range`, from its first chunk on. They may be reused
    /// once the call has returned or been dropped. A chunk that was copied in part is never stored.
    pub async fn store(
        &self,
        chain: &Chain,
        range: Range<usize>,
        memory: &PagedMemory<'_>,
        block_ids: &[u32],
        wait: Wait,
    ) -> Result<usize> {
        let PagedMemory { layout, side, owners } = memory;
        layout.check_count(&range, block_ids)?;
        layout.strides().check_source(block_ids).map_err(refused)?;
        let (first, each) = (range.start, layout.chunk_blocks());
        let chain = chain.clone().near(memory.node());
        let mut store = self.manager.store(&chain, range, layout.chunk_bytes(), wait)?;
        let pages = match side {
            Side::Host(pages) => pages,
            Side::Device(memory) => {
                return self.on_gpu(layout, memory, owners).store(store, first, block_ids).await;
            }
        };
        let mut pace = Pace::default();
        while let Some(mut slot) = store.next().await {
            let blocks = &block_ids[(slot.index - first) * each..][..each];
            let gather = self.copier.gather(pages, blocks, slot.buffer.bytes_mut()?);
            run(gather.map_err(refused)?).await;
            store.commit(slot);
            pace.after(layout.chunk_bytes()).await;
        }
        store.finish().await
    }

    /// Loads the chunks of `range`, and says how many, from its first, are now valid. The blocks
    /// of the others are untouched: those past the lease, and all from the first that was lost.
    ///
    /// `block_ids` has exactly the blocks of `range`, from its first chunk on, and none twice.
    /// Nothing writes them once the call has returned or been dropped. After an error or a drop,
    /// none counts as valid. A chunk whose length is not the layout's is an error.
    pub async fn load(
        &self,
        lease: &Lease,
        range: Range<usize>,
        memory: &mut PagedMemory<'_>,
        block_ids: &[u32],
    ) -> Result<usize> {
        memory.layout.check_count(&range, block_ids)?;
        let each = memory.layout.chunk_blocks();
        let first = range.start.saturating_mul(each);
        Ok(self.load_blocks(lease, first, memory, block_ids).await? / each)
    }

    /// As [`load`](Self::load), for any run of a prompt's blocks, and it counts blocks. `first` is
    /// where the run starts in the prompt's block table.
    ///
    /// An engine's own hit may end within a chunk, in blocks that other requests are reading. A
    /// chunk that is wanted only in part costs a second copy.
    pub async fn load_blocks(
        &self,
        lease: &Lease,
        first: usize,
        memory: &mut PagedMemory<'_>,
        block_ids: &[u32],
    ) -> Result<usize> {
        let PagedMemory { layout, side, owners } = memory;
        layout.strides().check_destination(block_ids).map_err(refused)?;
        let (each, end) = (layout.chunk_blocks(), first.saturating_add(block_ids.len()));
        let mut load = lease.load(first / each..end.div_ceil(each));
        let mut parts = Parts::new(layout, first, block_ids);
        let pages = match side {
            Side::Host(pages) => pages,
            Side::Device(memory) => {
                return self.on_gpu(layout, memory, owners).load(load, parts).await;
            }
        };
        let mut pace = Pace::default();
        while !parts.is_empty() {
            let Some(chunk) = load.next().await else { break };
            let (skipped, blocks) = parts.take(chunk.len())?;
            let bytes = layout.cut(chunk.bytes()?, skipped..skipped + blocks.len());
            run(self.copier.scatter(pages, blocks, &bytes).map_err(refused)?).await;
            drop(bytes);
            drop(chunk);
            pace.after(layout.chunk_bytes()).await;
        }
        Ok(parts.taken())
    }

    fn on_gpu<'a>(
        &'a self,
        layout: &'a Layout,
        memory: &'a OnDevice,
        owners: &'a Owners,
    ) -> gpu::Transfer<'a> {
        gpu::Transfer { manager: &self.manager, layout, memory, owners, options: self.gpu }
    }
}

async fn run(mut transfer: Transfer<'_>) {
    while transfer.step() {
        tokio::task::yield_now().await;
    }
}

/// The bytes of whole chunks that were copied since the last yield between two.
#[derive(Default)]
struct Pace(usize);

impl Pace {
    async fn after(&mut self, bytes: usize) {
        self.0 += bytes;
        if self.0 >= YIELD_BYTES {
            self.0 = 0;
            tokio::task::yield_now().await;
        }
    }
}
