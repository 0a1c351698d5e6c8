//! The options of an `mmap` tier.

use std::path::PathBuf;

use kvrack_backend::{Description, Result, Settings, Storage, show_size};

use crate::{
    blob::BLOCK,
    space::{FOOTPRINT, LARGEST_BLOB},
};

const DEFAULT_BLOB_SIZE: u64 = 64 << 20;

pub(crate) struct Config {
    pub(crate) tier: String,
    /// Without one, the blobs are anonymous.
    pub(crate) folder: Option<PathBuf>,
    pub(crate) blob_size: u64,
    pub(crate) description: Description,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let folder = options.path("path")?;
        let blob_size = options.size("blob_size")?.unwrap_or(DEFAULT_BLOB_SIZE);
        let mut shown = options.finish()?;
        if !(2 * BLOCK..=LARGEST_BLOB).contains(&blob_size) {
            let problem = format!("must be from 8KiB to {}", show_size(LARGEST_BLOB));
            return Err(options.error("blob_size", problem));
        }
        shown.insert("blob_size".to_owned(), show_size(blob_size).into());
        settings.capacity.map(room_in).transpose()?;
        let storage = if folder.is_some() { Storage::Persistent } else { Storage::Memory };
        let description = Description::new(storage, shown);
        Ok(Self { tier: settings.tier.clone(), folder, blob_size, description })
    }
}

/// A capacity without its fixed part, unless that leaves too little.
pub(crate) fn room_in(capacity: u64) -> Result<u64> {
    kvrack_store::room_for(FOOTPRINT, capacity)
}
