//! What a backend says of itself.

use std::time::Duration;

/// The longest payload: 1 GiB.
pub const MAX_PAYLOAD: usize = 1 << 30;

/// Where a backend keeps its records, which decides how the manager treats it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// It [keeps](crate::Buffer::keep) the pool's own buffers for [`peek`](crate::Backend::peek),
    /// so its capacity is part of the pool. Its `put` and `remove` are called under the index's
    /// lock, and must take effect in their first poll. From a plugin this counts as `Memory`.
    Pool,
    /// In this host's RAM, outside the pool. Records end with the process.
    Memory,
    /// Where only this manager writes. Flushed records survive a crash and power loss.
    Persistent,
    /// Where other hosts write and remove too. The manager asks it for keys, and never evicts.
    Shared,
}

/// Something that a backend may do beyond storing records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Capability {
    /// See [`Info::registers_segments`].
    Segments,
    /// See [`Info::takes_device_buffers`].
    Devices,
    /// See [`Info::expiry`].
    Expiry,
    /// See [`Backend::purge`](crate::Backend::purge).
    Purge,
    /// See [`Backend::metrics`](crate::Backend::metrics).
    Metrics,
    /// See [`Info::drops_records`].
    Drops,
    /// See [`Info::resizable`].
    Resize,
    /// See [`Info::lends_records`].
    Lending,
    /// See [`Info::gives_headers`].
    Headers,
    /// See [`Backend::wipe`](crate::Backend::wipe).
    Wipe,
}

/// The space that records really take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// A payload takes whole blocks of this many bytes.
    pub block: u64,
    /// Further bytes for each block.
    pub per_block: u64,
    /// Further bytes for each record.
    pub per_record: u64,
    /// Bytes of the capacity that no record can use.
    pub fixed: u64,
}

impl Footprint {
    /// Records take their payload's length and no more.
    pub const EXACT: Self = Self { block: 1, per_block: 0, per_record: 0, fixed: 0 };

    /// The bytes that a record with a payload of `len` takes.
    pub fn of(&self, len: usize) -> u64 {
        let block = self.block.max(1);
        let blocks = (len as u64).div_ceil(block);
        blocks.saturating_mul(block.saturating_add(self.per_block)).saturating_add(self.per_record)
    }
}

/// An open backend's limits and state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Info {
    /// Where it keeps its records.
    pub storage: Storage,
    /// The alignment at which buffers need no further copy, at most [`ALIGNMENT`](crate::ALIGNMENT).
    pub alignment: usize,
    /// The most keys in one call.
    pub max_batch: usize,
    /// The longest payload.
    pub max_payload: usize,
    /// The space that records take.
    pub footprint: Footprint,
    /// Names the stored data, the same after every reopen and whatever the options. No other store
    /// may have it. Without it, the manager tells persistent stores apart by their options.
    pub store_id: Option<String>,
    /// What the operator should know: each fallback taken, and damage found at start.
    pub notices: Vec<String>,
    /// How many records were found damaged, and dropped, at open.
    pub lost_records: u64,
    /// Whether it wants [`register`](crate::Backend::register) to be called.
    pub registers_segments: bool,
    /// Whether it can read into, and write from, the memory of a CUDA device.
    pub takes_device_buffers: bool,
    /// How long a record lasts after its last put or [`touch`](crate::Backend::touch).
    pub expiry: Option<Duration>,
    /// Whether it wants to be asked what it has [`dropped`](crate::Backend::dropped).
    pub drops_records: bool,
    /// Whether it can [`resize`](crate::Backend::resize).
    pub resizable: bool,
    /// Whether its records can be [borrowed](crate::Backend::borrow).
    pub lends_records: bool,
    /// Whether it can give [`headers`](crate::Backend::headers) without payloads.
    pub gives_headers: bool,
}

impl Info {
    /// A backend with no limits of its own, whose records take their exact length.
    pub fn new(storage: Storage) -> Self {
        Self {
            storage,
            alignment: 1,
            max_batch: 1024,
            max_payload: MAX_PAYLOAD,
            footprint: Footprint::EXACT,
            store_id: None,
            notices: Vec::new(),
            lost_records: 0,
            registers_segments: false,
            takes_device_buffers: false,
            expiry: None,
            drops_records: false,
            resizable: false,
            lends_records: false,
            gives_headers: false,
        }
    }
}
