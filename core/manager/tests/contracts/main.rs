//! The manager's promises, held against the mock. Time is paused, so deadlines pass at once.
#![cfg(test)]

mod audit;
mod budget;
mod clearing;
mod compression;
mod devices;
mod encryption;
mod eviction;
mod explaining;
mod fleet_clears;
mod handovers;
mod hearsay;
mod hooks;
mod identity;
mod lending;
mod long_lookups;
mod model;
mod outages;
mod parts;
mod pinning;
mod prefetching;
mod pressure;
mod quotas;
mod races;
mod random;
mod recovery;
mod repair;
mod resizing;
mod rig;
mod searches;
mod shared;
mod start_up;
mod ttl;
mod usage;
mod write_modes;
mod wrong_bytes;
