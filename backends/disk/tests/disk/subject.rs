//! The backend that `rig` opens.

use kvrack_backend::Factory;
use serde_json::{Value, json};

/// Where folders are made. The system's temporary folder may be in RAM.
pub(crate) const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

pub(crate) fn factory() -> impl Factory {
    kvrack_disk::DiskFactory
}

/// The options, all but `path`, for each way of moving payloads. The usual one comes first.
pub(crate) fn engines() -> Vec<Value> {
    vec![json!({}), json!({"io": "threads"})]
}
