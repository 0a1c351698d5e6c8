//! The `kvrack` command, run as a user runs it.
#![cfg(test)]

mod bench;
mod check;
mod examples;
mod examples_rust;
mod gds;
mod plan;
mod plugin;
mod plugin_c;
mod replay;
mod sandbox;
mod trace;
mod verify;
