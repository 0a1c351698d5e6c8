//! The storage manager: tiers, leases, eviction and recovery.
//!
//! To follow a chunk to a disk and back, read `embedded/store`, `state`, `state/queue` and
//! `tier/writer`, and then `embedded/lease`, `embedded/load` and `tier/reader`.
#![forbid(unsafe_code)]

mod api;
use kvrack_audit as audit;
mod builder;
use kvrack_chunk as chunk;
mod clock;
pub use kvrack_config as config;
mod embedded;
mod hub;
use kvrack_chunk as identity;
mod marks;
use kvrack_policy as policy;
#[doc(hidden)]
pub mod service;
mod state;
mod status;
mod tier;

pub use api::{Lease, Load, Manager, Scope, Slot, Store, Wait};
pub use builder::{Builder, Checked, CheckedListener, CheckedTier};
pub use clock::{Clock, ManualClock};
pub use config::Config;
pub use identity::{Chain, Namespace, NamespaceBuilder};
pub use kvrack_audit::AuditStatus;
pub use status::{
    Latency, PoolStatus, RecentError, Resized, Status, TierState, TierStatus, Verified,
};
