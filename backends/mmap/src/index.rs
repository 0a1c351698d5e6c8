//! The JSON index. The blobs describe themselves, so it only tells what has gone missing.

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u64 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    pub(crate) version: u64,
    pub(crate) store_id: String,
    pub(crate) owner: String,
    pub(crate) geometry: Geometry,
    pub(crate) blobs: Vec<Listed>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Geometry {
    pub(crate) block_bytes: u64,
    pub(crate) blob_bytes: u64,
    pub(crate) capacity_bytes: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) file: String,
    pub(crate) bytes: u64,
    pub(crate) pages: u32,
}

pub(crate) fn parse(text: &[u8]) -> serde_json::Result<Index> {
    // An editor may have added a byte-order mark.
    serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
}
