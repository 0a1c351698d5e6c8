//! Plugins in C, through a real manager. All but the example are built from the kept header.
#![cfg(test)]

mod example;
mod extensions;
mod faults;
mod refusals;
mod rig;
