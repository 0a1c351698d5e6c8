//! An engine's memory, which many jobs use at once, each in its own blocks.
#![allow(unsafe_code)]

use std::{any::Any, sync::Arc};

use kvrack_backend::Result;

use super::{LayerView, views::describe};
use crate::{Layout, PagedMemory};

/// The pages of one layer group on one rank.
pub struct SharedMemory {
    layout: Layout,
    addresses: Vec<usize>,
    device: Option<u32>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl SharedMemory {
    /// Finds the layout of `layers`, whatever the order of their axes in memory. They are on the
    /// CUDA `device`, or else in host memory. The engine has `blocks` blocks, and a chunk keeps
    /// `chunk_blocks` of them.
    ///
    /// # Safety
    ///
    /// While `owner` lives, each view is initialised memory that can be read and written.
    /// The engine keeps the two rules of [this module](super).
    pub unsafe fn new(
        layers: &[LayerView],
        device: Option<u32>,
        blocks: usize,
        chunk_blocks: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let (layout, addresses) = describe(layers, blocks, chunk_blocks)?;
        // SAFETY: the layout reaches just the bytes of the views.
        unsafe { Self::with_layout(layout, addresses, device, owner) }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new), for all that `layout` reaches from `addresses`.
    pub(super) unsafe fn with_layout(
        layout: Layout,
        addresses: Vec<usize>,
        device: Option<u32>,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // SAFETY: it only checks the addresses, and is dropped at once.
        unsafe { PagedMemory::at(&layout, device, &addresses) }?;
        Ok(Self { layout, addresses, device, _owner: Box::new(owner) })
    }

    /// Where the pages are. Its name belongs in the namespace.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// On a device, transfers follow what `stream` has been given so far.
    pub(super) fn pages(self: &Arc<Self>, stream: &EngineStream) -> Result<PagedMemory<'static>> {
        // SAFETY: the layout reaches just the bytes of the views, which the clone of `self` keeps
        // alive. By the promise made to `new`, the blocks of a job are its own until it is reported.
        let mut memory = unsafe { PagedMemory::at(&self.layout, self.device, &self.addresses) }?;
        memory.keep_alive(self.clone());
        // SAFETY: the promise made to `Worker::follow`.
        unsafe { memory.after(stream.0) }?;
        Ok(memory)
    }
}

/// The `CUstream` on which the engine queues its work. At first it is the legacy default stream.
#[derive(Default)]
pub(super) struct EngineStream(usize);

impl EngineStream {
    /// # Safety
    ///
    /// As for `Worker::follow`.
    pub(super) unsafe fn new(stream: usize) -> Self {
        Self(stream)
    }
}
