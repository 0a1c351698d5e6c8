//! The storage manager: tiers, leases, eviction and recovery.
//!
//! Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `marks` | What has been cleared, as plain data and as files |
//! | `tier` | One tier: its backend, and its write queue, health and counters as plain data |
//! | `handovers` | The chunks that RAM keeps for another engine to load, as plain data |
//! | `placement` | The one function that says which tiers get a chunk |
//! | `budgets`, `credit_file` | Which of those tiers' write budgets decline it, and their credit over a restart |
//! | `state` | Carries a placement out, on the index and the queues, under the one `lock` |
//! | `outage`, `expiry` | What failing calls, and time, do to that state |
//! | `io` | The tasks that make the backends follow the index |
//! | `embedded` | Store, lookup, load, flush, clear and resize, in this process |
//! | `api`, `builder` | What a program holds, and how it opens one |
#![forbid(unsafe_code)]

mod api;
mod budgets;
mod builder;
mod clock;
mod credit_file;
mod embedded;
mod events;
mod expiry;
mod handovers;
mod hub;
mod io;
mod lock;
mod marks;
mod outage;
mod params;
mod placement;
mod saved;
#[doc(hidden)]
pub mod service;
mod state;
mod status;
mod tier;

pub use api::{Lease, Load, Manager, Store};
#[doc(hidden)]
pub use builder::{Restored, Successor};
pub use builder::{Builder, Checked, CheckedListener, CheckedTier, Migrated};
pub use clock::{Clock, ManualClock};
pub use kvrack_audit::AuditStatus;
pub use kvrack_chunk::{Chain, Namespace, NamespaceBuilder};
pub use kvrack_config::{self as config, Config};
pub use params::{Scope, Slot, Wait};
pub use status::{
    BudgetStatus, Latency, PoolStatus, RecentError, Resized, Status, TierState, TierStatus,
    Verified,
};
