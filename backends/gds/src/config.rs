//! The options of a `gds` tier.

use std::path::PathBuf;

use kvrack_backend::{Description, Result, Settings, Storage};
use kvrack_vendor::cufile;

pub(crate) struct Config {
    pub(crate) cufile: Option<PathBuf>,
    pub(crate) store: kvrack_store::Config,
    pub(crate) description: Description,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        Ok(Self {
            cufile: options.path(cufile::WANTED.option)?,
            store: kvrack_store::Config::read(settings, &mut options)?,
            description: Description::new(Storage::Persistent, options.finish()?),
        })
    }
}
