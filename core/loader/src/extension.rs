//! The further tables that an instance offers.
#![allow(unsafe_code)]

use std::{ptr, time::Duration};

use kvrack_abi::{self as abi, Bytes};
use kvrack_backend::{Capability, Error, ErrorKind, Result};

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
        (Capability::Headers, abi::EXTENSION_HEADERS),
        (Capability::Wipe, abi::EXTENSION_WIPE),
    ];
    all.into_iter().filter(|(_, name)| offers(name)).map(|(capability, _)| capability).collect()
}

/// A table that lacks a function counts as not offered.
#[derive(Default)]
pub(crate) struct Extensions {
    pub(crate) segments: Option<abi::Segments>,
    pub(crate) purge: Option<abi::Purge>,
    pub(crate) metrics: Option<abi::Metrics>,
    pub(crate) drops: Option<abi::Drops>,
    pub(crate) resize: Option<abi::Resize>,
    pub(crate) lending: Option<abi::Lending>,
    pub(crate) wipe: Option<abi::Wipe>,
    pub(crate) resume: Option<unsafe extern "C" fn(*mut abi::Instance, u64)>,
    pub(crate) takes_cuda: bool,
    pub(crate) gives_headers: bool,
    pub(crate) expiry: Option<Duration>,
}

impl Extensions {
    /// Asks an instance that has just been opened.
    pub(crate) fn of(ask: Option<Find>, raw: *mut abi::Instance, waker: abi::Waker) -> Self {
        // SAFETY: each name stands for that table, whose functions take an open instance.
        unsafe {
            let segments = find::<abi::Segments>(ask, raw, abi::EXTENSION_SEGMENTS);
            let takes =
                find::<abi::Devices>(ask, raw, abi::EXTENSION_DEVICES).and_then(|it| it.takes);
            let expiry = find::<abi::Expiry>(ask, raw, abi::EXTENSION_EXPIRY);
            let lifetime = expiry.and_then(|table| Some(table.lifetime_ms?(raw)));
            let gives =
                find::<abi::Headers>(ask, raw, abi::EXTENSION_HEADERS).and_then(|it| it.gives);
            let steps = find::<abi::Steps>(ask, raw, abi::EXTENSION_STEPS);
            let steps = steps.and_then(|table| table.begin.zip(table.resume));
            steps.inspect(|(begin, _)| begin(raw, waker));
            Self {
                segments: segments
                    .filter(|it| it.register_segment.is_some() && it.unregister_segment.is_some()),
                purge: find(ask, raw, abi::EXTENSION_PURGE),
                metrics: find(ask, raw, abi::EXTENSION_METRICS),
                drops: find(ask, raw, abi::EXTENSION_DROPS),
                resize: find(ask, raw, abi::EXTENSION_RESIZE),
                lending: find::<abi::Lending>(ask, raw, abi::EXTENSION_LENDING)
                    .filter(|it| it.borrow.is_some() && it.give_back.is_some()),
                wipe: find(ask, raw, abi::EXTENSION_WIPE),
                resume: steps.map(|(_, resume)| resume),
                takes_cuda: takes.is_some_and(|takes| takes(raw, abi::LOCATION_CUDA) != 0),
                gives_headers: gives.is_some_and(|gives| gives(raw) != 0),
                expiry: lifetime.filter(|ms| *ms > 0).map(Duration::from_millis),
            }
        }
    }
}

pub(crate) fn offered<F>(function: Option<F>, table: &str) -> Result<F> {
    function.ok_or_else(|| not_offered(table))
}

pub(crate) fn not_offered(table: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the plugin does not offer {table}"))
}
