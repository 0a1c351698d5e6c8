//! The server and its clients, with real processes and sockets.
#![cfg(test)]

mod borrowing;
mod browser;
mod completions;
mod crash;
mod deaths;
mod deploy;
mod events;
mod flushing;
mod gpu;
mod http;
mod lifetime;
mod logs;
mod metrics;
mod page;
mod pressure;
mod prompts;
mod protocol;
mod puppet;
mod raw;
mod recording;
mod reloading;
mod resizing;
mod rig;
mod sharing;
mod socket;
mod status;
mod stuck;
mod taking_over;
