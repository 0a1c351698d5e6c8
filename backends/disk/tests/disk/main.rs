//! The disk backend on real files.
#![cfg(test)]

mod capacity;
mod churn;
mod conformance;
mod crash;
mod damage;
mod folders;
mod format;
mod hung_drive;
mod kill;
mod model;
mod refusals;
mod resize;
mod rig;
mod seccomp;
mod subject;
mod tmpfs;
mod wipe;
