//! What the manager reports: its counters, and the results of a resize and of a verification.

use std::collections::BTreeMap;

use kvrack_audit::AuditStatus;
use serde::{Deserialize, Serialize};

/// Counts since the manager was opened, and how things stand now.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Status {
    /// Tokens whose KV the cache has supplied. Each counts once, however many ranks load it.
    pub loaded_tokens: u64,
    /// Chunks that lookups asked for.
    pub looked_up_chunks: u64,
    /// Chunks that lookups found.
    pub hit_chunks: u64,
    /// The tokens of the chunks that lookups asked for.
    pub looked_up_tokens: u64,
    /// The tokens of the chunks that lookups found. An engine loads only those that it lacks.
    pub hit_tokens: u64,
    /// Chunks that were committed.
    pub stored_chunks: u64,
    /// Chunks that stores gave up, for lack of room or because of a clear.
    pub dropped_chunks: u64,
    /// Leases that hold now.
    pub leases: u64,
    /// Events that listeners were too slow for.
    pub lost_events: u64,
    /// How long it has been open.
    pub uptime_seconds: f64,
    /// How long the lock around the index has been held. Every lookup waits for it.
    pub lock_holds: Latency,
    /// The last 16 errors that differ, the newest first.
    pub recent_errors: Vec<RecentError>,
    /// The pool.
    pub pool: PoolStatus,
    /// The tiers, the fastest first.
    pub tiers: Vec<TierStatus>,
    /// Each model that has chunks or has been asked for, the largest first.
    pub by_model: Vec<Usage>,
    /// The same for tenants.
    pub by_tenant: Vec<Usage>,
    /// The prompts that are pinned.
    pub pins: Vec<PinStatus>,
}

/// What one model or one tenant holds, and what it has got from the cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// A model's name, or eight hexadecimal digits of a hash of a tenant's salt.
    pub name: String,
    /// What it takes in this host's own tiers together.
    pub bytes: u64,
    /// Its chunks there. Each rank counts, in each tier that holds it.
    pub chunks: u64,
    /// Its part of [`Status::looked_up_tokens`].
    pub looked_up_tokens: u64,
    /// Its part of [`Status::hit_tokens`].
    pub hit_tokens: u64,
    /// Its part of [`Status::loaded_tokens`], which is the prefill that the cache has saved it.
    pub loaded_tokens: u64,
}

impl Usage {
    /// The name of the last row, if there are more than 64. It has the sums of the rest.
    pub const OTHERS: &str = "(others)";
}

/// A prompt that is pinned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PinStatus {
    /// What `kvrack unpin --id` takes.
    pub id: String,
    /// Its model, as [`Status::by_model`] names it.
    pub model: String,
    /// Its tenant, as [`Status::by_tenant`] names it.
    pub tenant: String,
    /// The tokens of its full chunks.
    pub tokens: u64,
    /// Those that a tier keeps for it now. The rest are not stored yet, or are over the limit.
    pub held_tokens: u64,
    /// When it ends, in seconds since 1970.
    pub expires: Option<u64>,
}

/// Something that went wrong in a tier, once or more.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RecentError {
    /// When it last did, in seconds since 1970.
    pub time: u64,
    /// The tier's name.
    pub tier: String,
    /// What went wrong, cut to 1 KiB.
    pub message: String,
    /// In how many calls.
    pub count: u64,
}

/// How long a tier's calls have taken. A call moves one chunk or a batch of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Latency {
    /// The calls. One that missed its deadline counts as having ended then.
    pub count: u64,
    /// Their time together.
    pub sum_seconds: f64,
    /// The longest of them.
    pub longest_seconds: f64,
    /// Rising bounds in seconds, each with the number of calls that took no longer.
    pub buckets: Vec<(f64, u64)>,
}

/// The pool's size.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolStatus {
    /// What it may grow to.
    pub capacity_bytes: u64,
    /// What it takes from the system.
    pub mapped_bytes: u64,
    /// What is cached in it or in flight.
    pub used_bytes: u64,
    /// The segments that a shrink has given up, and that a client or a backend still holds.
    pub retiring_bytes: u64,
}

/// Whether a tier is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TierState {
    /// It serves and takes chunks.
    Ready,
    /// Its records have not been scanned yet.
    #[default]
    Recovering,
    /// Its reads or its writes have failed, and are tried from time to time.
    // So that an old client can read a state that a later server has.
    #[serde(other)]
    Bypassed,
}

/// One tier's counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TierStatus {
    /// Its name in the config.
    pub name: String,
    /// The type of its backend.
    #[serde(rename = "type")]
    pub backend: String,
    /// Whether it is in use.
    pub state: TierState,
    /// Whether it serves chunks. A tier that is bypassed does, if only its writes have failed.
    pub readable: bool,
    /// The most that it may take. A shared tier has none, and its `used_bytes` and `chunks` are
    /// only what this host has lately seen of it.
    pub capacity_bytes: Option<u64>,
    /// Whether other hosts write to it too.
    pub shared: bool,
    /// Whether nothing is ever written to it.
    pub read_only: bool,
    /// What it takes, with the backend's overhead.
    pub used_bytes: u64,
    /// The chunks that it holds.
    pub chunks: u64,
    /// What pins hold of it, before compression.
    pub pinned_bytes: u64,
    /// The most that they may.
    pub pin_limit_bytes: u64,
    /// Chunks that loads got from it.
    pub hit_chunks: u64,
    /// Their length.
    pub hit_bytes: u64,
    /// Chunks that its backend has taken.
    pub written_chunks: u64,
    /// Their length.
    pub written_bytes: u64,
    /// Chunks that were not written, because the shared store had them.
    pub skipped_writes: u64,
    /// For a tier that takes a device's memory: whether stores and loads both pass the pool by.
    /// They cannot behind a server. If another tier is the reason, a notice names it.
    pub direct: Option<bool>,
    /// Chunks that went straight between it and a device, either way.
    pub direct_chunks: u64,
    /// Chunks that it gave up to make room.
    pub evicted_chunks: u64,
    /// Chunks that it has let go of, by reason: `evicted`, `expired`, `cleared`, `damaged`,
    /// `missing` and `write_failed`.
    pub removed: BTreeMap<String, u64>,
    /// Stored chunks that it did not get, because it was too small for them, or was behind or
    /// bypassed until RAM no longer held them.
    pub dropped_writes: u64,
    /// Stored chunks that its write budget declined. They are no loss to a flush.
    pub declined_writes: u64,
    /// Its write budget, if it has one.
    pub write_budget: Option<BudgetStatus>,
    /// Chunks whose write failed or missed its deadline.
    pub failed_writes: u64,
    /// Chunks whose read failed or missed its deadline.
    pub failed_reads: u64,
    /// Records that failed the check, at start or on a read, and were dropped.
    pub damaged_chunks: u64,
    /// The chunks that wait to be written, in RAM or in its queue, or are being written.
    pub queued_chunks: u64,
    /// Their length, and that of late writes which have not ended.
    pub queued_bytes: u64,
    /// Its reads and loans, with the check of their records. A hit in the pool needs neither.
    pub read_latency: Latency,
    /// Its writes, with the making of their checksums. A RAM tier makes none.
    pub write_latency: Latency,
    /// What its backend wants the operator to know, such as a fallback that it took.
    pub notices: Vec<String>,
    /// Its backend's own figures.
    pub metrics: BTreeMap<String, f64>,
    /// Its audit, if it has one.
    pub audit: Option<AuditStatus>,
    /// The latest thing that went wrong.
    pub last_error: Option<String>,
}

/// How a tier's `write_budget` stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BudgetStatus {
    /// The budget.
    pub bytes_a_day: u64,
    /// What the tier could write at once now.
    pub credit_bytes: u64,
}

/// How far a [`Manager::resize`](crate::Manager::resize) got.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resized {
    /// The tier.
    pub tier: String,
    /// Its capacity before.
    pub previous_bytes: u64,
    /// The capacity that was asked for.
    pub capacity_bytes: u64,
    /// The chunks that have been evicted for it.
    pub evicted_chunks: u64,
    /// Whether it is done. If not, it goes on by itself.
    pub complete: bool,
    /// What the tier still holds beyond its capacity, as it does while chunks are leased.
    pub excess_bytes: u64,
    /// As [`PoolStatus::retiring_bytes`], if it shrinks the pool.
    pub retiring_bytes: u64,
}

/// What [`Manager::verify`](crate::Manager::verify) found in one tier.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Verified {
    /// The tier.
    pub name: String,
    /// The chunks that it should have had.
    pub chunks: u64,
    /// Their length.
    pub bytes: u64,
    /// Those that failed the check, now or at start. They have been dropped.
    pub damaged: u64,
    /// Those that the backend did not have. They have been dropped.
    pub missing: u64,
    /// Those that could not be read. They have been kept.
    pub unreadable: u64,
}
