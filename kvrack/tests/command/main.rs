//! The `kvrack` command, run as a user runs it.
#![cfg(test)]

mod bench;
mod check;
mod examples;
mod gds;
mod replay;
mod sandbox;
mod trace;
mod verify;
