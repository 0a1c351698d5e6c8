//! The s3 backend: its options, and the rest against MinIO.
#![allow(clippy::unwrap_used)]

mod live;
mod options;
