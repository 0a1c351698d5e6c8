//! Stores and loads of pages that are on a CUDA device.
//!
//! A call of the driver may block, so a future makes none. It hands each chunk, buffer and all, to
//! a thread of the [device](device), and gets the buffer back once the copy has ended.

mod device;
mod dummy;
mod in_flight;
mod pinning;
mod staging;
mod transfer;

use std::{ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_cuda::{Cause, DevicePages, Event, Tuning};
use kvrack_manager::Manager;

use self::device::Gpu;
pub use self::{
    dummy::DummyEngine,
    pinning::{PinnedPool, pinned_bytes},
};
pub(crate) use self::{pinning::wait_for_pinning, transfer::Transfer};
use crate::Layout;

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

/// An engine's pages on one device, and what copies of them must wait for.
#[derive(Debug)]
pub(crate) struct OnDevice {
    gpu: &'static Gpu,
    pages: Arc<DevicePages>,
    /// The latest event of each stream.
    after: Vec<(usize, Arc<Event>)>,
}

impl OnDevice {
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

fn failed(ordinal: u32) -> impl Fn(kvrack_cuda::Error) -> Error {
    move |error| {
        let kind = match error.cause() {
            Cause::NoDriver => ErrorKind::Unsupported,
            Cause::Refused => ErrorKind::Input,
            Cause::Call(_) => ErrorKind::Io,
        };
        Error::new(kind, error.to_string()).context(format_args!("CUDA device {ordinal}"))
    }
}
