//! The scheduler and the workers, driven as an engine drives them.
#![cfg(test)]

mod identity;
mod loads;
mod memory;
mod rig;
mod saves;
