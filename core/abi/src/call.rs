//! One call: a batch of items, and an outcome for each.

use abi_stable::StableAbi;

use crate::{Bytes, Status};

/// Store each item's header and payload under its key.
pub const OP_PUT: u32 = 1;
/// Read each key's payload into its span, and give its header and length.
pub const OP_GET: u32 = 2;
/// Say whether each key has a record, and give its length.
pub const OP_CONTAINS: u32 = 3;
/// Remove each key's record, if it has one.
pub const OP_REMOVE: u32 = 4;
/// List some records, from the cursor on. It has no items.
pub const OP_SCAN: u32 = 5;
/// Make every finished put and remove survive power loss. It has no items.
pub const OP_FLUSH: u32 = 6;
/// Wait for I/O in flight, and let go of files, locks and connections. It has no items.
/// Calls that come later, another close among them, must still be completed.
pub const OP_CLOSE: u32 = 7;
/// Start the lifetime of each key's record again. Only for [`Expiry`](crate::Expiry).
pub const OP_TOUCH: u32 = 8;
/// As a contains, and give each record's header too. Only for [`Headers`](crate::Headers).
pub const OP_HEADERS: u32 = 9;

/// Memory that the CPU can address.
pub const LOCATION_HOST: u32 = 0;
/// Memory of a CUDA device.
pub const LOCATION_CUDA: u32 = 1;

/// The most bytes in a record's header.
pub const MAX_HEADER_LEN: usize = 192;

/// In [`Span::segment`]: the memory lies in no segment.
pub const NO_SEGMENT: u64 = u64::MAX;

/// The host's payload memory, on loan until the call is completed. Only a get may write it.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Span {
    /// The first byte.
    pub data: *mut u8,
    /// For a put, the payload's length. For a get, the longest payload that is wanted.
    pub len: usize,
    /// The length with the padding that direct I/O may also touch.
    pub padded_len: usize,
    /// One of `LOCATION_*`.
    pub location: u32,
    /// The device's ordinal, for memory on a device.
    pub device: u32,
    /// The number of the segment that holds it, or [`NO_SEGMENT`].
    pub segment: u64,
    /// Bytes from that segment's start.
    pub offset: u64,
}

impl Span {
    /// For an item that has no payload.
    pub const NONE: Self = Self {
        data: std::ptr::null_mut(),
        len: 0,
        padded_len: 0,
        location: LOCATION_HOST,
        device: 0,
        segment: NO_SEGMENT,
        offset: 0,
    };
}

/// One key of a request.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Item {
    /// The record's name.
    pub key: [u8; 32],
    /// For a put: up to [`MAX_HEADER_LEN`] bytes that come back with every get and scan.
    pub header: Bytes,
    /// For a put or a get.
    pub payload: Span,
}

/// What the host asks.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Request {
    /// Names the call in `complete` and `cancel`. A host never uses a number twice.
    pub call: u64,
    /// One of `OP_*`.
    pub op: u32,
    /// The batch.
    pub items: *const Item,
    /// How many items there are.
    pub item_count: usize,
    /// For a scan: empty at the start, and then the cursor of the last answer.
    pub cursor: Bytes,
}

/// What became of one item, or one record that a scan lists.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Outcome {
    /// How it went.
    pub status: Status,
    /// For a scan: the record's name.
    pub key: [u8; 32],
    /// For a get, a scan or [`OP_HEADERS`]: the header, as it was stored.
    pub header: Bytes,
    /// For a get, a contains, a scan or [`OP_HEADERS`]: the payload's length.
    pub len: usize,
}

/// What the plugin answers.
#[repr(C)]
#[derive(Clone, Copy, Debug, StableAbi)]
pub struct Answer {
    /// A failure here is that of every item, and nothing else is read.
    pub status: Status,
    /// One for each item, in order. For a scan, one for each record listed.
    pub outcomes: *const Outcome,
    /// How many outcomes there are.
    pub outcome_count: usize,
    /// For a scan: 0 after the last page.
    pub more: u32,
    /// For a scan with more to come: where it goes on. It must not be empty, nor one that this scan
    /// has given before, or the host takes the scan for endless and fails it.
    pub cursor: Bytes,
}
