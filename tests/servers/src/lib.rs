//! Real MinIO, Valkey and Prometheus on loopback, and a proxy that fails on demand.
#![forbid(unsafe_code)]
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod minio;
mod process;
mod prometheus;
mod proxy;
mod tls;
mod valkey;

pub use minio::Minio;
pub use process::{free_port, programs};
pub use prometheus::Prometheus;
pub use proxy::{Fault, Proxy};
pub use tls::Certificates;
pub use valkey::Valkey;
