//! How something went.

use abi_stable::StableAbi;

use crate::Bytes;

/// Done. For a get or a contains: the key has a record.
pub const STATUS_OK: u32 = 0;
/// The key has no record. Only for an item of a get, a contains, a remove, a touch or a borrow.
pub const STATUS_ABSENT: u32 = 1;
/// A mistake in the config, or a place that it names cannot be used.
pub const STATUS_CONFIG: u32 = 2;
/// A mistake in the arguments, or an argument past a limit.
pub const STATUS_INPUT: u32 = 3;
/// A store of a version that the plugin does not know.
pub const STATUS_INCOMPATIBLE: u32 = 4;
/// The plugin cannot do this at all. Also the answer to an unknown operation or location.
pub const STATUS_UNSUPPORTED: u32 = 5;
/// There is no room.
pub const STATUS_FULL: u32 = 6;
/// This record is not what was stored, or is longer than its buffer.
pub const STATUS_DAMAGED: u32 = 7;
/// A deadline passed.
pub const STATUS_TIMEOUT: u32 = 8;
/// The device or the service failed.
pub const STATUS_IO: u32 = 9;
/// The instance was closed, or the call cancelled.
pub const STATUS_CLOSED: u32 = 10;
/// A bug in the plugin.
pub const STATUS_INTERNAL: u32 = 11;

/// In [`Status::flags`]: the same call may succeed later.
pub const FLAG_RETRYABLE: u32 = 1;

/// A code and, for a failure, its reason. All zeros is success.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Status {
    /// One of `STATUS_*`.
    pub code: u32,
    /// Any of `FLAG_*`. Unknown ones are ignored.
    pub flags: u32,
    /// What failed, on what, and what to do about it.
    pub message: Bytes,
}

impl Status {
    /// Success.
    pub const OK: Self = Self::of(STATUS_OK);

    /// A code with no flags and no message.
    pub const fn of(code: u32) -> Self {
        Self { code, flags: 0, message: Bytes::EMPTY }
    }
}
