//! Queues of work on a device, and points in them.

use std::ptr;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUstream, CUstream_flags,
};

use crate::{Device, Result, driver::CopyAttributes};

/// The most copies in one call, which bounds the lists.
const BATCH: usize = 4096;

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    device: Device,
    handle: CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// Sleeps until its stream has reached it.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.device.with(|driver| unsafe { driver.cuEventSynchronize(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver keeps an event for as long as queued work refers to it.
        let _ = self.device.with(|driver| unsafe { driver.cuEventDestroy_v2(self.handle) });
    }
}

impl Device {
    /// A stream that does not wait for the legacy default stream, nor makes that wait.
    pub fn stream(&self) -> Result<Stream> {
        let (end, mut handle) = (self.event()?, ptr::null_mut());
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one handle.
        self.with(|driver| unsafe { driver.cuStreamCreate(&mut handle, flags) })?;
        Ok(Stream { device: *self, handle, end })
    }

    /// The point after all that `stream` has been given so far.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` of this device's primary context, or names a default stream.
    pub unsafe fn mark(&self, stream: usize) -> Result<Event> {
        let (event, stream) = (self.event()?, ptr::with_exposed_provenance_mut(stream));
        // SAFETY: the caller's promise.
        self.with(|driver| unsafe { driver.cuEventRecord(event.handle, stream) })?;
        Ok(event)
    }

    fn event(&self) -> Result<Event> {
        // Without the first flag, a thread that waits for the event spins.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        self.with(|driver| unsafe { driver.cuEventCreate(&mut handle, flags) })?;
        Ok(Event { device: *self, handle })
    }
}

/// A queue of work, which runs in order and behind the caller.
#[derive(Debug)]
pub struct Stream {
    pub(crate) device: Device,
    pub(crate) handle: CUstream,
    end: Event,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    /// The `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle.expose_provenance()
    }

    /// Queues a copy. Either side may be on the host or on a device.
    ///
    /// # Safety
    ///
    /// Both ranges stay valid, and nothing else writes either or reads `to`, until it has ended.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.with(|driver| unsafe { driver.cuMemcpyAsync(to, from, len, self.handle) })
    }

    /// Queues the zeroing of device memory.
    ///
    /// # Safety
    ///
    /// As for the target of a [`copy`](Self::copy).
    pub unsafe fn zero(&self, to: u64, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.device.with(|driver| unsafe { driver.cuMemsetD8Async(to, 0, len, self.handle) })
    }

    /// Queues copies of `(to, from, len)`, in any order among themselves.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each.
    pub(crate) unsafe fn copy_all(
        &self,
        mut copies: impl Iterator<Item = (u64, u64, usize)>,
    ) -> Result<()> {
        // A driver may have the symbol and still lack the feature.
        const REQUIRES_NEWER_DRIVER: u32 = 36;
        const NOT_SUPPORTED: u32 = 801;
        let (driver, _bound) = (self.device.driver, self.device.bind()?);
        loop {
            let (mut to, mut from, mut lens): (Vec<_>, Vec<_>, Vec<_>) =
                copies.by_ref().take(BATCH).collect();
            if lens.is_empty() {
                return Ok(());
            }
            // Any looser order would let the source be read before the work that is queued already.
            let mut attributes = CopyAttributes {
                source_order: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM as u32,
                location_hints: [0; 4],
                flags: CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
            };
            // SAFETY: the caller's promise. The lists are equally long, one set of attributes holds
            // from copy 0 on, and the driver is done with all of them when it returns.
            let code = self.device.batch_copy().map(|batch| unsafe {
                let (to, from, count) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.len());
                let (lens, mut first, mut failed) = (lens.as_mut_ptr(), 0, 0);
                batch(
                    to,
                    from,
                    lens,
                    count,
                    &mut attributes,
                    &mut first,
                    1,
                    &mut failed,
                    self.handle,
                )
            });
            if let Some(code) =
                code.filter(|&it| it != REQUIRES_NEWER_DRIVER && it != NOT_SUPPORTED)
            {
                driver.check("cuMemcpyBatchAsync", code)?;
                continue;
            }
            for ((to, from), len) in to.into_iter().zip(from).zip(lens) {
                // SAFETY: the caller's promise.
                unsafe { driver.cuMemcpyAsync(to, from, len, self.handle) }?;
            }
        }
    }

    /// Sleeps until all that was queued has ended. After an error, that is not known.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: both handles are live.
        self.device.with(|driver| unsafe {
            driver.cuEventRecord(self.end.handle, self.handle)?;
            driver.cuEventSynchronize(self.end.handle)
        })
    }

    /// Whether the stream is known to be empty, by a wait that needs no event but may spin.
    pub(crate) fn drain(&self) -> Result<()> {
        // SAFETY: the handle is live.
        self.device.with(|driver| unsafe { driver.cuStreamSynchronize(self.handle) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the driver keeps a stream until its work has ended.
        let _ = self.device.with(|driver| unsafe { driver.cuStreamDestroy_v2(self.handle) });
    }
}
