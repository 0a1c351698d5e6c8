//! Plugins in C, through a real manager. All but the example are built from a kept header.
#![cfg(test)]

mod example;
mod extensions;
mod faults;
mod options;
mod refusals;
mod rig;
