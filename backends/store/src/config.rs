//! The options that every backend built on the store shares.

use std::{path::PathBuf, time::Duration};

use kvrack_backend::{
    Description, Error, Footprint, Options, Result, Settings, Storage, show_size,
};

use crate::space::footprint;

pub(crate) const MAX_FOLDERS: usize = 64;

/// Whether payloads bypass the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direct {
    /// Where the file system allows it. A refusal becomes a notice.
    Auto,
    /// A refusal stops start-up.
    Always,
    /// They go through the page cache.
    Never,
}

/// Where a store is and how large it may grow.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) tier: String,
    pub(crate) folders: Vec<PathBuf>,
    pub(crate) capacity: Option<u64>,
    pub(crate) direct: Direct,
    pub(crate) timeout: Duration,
    /// What the tier's factory says of it, with the engine's options.
    pub description: Description,
}

impl Config {
    /// Reads `path` and `direct`, and touches no file.
    ///
    /// Read the engine's own options first: this refuses any key that is still unread.
    pub fn read(settings: &Settings, options: &mut Options<'_>) -> Result<Self> {
        let folders = options.paths("path")?;
        let modes = [("auto", Direct::Auto), ("true", Direct::Always), ("false", Direct::Never)];
        let direct = options.choice("direct", &modes)?;
        let description = Description::new(Storage::Persistent, options.finish()?);

        let count = folders.len();
        if count == 0 {
            return Err(options.error("path", "missing; name a folder, or a list of folders"));
        }
        if count > MAX_FOLDERS {
            let problem = format!("{count} folders are over the limit of {MAX_FOLDERS}");
            return Err(options.error("path", problem));
        }
        if let Some(twice) = (0..count).find(|&at| folders[..at].contains(&folders[at])) {
            let problem = format!("{} is listed twice; keep one", folders[twice].display());
            return Err(options.error("path", problem));
        }
        let capacity = settings.capacity;
        capacity.map(|capacity| room_in(capacity, count)).transpose()?;
        let (tier, timeout) = (settings.tier.clone(), settings.timeout);
        Ok(Self { tier, folders, capacity, direct, timeout, description })
    }
}

pub(crate) fn room_in(capacity: u64, folders: usize) -> Result<u64> {
    room_for(footprint(folders), capacity)
}

/// A capacity without its fixed part, unless that leaves too little.
pub fn room_for(footprint: Footprint, capacity: u64) -> Result<u64> {
    let least = footprint.fixed + footprint.of(1);
    if capacity < least {
        let (capacity, least) = (show_size(capacity), least.div_ceil(1024));
        return Err(Error::config(format!(
            "capacity: {capacity} cannot hold a chunk; give at least {least}KiB"
        )));
    }
    Ok(capacity.min(1 << 62) - footprint.fixed)
}

/// The error for a tier that is opened without a capacity.
pub fn no_capacity() -> Error {
    Error::config("capacity: missing; give the tier one, such as 100GiB")
}
