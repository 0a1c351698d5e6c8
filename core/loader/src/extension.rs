//! The further tables that an instance offers, and safe calls of their functions.
#![allow(unsafe_code)]

use std::{ptr, time::Duration};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{
    Capability, Cursor, Error, ErrorKind, Key, KeyFilter, Purged, Result, Segment,
};

use crate::{answer, calls, instance::Instance, span};

const MAX_METRICS: usize = 256;

/// [`abi::Plugin::extension`].
pub(crate) type Find = unsafe extern "C" fn(*mut abi::Instance, Bytes) -> *const abi::Extension;

/// # Safety
///
/// `name` is that of the table `T`, and the instance is null or open.
pub(crate) unsafe fn find<T: Copy>(
    ask: Option<Find>,
    instance: *mut abi::Instance,
    name: &str,
) -> Option<T> {
    // SAFETY: the caller's promise, and a table is null or lives as long as the process.
    unsafe {
        abi::view(ask?(instance, Bytes::new(name.as_bytes())).cast::<T>(), 1, 1)?.first().copied()
    }
}

/// What some instance of the plugin could offer.
pub(crate) fn capabilities(ask: Option<Find>) -> Vec<Capability> {
    // SAFETY: nothing of the table is read.
    let offers = |name| unsafe { find::<()>(ask, ptr::null_mut(), name) }.is_some();
    let all = [
        (Capability::Segments, abi::EXTENSION_SEGMENTS),
        (Capability::Devices, abi::EXTENSION_DEVICES),
        (Capability::Expiry, abi::EXTENSION_EXPIRY),
        (Capability::Purge, abi::EXTENSION_PURGE),
        (Capability::Metrics, abi::EXTENSION_METRICS),
        (Capability::Drops, abi::EXTENSION_DROPS),
        (Capability::Resize, abi::EXTENSION_RESIZE),
        (Capability::Lending, abi::EXTENSION_LENDING),
    ];
    all.into_iter().filter(|(_, name)| offers(name)).map(|(capability, _)| capability).collect()
}

/// A table that lacks a function counts as not offered.
#[derive(Default)]
pub(crate) struct Extensions {
    segments: Option<abi::Segments>,
    purge: Option<abi::Purge>,
    metrics: Option<abi::Metrics>,
    drops: Option<abi::Drops>,
    resize: Option<abi::Resize>,
    pub(crate) lending: Option<abi::Lending>,
    pub(crate) resume: Option<unsafe extern "C" fn(*mut abi::Instance, u64)>,
    pub(crate) takes_cuda: bool,
    pub(crate) expiry: Option<Duration>,
}

impl Extensions {
    /// Asks an instance that has just been opened.
    pub(crate) fn of(ask: Option<Find>, raw: *mut abi::Instance) -> Self {
        // SAFETY: each name stands for that table, whose functions take an open instance.
        unsafe {
            let segments = find::<abi::Segments>(ask, raw, abi::EXTENSION_SEGMENTS);
            let takes =
                find::<abi::Devices>(ask, raw, abi::EXTENSION_DEVICES).and_then(|it| it.takes);
            let expiry = find::<abi::Expiry>(ask, raw, abi::EXTENSION_EXPIRY);
            let lifetime = expiry.and_then(|table| Some(table.lifetime_ms?(raw)));
            let steps = find::<abi::Steps>(ask, raw, abi::EXTENSION_STEPS);
            let steps = steps.and_then(|table| table.begin.zip(table.resume));
            steps.inspect(|(begin, _)| begin(raw, abi::Waker { wake: calls::wake }));
            Self {
                segments: segments
                    .filter(|it| it.register_segment.is_some() && it.unregister_segment.is_some()),
                purge: find(ask, raw, abi::EXTENSION_PURGE),
                metrics: find(ask, raw, abi::EXTENSION_METRICS),
                drops: find(ask, raw, abi::EXTENSION_DROPS),
                resize: find(ask, raw, abi::EXTENSION_RESIZE),
                lending: find::<abi::Lending>(ask, raw, abi::EXTENSION_LENDING)
                    .filter(|it| it.borrow.is_some() && it.give_back.is_some()),
                resume: steps.map(|(_, resume)| resume),
                takes_cuda: takes.is_some_and(|takes| takes(raw, abi::LOCATION_CUDA) != 0),
                expiry: lifetime.filter(|ms| *ms > 0).map(Duration::from_millis),
            }
        }
    }

    pub(crate) fn registers_segments(&self) -> bool {
        self.segments.is_some()
    }

    pub(crate) fn drops_records(&self) -> bool {
        self.drops.is_some_and(|table| table.take.is_some())
    }

    pub(crate) fn resizable(&self) -> bool {
        self.resize.is_some_and(|table| table.resize.is_some())
    }
}

impl Instance {
    pub(crate) fn metrics(&self) -> Vec<(String, f64)> {
        let Some(read) = self.extensions.metrics.and_then(|it| it.read) else { return Vec::new() };
        let mut out = [abi::Metric { name: Bytes::EMPTY, value: 0.0 }; MAX_METRICS];
        // SAFETY: the instance is open, and the names are copied before this thread's next call.
        unsafe {
            let count = read(self.raw, out.as_mut_ptr(), out.len());
            let each = out.iter().take(count);
            each.filter_map(|it| Some((answer::text(it.name, "name").ok()?, it.value))).collect()
        }
    }

    pub(crate) fn dropped(&self, at_most: usize) -> Vec<Key> {
        let Some(take) = self.extensions.drops.and_then(|it| it.take) else { return Vec::new() };
        let mut out = vec![[0; 32]; at_most.min(1 << 16)];
        // SAFETY: the instance is open, and there is that much room.
        let count = unsafe { take(self.raw, out.as_mut_ptr(), out.len()) };
        out.into_iter().take(count).map(Key::new).collect()
    }

    /// Blocks.
    pub(crate) fn purge(&self, filter: KeyFilter, cursor: &Cursor) -> Result<Purged> {
        let purge = offered(self.extensions.purge.and_then(|it| it.purge), abi::EXTENSION_PURGE)?;
        let mut out = abi::Purged { count: 0, more: 0, cursor: Bytes::EMPTY };
        // SAFETY: the instance is open, and the results are copied before this thread's next call.
        unsafe {
            answer::status(purge(
                self.raw,
                filter.mask,
                filter.bits,
                Bytes::new(&cursor.0),
                &raw mut out,
            ))?;
            Ok(Purged { count: out.count, next: answer::cursor(out.cursor, out.more != 0)? })
        }
    }

    /// Blocks.
    pub(crate) fn resize(&self, capacity: u64) -> Result<()> {
        let resize =
            offered(self.extensions.resize.and_then(|it| it.resize), abi::EXTENSION_RESIZE)?;
        // SAFETY: the instance is open.
        unsafe { answer::status(resize(self.raw, capacity)) }
    }

    /// Blocks.
    pub(crate) fn register(&self, segment: Segment) -> Result<()> {
        let table = self.extensions.segments;
        let Some(register) = table.and_then(|it| it.register_segment) else { return Ok(()) };
        let whole = span::of_segment(&segment);
        // SAFETY: the instance is open, and keeps the segment mapped from here on.
        unsafe { answer::status(register(self.raw, &raw const whole)) }?;
        self.segments.lock().insert(segment.id(), segment);
        Ok(())
    }

    /// Blocks. After a failure the segment stays mapped, since the plugin may still have it.
    pub(crate) fn unregister(&self, segment: u64) -> Result<()> {
        let table = self.extensions.segments;
        let Some(unregister) = table.and_then(|it| it.unregister_segment) else { return Ok(()) };
        // SAFETY: the instance is open.
        unsafe { answer::status(unregister(self.raw, segment)) }?;
        self.segments.lock().remove(&segment);
        Ok(())
    }
}

pub(crate) fn offered<F>(function: Option<F>, table: &str) -> Result<F> {
    let message = || format!("the plugin does not offer {table}");
    function.ok_or_else(|| Error::new(ErrorKind::Unsupported, message()))
}
