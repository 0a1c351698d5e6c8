//! Real MinIO and Valkey on loopback, and a proxy that fails on demand.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod process;
mod tls;
mod valkey;

pub use process::{free_port, programs};
pub use tls::Certificates;
pub use valkey::Valkey;
