//! What a plugin says of itself.

use abi_stable::StableAbi;

use crate::Bytes;

/// In this host's RAM. Records end with the process.
pub const STORAGE_MEMORY: u32 = 0;
/// Where only this instance writes. Flushed records survive a crash and power loss.
pub const STORAGE_PERSISTENT: u32 = 1;
/// Where other hosts write and remove too.
pub const STORAGE_SHARED: u32 = 2;

/// In place of a capacity: none is named.
pub const NO_CAPACITY: u64 = u64::MAX;

/// What can be said of a backend without opening it. It arrives filled with the defaults.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Description {
    /// One of `STORAGE_*`. Default: memory.
    pub storage: u32,
    /// The capacity of a tier that names none. Default: [`NO_CAPACITY`].
    pub default_capacity: u64,
    /// A JSON object of the options in effect, with secrets hidden. Default: `{}`.
    pub options: Bytes,
}

/// An instance's limits and state. It arrives filled with the defaults.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Info {
    /// One of `STORAGE_*`. Default: memory.
    pub storage: u32,
    /// The alignment at which buffers need no further copy: a power of two up to 4096. Default: 1.
    pub alignment: usize,
    /// The most items in one request. Default: 1024.
    pub max_batch: usize,
    /// The longest payload. Default: 1 GiB.
    pub max_payload: usize,
    /// A payload takes whole blocks of this many bytes. Default: 1.
    pub block: u64,
    /// Further bytes for each block. Default: 0.
    pub per_block: u64,
    /// Further bytes for each record. Default: 0.
    pub per_record: u64,
    /// Bytes of the capacity that no record can use. Default: 0.
    pub fixed: u64,
    /// Names the stored data: the same after every reopen, and that of no other store.
    /// Default: empty, for no name.
    pub store_id: Bytes,
    /// What the operator should know, such as each fallback taken. Only these may change.
    pub notices: *const Bytes,
    /// How many notices there are. Default: 0.
    pub notice_count: usize,
    /// How many records were found damaged, and dropped, at open. Default: 0.
    pub lost_records: u64,
    /// Not 0 if `submit` and `cancel` never block, so that the host may call them on its
    /// own threads. Default: 0, and one thread for this instance makes those calls, in order.
    pub never_blocks: u32,
}
