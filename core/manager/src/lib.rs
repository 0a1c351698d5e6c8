//! The storage manager: tiers, leases, eviction and recovery.
