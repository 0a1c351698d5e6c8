//! An engine's memory, which many jobs use at once, each in its own blocks.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cmp::Reverse,
    ptr::{self, NonNull},
    sync::Arc,
};

use kvrack_backend::{Error, Result};

use super::Worker;
use crate::{Layout, PagedMemory};

/// One layer's pages, as an array of `[blocks, heads, tokens, content]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerView {
    /// Where its first byte is.
    pub address: usize,
    /// Its sizes, the last in bytes. The blocks may be a kernel's, several to one of the engine's.
    pub shape: [usize; 4],
    /// The bytes from one block, head and token to the next.
    pub strides: [usize; 3],
}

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
        let memory = Self { layout, addresses, device, _owner: Box::new(owner) };
        // SAFETY: it is dropped at once.
        unsafe { memory.bound() }?;
        Ok(memory)
    }

    /// Where the pages are. Its name belongs in the namespace.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// On a device, transfers follow what `stream` has been given so far.
    pub(super) fn pages(self: &Arc<Self>, stream: &EngineStream) -> Result<JobPages> {
        // SAFETY: the result has a clone of `self`, which it drops last.
        let mut memory = unsafe { self.bound() }?;
        if self.device.is_some() {
            // SAFETY: the promise made to `Worker::follow`.
            unsafe { memory.after(stream.0) }?;
        }
        Ok(JobPages { memory, _shared: self.clone() })
    }

    /// # Safety
    ///
    /// The result is dropped before `self`.
    unsafe fn bound(&self) -> Result<PagedMemory<'static>> {
        let len = self.layout.allocation_bytes();
        if let Some(device) = self.device {
            let ranges = self.addresses.iter().map(|&at| at as u64..at.saturating_add(len) as u64);
            // SAFETY: as below.
            return unsafe { PagedMemory::on_device(&self.layout, device, ranges) };
        }
        let allocations = self.addresses.iter().filter_map(|&address| {
            let start = NonNull::new(ptr::with_exposed_provenance_mut(address))?;
            Some(NonNull::slice_from_raw_parts(start, len))
        });
        // SAFETY: the layout reaches just the bytes of the views, which `_owner` keeps alive. By
        // the promise made to `new`, the blocks of a job are its own until it is reported.
        unsafe { PagedMemory::from_raw(&self.layout, allocations) }
    }
}

/// One job's hold on the pages of a layer group.
pub(super) struct JobPages {
    pub(super) memory: PagedMemory<'static>,
    _shared: Arc<SharedMemory>,
}

/// The `CUstream` on which the engine queues its work. At first it is the legacy default stream.
#[derive(Default)]
pub(super) struct EngineStream(usize);

impl Worker {
    /// Names the stream on which the engine queues its work. A job on a device waits for all that
    /// this stream had been given when [`begin`](Self::begin) or [`computed`](Self::computed)
    /// started the job, and the engine's thread waits for nothing.
    ///
    /// # Safety
    ///
    /// At each such call until the next of this one, `stream` is a live `CUstream` of the device
    /// that has the pages, or names a default stream.
    pub unsafe fn follow(&mut self, stream: usize) {
        self.stream = EngineStream(stream);
    }
}

/// The layout, and where its allocations start.
fn describe(
    layers: &[LayerView],
    blocks: usize,
    chunk_blocks: usize,
) -> Result<(Layout, Vec<usize>)> {
    let first = layers.first().ok_or_else(|| Error::input("the layer group has no layers"))?;
    let (shape, strides) = (first.shape, first.strides);
    if let Some(other) = layers.iter().find(|view| (view.shape, view.strides) != (shape, strides)) {
        return Err(Error::input(format!(
            "the layers of one group must have pages alike, but one is {shape:?} with strides \
             {strides:?}, and another is {:?} with strides {:?}",
            other.shape, other.strides
        )));
    }
    let parts = shape[0].checked_div(blocks).filter(|parts| parts * blocks == shape[0]);
    let parts = parts.ok_or_else(|| {
        Error::input(format!(
            "a layer of shape {shape:?} does not hold {blocks} whole blocks, so they have no \
             stride; its first size must be a multiple of that, such as {}",
            shape[0].div_ceil(blocks.max(1)).max(1).saturating_mul(blocks)
        ))
    })?;
    let mut axes = vec![('B', blocks, strides[0].saturating_mul(parts))];
    axes.extend((parts > 1).then_some(('P', parts, strides[0])));
    axes.extend([('H', shape[1], strides[1]), ('N', shape[2], strides[2])]);

    // Layers at even steps may lie within one another, which only an axis can say.
    let mut addresses: Vec<_> = layers.iter().map(|view| view.address).collect();
    let mut steps = addresses.array_windows().map(|[low, high]| high.checked_sub(*low));
    let step = steps.next().flatten().filter(|&step| steps.all(|other| other == Some(step)));
    let (mut order, mut sizes) = (String::new(), Vec::new());
    if let Some(step) = step {
        axes.insert(0, ('L', layers.len(), step));
        addresses.truncate(1);
    } else {
        order.push_str("L|");
        sizes.push(layers.len());
    }
    axes.sort_by_key(|&(_, _, stride)| Reverse(stride));
    order.extend(axes.iter().map(|axis| axis.0).chain(['C']));
    sizes.extend(axes.iter().map(|axis| axis.1).chain([shape[3]]));
    let strides: Vec<_> = axes.iter().map(|axis| axis.2).collect();
    Ok((Layout::strided(&order, &sizes, &strides, 0, chunk_blocks)?, addresses))
}
