//! Which tiers hold which chunks, what leases keep, and what each tier gives up next.
//!
//! This is plain data. It does no I/O, takes no lock and reads no clock.
#![forbid(unsafe_code)]

mod deadlines;
mod entries;
mod holdings;
mod index;
mod pins;
mod prefix;
mod probation;
mod shares;
mod space;
mod stored;
mod tier_set;

pub use entries::{Entries, RankId, RankState};
pub use holdings::{Holding, Holdings};
pub use index::{Index, LEASE_TIME, LeaseId, Time};
pub use pins::PinnedChunks;
pub use shares::Quotas;
pub use space::{Space, SpaceOptions};
pub use tier_set::TierSet;
