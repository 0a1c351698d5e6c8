//! Shared tiers from end to end. The tests in `live` start real servers.
#![cfg(test)]

mod host;
mod live;
#[allow(dead_code)]
#[path = "../server/rig.rs"]
mod rig;
#[allow(dead_code)]
#[path = "../command/sandbox.rs"]
mod sandbox;
mod unreachable;
