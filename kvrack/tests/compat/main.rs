//! What earlier releases wrote keeps its meaning. `docs/compatibility.md` says how to add a release.
#![cfg(test)]

#[cfg(all(feature = "gds", feature = "nixl", feature = "s3", feature = "valkey"))]
mod configs;
mod keys;
#[cfg(all(feature = "s3", feature = "valkey"))]
mod live;
mod pages;
mod prompt;
mod recorder;
mod release;
#[allow(dead_code)]
#[path = "../server/rig.rs"]
mod rig;
mod socket;
mod stores;
mod wire;
