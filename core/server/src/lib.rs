//! One manager for the whole host, behind a Unix socket.
//!
//! Only control crosses the socket. A client maps the pool's segments, and is granted the buffers
//! in them that it may read or fill. Read `protocol` first, then `server/session` and `client`.

pub mod announcer;
mod client;
mod detached;
mod digest;
mod http;
mod launch;
mod protocol;
mod report;
mod server;
mod socket;
mod socket_path;

pub use client::{Follower, connect, connect_if_serving, inspect, reload, upgrade};
pub use launch::{Ensured, ensure_server};
pub use protocol::Reloaded;
pub use report::{About, ClientStatus, Report};
pub use server::{Program, Server};
pub use socket::Socket;
