//! The s3 backend: chunks in a bucket that hosts share.
//!
//! `docs/backends.md` has its options.
//!
//! To follow a payload, read `backend`, `upload`, `download` and `limited`, in that order.
#![forbid(unsafe_code)]

mod backend;
mod baseline;
mod body;
mod bucket;
mod client;
mod config;
mod credentials;
mod download;
mod failure;
mod format;
mod limited;
mod presence;
mod probe;
mod upload;

pub use backend::S3Factory;
#[doc(hidden)]
pub use baseline::Baseline;
