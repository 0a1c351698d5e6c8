//! An engine's pages on a device.

use std::{ops::Range, sync::Arc};

use kvrack_backend::Result;
use kvrack_cuda::{DevicePages, Event};
use kvrack_manager::Manager;

use super::{PinnedPool, device::Gpu, error::failed, pinning};
use crate::Layout;

/// An engine's pages on one device, and what copies of them must wait for.
#[derive(Debug)]
pub(crate) struct OnDevice {
    pub(super) gpu: &'static Gpu,
    pub(super) pages: Arc<DevicePages>,
    /// The latest event of each stream.
    pub(super) after: Vec<(usize, Arc<Event>)>,
}

impl OnDevice {
    pub(crate) fn host_node(&self) -> Option<u32> {
        self.gpu.device.host_node()
    }

    pub(crate) fn new(
        layout: &Layout,
        ordinal: u32,
        allocations: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<Self> {
        let gpu = Gpu::get(ordinal)?;
        let pages = DevicePages::new(&gpu.device, layout.strides().clone(), allocations);
        Ok(Self { gpu, pages: Arc::new(pages.map_err(failed(ordinal))?), after: Vec::new() })
    }

    pub(crate) async fn pin_pool(&self, manager: &Manager, chunk_bytes: usize) -> PinnedPool {
        pinning::pin_pool(manager.clone(), self.gpu.device, chunk_bytes).await
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the device.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn after(&mut self, stream: usize) -> Result<()> {
        let device = self.gpu.device;
        // SAFETY: the caller's promise.
        let event = unsafe { device.mark(stream) }.map_err(failed(device.ordinal()))?;
        self.after.retain(|(other, _)| *other != stream);
        self.after.push((stream, Arc::new(event)));
        Ok(())
    }
}

/// Blocks until all that the device has been given so far has ended.
pub(crate) fn synchronize(ordinal: u32) -> Result<()> {
    Gpu::get(ordinal)?.device.synchronize().map_err(failed(ordinal))
}
