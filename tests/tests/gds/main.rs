//! The `gds` backend on NVIDIA's cuFile, with buffers on the host.
#![cfg(test)]

#[path = "../../../backends/disk/tests/disk/damage.rs"]
mod damage;
mod refusals;
#[allow(dead_code)]
#[path = "../../../backends/disk/tests/disk/rig.rs"]
mod rig;
mod subject;
mod transfers;

kvrack_tests::present_module_list!();
