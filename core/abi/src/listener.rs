//! The table of a plugin that hears of changes to the cache.

use abi_stable::StableAbi;

use crate::{Bytes, Instance, Settings, Status};

/// The name of [`Listener`]. The host asks for it with a null instance.
pub const EXTENSION_LISTENER: &str = "kvrack.listener.1";

/// The tier took the chunk, or was found to have it.
pub const CHANGE_STORED: u32 = 1;
/// The tier served the chunk.
pub const CHANGE_HIT: u32 = 2;
/// The tier no longer has the chunk.
pub const CHANGE_REMOVED: u32 = 3;

/// The change is no removal, or no other code fits.
pub const REASON_NONE: u32 = 0;
/// The policy chose it, to make room.
pub const REASON_EVICTED: u32 = 1;
/// The cache was cleared.
pub const REASON_CLEARED: u32 = 2;
/// Its record failed the check.
pub const REASON_DAMAGED: u32 = 3;
/// The backend no longer had its record.
pub const REASON_MISSING: u32 = 4;
/// Writing its record failed.
pub const REASON_WRITE_FAILED: u32 = 5;
/// Its time is up, or the tier is shared and has to be asked again.
pub const REASON_EXPIRED: u32 = 6;

/// One change to one chunk in one tier.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Event {
    /// One of `CHANGE_*`. Pass over an event with an unknown one.
    pub change: u32,
    /// One of `REASON_*`, or a later code.
    pub reason: u32,
    /// The tier's name.
    pub tier: Bytes,
    /// The chunk.
    pub key: [u8; 32],
    /// The chunk's length.
    pub len: usize,
}

/// What a listener offers. None of it may be null, and all but `describe` may block. An open
/// listener gets one call at a time, on a thread of its own. Of the settings, `host`, `base_dir`
/// and `options` apply.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Listener {
    /// Validates settings, and gives the options in effect as a JSON object, with secrets hidden.
    /// `out` arrives as `{}`. It must not block.
    pub describe:
        Option<unsafe extern "C" fn(settings: *const Settings, out: *mut Bytes) -> Status>,
    /// Opens a listener.
    pub open:
        Option<unsafe extern "C" fn(settings: *const Settings, out: *mut *mut Instance) -> Status>,
    /// The next event.
    pub on_event: Option<unsafe extern "C" fn(listener: *mut Instance, event: *const Event)>,
    /// This many events were lost, because the listener fell behind.
    pub on_lost: Option<unsafe extern "C" fn(listener: *mut Instance, count: u64)>,
    /// Frees a listener, after its last event.
    pub release: Option<unsafe extern "C" fn(listener: *mut Instance)>,
}
