//! The mmap backend on real files and in anonymous memory. The rig, and the tests that hold for
//! any store in a folder, are those of `disk`.
#![cfg(test)]

#[path = "../../../disk/tests/disk/churn.rs"]
mod churn;
mod closing;
mod conformance;
mod cuts;
mod damage;
mod folders;
mod format;
mod indexes;
#[path = "../../../disk/tests/disk/kill.rs"]
mod kill;
mod lending;
mod model;
mod refusals;
#[allow(dead_code)]
#[path = "../../../disk/tests/disk/rig.rs"]
mod rig;
#[path = "../../../disk/tests/disk/seccomp.rs"]
mod seccomp;
mod sectors;
mod subject;
#[path = "../../../disk/tests/disk/tmpfs.rs"]
mod tmpfs;
#[path = "../../../disk/tests/disk/wipe.rs"]
mod wipe;
mod wipe_loans;
