//! The `gds` backend where NVIDIA's cuFile cannot be had: with device memory but no GPU, and failing.
#![cfg(test)]

mod conformance;
mod direct;
mod faults;
#[allow(dead_code)]
#[path = "../../../backends/disk/tests/disk/rig.rs"]
mod rig;
mod stand_in;

use stand_in as subject;

kvrack_tests::present_module_list!();
