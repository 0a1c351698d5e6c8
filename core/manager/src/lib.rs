//! The storage manager: tiers, leases, eviction and recovery.
//!
//! Each module imports only those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `marks` | What has been cleared, as plain data and as files |
//! | `tier` | One tier: its backend, and its write queue, health and counters as plain data |
//! | `handovers` | The chunks that RAM keeps for another engine to load, as plain data |
//! | `pins`, `departures`, `activity` | The pinned prompts, why chunks have left, and who has asked for what, as plain data |
//! | `catalog` | The namespaces that have been used, by their fields |
//! | `placement` | The one function that says which tiers get a chunk |
//! | `policy_files` | What the eviction policies have learnt, over a restart |
//! | `budgets`, `credit_file` | Which of those tiers' write budgets decline it, and their credit over a restart |
//! | `state` | Carries a placement out, on the index and the queues, under the one `lock` |
//! | `outage`, `expiry` | What failing calls, and time, do to that state |
//! | `io` | The tasks that make the backends follow the index |
//! | `embedded` | Store, lookup, load, flush, clear and resize, in this process |
//! | `api`, `builder` | What a program holds, and how it opens one |
#![forbid(unsafe_code)]

mod activity;
mod api;
mod budgets;
mod builder;
mod catalog;
mod clock;
mod credit_file;
mod departures;
mod embedded;
mod events;
mod expiry;
mod explanation;
mod handovers;
mod hub;
mod io;
mod lock;
mod marks;
mod outage;
mod params;
mod pins;
mod placement;
mod policy_files;
mod saved;
#[doc(hidden)]
pub mod service;
mod state;
mod state_files;
mod status;
mod tier;

pub use api::{Lease, Load, Manager, Store};
pub use builder::{Builder, Checked, CheckedListener, CheckedTier, Migrated};
#[doc(hidden)]
pub use builder::{Restored, Successor};
pub use clock::{Clock, ManualClock};
pub use explanation::{Explanation, Miss, MissCause, Source};
pub use kvrack_audit::AuditStatus;
pub use kvrack_chunk::{Chain, Namespace, NamespaceBuilder};
pub use kvrack_config::{self as config, Config};
pub use params::{Scope, Slot, Wait};
pub use status::{
    BudgetStatus, Latency, PinStatus, PoolStatus, RecentError, Resized, Status, TierState,
    TierStatus, Usage, Verified,
};
