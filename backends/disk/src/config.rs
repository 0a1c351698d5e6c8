//! The options of a `disk` tier.

use kvrack_backend::{Description, Result, Settings, Storage};

/// Which engine moves the payloads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Io {
    Auto,
    Uring,
    Threads,
}

pub(crate) struct Config {
    pub(crate) io: Io,
    pub(crate) store: kvrack_store::Config,
    pub(crate) description: Description,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let engines = [("auto", Io::Auto), ("uring", Io::Uring), ("threads", Io::Threads)];
        let io = options.choice("io", &engines)?;
        let store = kvrack_store::Config::read(settings, &mut options)?;
        let description = Description::new(Storage::Persistent, options.finish()?);
        Ok(Self { io, store, description })
    }
}
