//! The storage manager: tiers, leases, eviction and recovery.
//!
//! To follow a chunk to a disk and back, read `store`, `state`, `state/queue`, `tier/writer`, and
//! then `lease`, `load` and `tier/reader`.
#![forbid(unsafe_code)]

mod builder;
mod chunk;
mod clock;
pub mod config;
mod hub;
mod identity;
mod lease;
mod load;
mod manager;
mod marks;
mod policy;
mod room;
mod state;
mod status;
mod store;
mod tier;
mod verify;

pub use builder::{Builder, Checked, CheckedTier};
pub use clock::{Clock, ManualClock};
pub use config::Config;
pub use identity::{Chain, Namespace, NamespaceBuilder};
pub use lease::Lease;
pub use load::Load;
pub use manager::{Manager, Scope};
pub use status::{PoolStatus, Status, TierState, TierStatus};
pub use store::{Slot, Store, Wait};
pub use verify::Verified;
