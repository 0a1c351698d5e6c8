//! The disk backend on real files.
#![cfg(test)]

mod capacity;
mod conformance;
mod crash;
mod damage;
mod folders;
mod format;
mod model;
mod refusals;
mod resize;
mod rig;
mod subject;
