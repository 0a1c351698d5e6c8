//! The tables that a plugin may offer through [`Plugin::extension`](crate::Plugin::extension).
//!
//! The host asks an instance for each once, right after it has opened it.

use abi_stable::StableAbi;

use crate::{Bytes, Instance, Span, Status};

/// The name of [`Segments`].
pub const EXTENSION_SEGMENTS: &str = "kvrack.segments.1";
/// The name of [`Devices`].
pub const EXTENSION_DEVICES: &str = "kvrack.devices.1";
/// The name of [`Expiry`].
pub const EXTENSION_EXPIRY: &str = "kvrack.expiry.1";
/// The name of [`Purge`].
pub const EXTENSION_PURGE: &str = "kvrack.purge.1";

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

/// For a backend whose records expire. It also gets requests for [`OP_TOUCH`](crate::OP_TOUCH).
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Expiry {
    /// How long a record lasts after its last put or touch, or 0 for ever. It must not block.
    pub lifetime_ms: Option<unsafe extern "C" fn(instance: *mut Instance) -> u64>,
}

/// For a backend that can remove a namespace without reading its records.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Purge {
    /// Removes some of the records whose keys' first eight bytes, read as a big-endian number, have
    /// `bits` under `mask`. The cursor is empty at the start. It may block.
    pub purge: Option<
        unsafe extern "C" fn(
            instance: *mut Instance,
            mask: u64,
            bits: u64,
            cursor: Bytes,
            out: *mut Purged,
        ) -> Status,
    >,
}

/// One step of a purge. It arrives filled with zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Purged {
    /// How many records it removed.
    pub count: u64,
    /// 0 after the last step.
    pub more: u32,
    /// Where the next step goes on.
    pub cursor: Bytes,
}
