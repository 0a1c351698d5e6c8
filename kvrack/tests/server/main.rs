//! The server and its clients, with real processes and sockets.
#![cfg(test)]

mod borrowing;
mod crash;
mod deaths;
mod flushing;
mod lifetime;
mod pressure;
mod protocol;
mod puppet;
mod raw;
mod recording;
mod resizing;
mod rig;
mod sharing;
mod socket;
