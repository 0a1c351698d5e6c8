//! The tables that a plugin may offer through [`Plugin::extension`](crate::Plugin::extension).
//!
//! The host asks an instance for each once, right after it has opened it.

use abi_stable::StableAbi;

use crate::{Instance, Span, Status};

/// The name of [`Segments`].
pub const EXTENSION_SEGMENTS: &str = "kvrack.segments.1";
/// The name of [`Devices`].
pub const EXTENSION_DEVICES: &str = "kvrack.devices.1";

/// For a backend that registers memory, as RDMA does. Both functions may block.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Segments {
    /// Comes once for a segment, before the first request with a span in it. `whole` is all of it,
    /// and stays mapped until it is unregistered or the instance is released. After a failure the
    /// segment's spans still come.
    pub register_segment:
        Option<unsafe extern "C" fn(instance: *mut Instance, whole: *const Span) -> Status>,
    /// No request will have a span in this segment again.
    pub unregister_segment:
        Option<unsafe extern "C" fn(instance: *mut Instance, segment: u64) -> Status>,
}

/// For a backend that moves payloads straight to and from a device.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Devices {
    /// Not 0 if spans may have this `LOCATION_*`. It must not block.
    pub takes: Option<unsafe extern "C" fn(instance: *mut Instance, location: u32) -> u32>,
}
