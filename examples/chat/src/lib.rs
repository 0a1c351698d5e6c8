//! A small inference service on candle, whose attention reads kvrack's pages where they lie.
//!
//! To follow a request, read `service.rs`, `generate.rs` and `network.rs` in that order.

mod config;
mod generate;
mod hub;
mod interrupt;
mod model;
mod network;
mod pool;
mod protocol;
mod service;
mod text;

pub use hub::locate;
pub use protocol::{Failure, Finish, Message, Prompt, Request, Response};
pub use service::{Options, Service, Ticket};
