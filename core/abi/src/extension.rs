//! The tables that a plugin may offer through [`Plugin::extension`](crate::Plugin::extension).
//!
//! The host asks an instance for each once, right after it has opened it. A new one also gets a line
//! in [`layout`](crate::layout).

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
/// The name of [`Metrics`].
pub const EXTENSION_METRICS: &str = "kvrack.metrics.1";
/// The name of [`Drops`].
pub const EXTENSION_DROPS: &str = "kvrack.drops.1";
/// The name of [`Resize`].
pub const EXTENSION_RESIZE: &str = "kvrack.resize.1";
/// The name of [`Lending`].
pub const EXTENSION_LENDING: &str = "kvrack.lending.1";
/// The name of [`Steps`].
pub const EXTENSION_STEPS: &str = "kvrack.steps.1";
/// The name of [`Headers`].
pub const EXTENSION_HEADERS: &str = "kvrack.headers.1";
/// The name of [`Wipe`].
pub const EXTENSION_WIPE: &str = "kvrack.wipe.1";

/// The records will be read soon, so bring them into RAM.
pub const HINT_PREFETCH: u32 = 1;
/// They will not, so their RAM is better used for something else. They stay stored, and lent.
pub const HINT_PURGE: u32 = 2;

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
    /// Where the next step goes on. It may repeat an earlier one only if records went in between.
    pub cursor: Bytes,
}

/// For a backend that has figures of its own.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Metrics {
    /// Writes up to `room` figures, and gives their number. It must not block.
    pub read: Option<
        unsafe extern "C" fn(instance: *mut Instance, out: *mut Metric, room: usize) -> usize,
    >,
}

/// One figure.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Metric {
    /// In snake case. It ends in `_total` if the value only rises.
    pub name: Bytes,
    /// A finite number.
    pub value: f64,
}

/// For a backend that drops records by itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Drops {
    /// Writes up to `room` keys that it has dropped and not yet told of, and gives their number.
    /// The host asks about once a second. It must not block.
    pub take: Option<
        unsafe extern "C" fn(instance: *mut Instance, out: *mut [u8; 32], room: usize) -> usize,
    >,
}

/// For a backend whose capacity can change while it is open.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Resize {
    /// Takes a new capacity, and keeps every record. Before a shrink the host removes what does not
    /// fit. After a failure the old capacity holds. It may block, and requests go on meanwhile.
    pub resize: Option<unsafe extern "C" fn(instance: *mut Instance, capacity: u64) -> Status>,
}

/// For a backend whose records can be read where they lie, in host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Lending {
    /// Fills in one loan for each of `count` keys. A failure is that of every key, and lends
    /// nothing. It may block.
    pub borrow: Option<
        unsafe extern "C" fn(
            instance: *mut Instance,
            keys: *const [u8; 32],
            count: usize,
            out: *mut Loan,
        ) -> Status,
    >,
    /// Ends a loan. It comes once for each, perhaps after a close, and before the instance is
    /// released. It must not block.
    pub give_back: Option<unsafe extern "C" fn(instance: *mut Instance, handle: u64)>,
    /// Advice, one of `HINT_*`, which changes no byte. An unknown one or an absent key is no error.
    /// It may block, and may be null.
    pub hint: Option<
        unsafe extern "C" fn(
            instance: *mut Instance,
            keys: *const [u8; 32],
            count: usize,
            hint: u32,
        ) -> Status,
    >,
}

/// One record on loan to the host. It arrives as that of an absent key.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Loan {
    /// Only success makes it a loan.
    pub status: Status,
    /// As it was stored.
    pub header: Bytes,
    /// It stays valid and unchanged until it is given back, even if the record is removed or
    /// replaced, or the instance closed.
    pub payload: Bytes,
    /// Any number, which `give_back` gets.
    pub handle: u64,
}

/// For a backend that can give a record's header without its payload. Since version 1.1.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Headers {
    /// Not 0 if the instance takes requests for [`OP_HEADERS`](crate::OP_HEADERS). It must not block.
    pub gives: Option<unsafe extern "C" fn(instance: *mut Instance) -> u32>,
}

/// For a backend in which a removed record can leave bytes behind. Since version 1.1.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Wipe {
    /// Erases, durably, what removed and replaced records have left, and keeps every other record.
    /// One that is on loan is erased once it is given back. It may block, and requests go on
    /// meanwhile.
    pub wipe: Option<unsafe extern "C" fn(instance: *mut Instance) -> Status>,
}

/// For a backend whose calls are coroutines, which can then run on the host's threads. The Rust SDK
/// uses it, and few plugins in C will.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Steps {
    /// Comes once, before any request. The plugin may keep the waker.
    pub begin: Option<unsafe extern "C" fn(instance: *mut Instance, waker: Waker)>,
    /// Goes on with a call, which may have been completed meanwhile. It may block if `submit` may.
    pub resume: Option<unsafe extern "C" fn(instance: *mut Instance, call: u64)>,
}

/// The host's side of [`Steps`].
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Waker {
    /// Has a call resumed, unless it is cancelled or completed. It does not wait, nor call the plugin.
    pub wake: extern "C" fn(call: u64),
}
