//! Real MinIO and Valkey on loopback, and a proxy that fails on demand.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod minio;
mod process;
mod proxy;
mod tls;
mod valkey;

pub use minio::Minio;
pub use process::{free_port, programs};
pub use proxy::{Fault, Proxy};
pub use tls::Certificates;
pub use valkey::Valkey;
