//! Saves an elastic model's KV as it goes to sleep, and loads it back once it is awake.
#![allow(unsafe_code)]

use std::{mem, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Location, Result};
use kvrack_lock::Mutex;
use kvrack_manager::{Chain, Wait};
use kvrack_memory::elastic::{Block, Model, Paused};

use crate::{Connector, Layout, PagedMemory, gpu};

/// How long the work that is queued on a device may take.
const DEVICE_TIME: Duration = Duration::from_secs(60);

/// Keeps the prompts of a [`Model`] in the storage manager while it sleeps.
///
/// They are ordinary chunks there: others can hit them, and a tier may evict them.
pub struct PrefixKeeper {
    connector: Connector,
    model: Arc<Model>,
    layout: Layout,
}

impl PrefixKeeper {
    /// A chunk is `chunk_blocks` blocks of every layer.
    ///
    /// # Safety
    ///
    /// The model's mapper maps real memory, where it says, as kvrack's own do. Nothing writes the
    /// blocks that are given to [`sleep`](Self::sleep) during that call, but for work that was
    /// queued on the device before it.
    pub unsafe fn new(
        connector: Connector,
        model: Arc<Model>,
        chunk_blocks: usize,
    ) -> Result<Self> {
        let kv = model.kv().options();
        let layout = Layout::pages(kv.layers, kv.blocks, kv.block_size, chunk_blocks)?;
        Ok(Self { connector, model, layout })
    }

    /// How it reads the model's KV. The name belongs in the namespace of the chains.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Stops allocation, stores each prompt's chunks, and puts the model to sleep. It says how many
    /// chunks of each a tier has taken, or had already.
    ///
    /// A prompt is its chain and its blocks, from the first. Blocks past the last whole chunk are
    /// lost. `timeout` bounds each of the two waits for leases. If the saving fails, or this is
    /// dropped before the unmapping has begun, the model stays awake and whole.
    pub async fn sleep(
        &self,
        prompts: &[(&Chain, &[Block])],
        timeout: Duration,
    ) -> Result<Vec<usize>> {
        let pause = Pause(Arc::new(self.model.start_pause()?));
        let (waiting, sleeping) = (pause.0.clone(), pause.0.clone());
        self.blocking(move |_| waiting.wait(timeout)).await?;
        let (memory, mut saved) = (self.memory().await?, Vec::new());
        for (number, (chain, blocks)) in prompts.iter().enumerate() {
            let chunks = self.save(&memory, chain, blocks).await;
            saved.push(chunks.map_err(|error| error.context(format_args!("prompt {number}")))?);
        }
        self.blocking(move |_| sleeping.sleep(timeout)).await.map(|()| saved)
    }

    /// Loads the cached chunks of `chain`, from `first` on, into new blocks of the woken model.
    ///
    /// The caller owns the blocks. They are whole chunks and all valid, so their number says how
    /// much came back. Prompts that share a prefix can share its blocks, by starting after it.
    /// After an error, such as a budget with too little room, no block is held.
    pub async fn restore(&self, chain: &Chain, first: usize) -> Result<Vec<Block>> {
        let lease = self.connector.manager().lookup(chain).await;
        let (chunks, each) =
            (first.min(lease.chunks())..lease.chunks(), self.layout.chunk_blocks());
        let count = chunks.len() * each;
        let allocate =
            move |model: Arc<Model>| Ok(Unfilled { blocks: model.kv().allocate(count)?, model });
        let new = self.blocking(allocate).await?;
        let (_mapped, block_ids) = (self.model.kv().lease(&new.blocks)?, ids(&new.blocks));
        let (new, mut memory) = (Arc::new(Mutex::new(new)), self.memory().await?);
        memory.keep_alive(new.clone());
        let loaded = self.connector.load(&lease, chunks, &mut memory, &block_ids).await?;
        let mut new = new.lock();
        let lost = new.blocks.split_off(loaded * each);
        Ok(mem::replace(&mut new.blocks, lost))
    }

    async fn save(&self, from: &PagedMemory<'_>, chain: &Chain, blocks: &[Block]) -> Result<usize> {
        // Too few are the connector's to refuse.
        let blocks = blocks.get(..chain.len() * self.layout.chunk_blocks()).unwrap_or(blocks);
        let _mapped = self.model.kv().lease(blocks)?;
        self.connector.store(chain, 0..chain.len(), from, &ids(blocks), Wait::ForRoom).await
    }

    /// All layers, of which only leased blocks may be named. On a device it waits for the work of
    /// every stream, since any of them may have used those blocks.
    async fn memory(&self) -> Result<PagedMemory<'_>> {
        let (layout, layers) = (self.layout.clone(), self.model.kv().layer_addresses());
        let Location::Cuda(device) = self.model.kv().location() else {
            // SAFETY: a transfer touches only the blocks that it names, which a lease keeps mapped.
            // Nobody else has those that are loaded, and the promise to `new` covers the stored ones.
            return unsafe { PagedMemory::at(&layout, None, &layers) };
        };
        let bind = move |_| {
            gpu::synchronize(device)?;
            // SAFETY: as above, and no queued work is left.
            unsafe { PagedMemory::at(&layout, Some(device), &layers) }
        };
        tokio::time::timeout(DEVICE_TIME, self.blocking(bind)).await.unwrap_or_else(|_| {
            let message = format!("CUDA device {device} is still at work after {DEVICE_TIME:?}");
            Err(Error::new(ErrorKind::Timeout, message + "; look for a kernel that hangs"))
        })
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(Arc<Model>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let model = self.model.clone();
        let outcome = tokio::task::spawn_blocking(move || work(model)).await;
        outcome.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?
    }
}

/// A model has at most 16 Mi blocks.
fn ids(blocks: &[Block]) -> Vec<u32> {
    blocks.iter().map(|block| block.index() as u32).collect()
}

/// Cancels when it drops, since blocking work outlives the future that started it.
struct Pause(Arc<Paused>);

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// New blocks, which are freed unless they are taken out.
struct Unfilled {
    model: Arc<Model>,
    blocks: Vec<Block>,
}

impl Drop for Unfilled {
    fn drop(&mut self) {
        // It fails only if a sleep has freed them already.
        let _ = self.model.kv().free(&self.blocks);
    }
}
