//! From a tier's settings to an open backend.

use std::{net::TcpListener, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde_json::{Map, Value};

use crate::{Backend, Capability, Options, Result, Storage};

/// What the config says about one tier's backend.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// The tier's name.
    pub tier: String,
    /// The most bytes that the tier may take.
    pub capacity: Option<u64>,
    /// How long the manager waits for a call.
    pub timeout: Duration,
    /// Whether the manager will only read, so that the backend needs no right to write.
    pub read_only: bool,
    /// Where relative paths start: the folder of the config file.
    pub base_dir: PathBuf,
    /// The tier's `options`, as written. They may hold secrets.
    pub options: Value,
    /// For a `peers` tier: the socket on which the tier that it replaces has listened.
    #[doc(hidden)]
    pub listener: Option<Arc<TcpListener>>,
}

impl Settings {
    /// The [`timeout`](Self::timeout) of a tier that names none.
    pub const TIMEOUT: Duration = Duration::from_secs(10);

    /// Settings whose relative paths start at the working folder.
    pub fn new(tier: impl Into<String>, capacity: Option<u64>, options: Value) -> Self {
        let (tier, base_dir) = (tier.into(), PathBuf::from("."));
        let (timeout, listener) = (Self::TIMEOUT, None);
        Self { tier, capacity, timeout, read_only: false, base_dir, options, listener }
    }

    /// A typed reader over the options.
    pub fn options(&self) -> Result<Options<'_>> {
        Options::new("options", &self.options, &self.base_dir)
    }
}

/// What can be said of a backend without opening it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// Where it would keep its records.
    pub storage: Storage,
    /// Every option with the value in effect, and secrets hidden: what [`Options::finish`] gives.
    pub options: Map<String, Value>,
    /// The capacity of a tier that names none. Without this, the config must name one.
    pub default_capacity: Option<u64>,
    /// Whether its backends have [`peers`](Backend::peers), and so take no writes.
    #[doc(hidden)]
    pub is_peers: bool,
}

impl Description {
    /// A backend whose tier must name a capacity.
    pub fn new(storage: Storage, options: Map<String, Value>) -> Self {
        Self { storage, options, default_capacity: None, is_peers: false }
    }
}

/// One type of backend, such as `disk`. Any number of tiers may be opened from it.
#[async_trait]
pub trait Factory: Send + Sync + 'static {
    /// The name that a config gives as `type`.
    fn name(&self) -> &str;

    /// What its backends can do under some options, for `kvrack plugin list`.
    fn capabilities(&self) -> &[Capability] {
        &[]
    }

    /// Validates the settings. It creates nothing and connects to nothing.
    fn describe(&self, settings: &Settings) -> Result<Description>;

    /// Opens a backend. An error stops start-up, so a shared store that is merely out of reach
    /// should open, and fail its calls until it is back.
    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>>;
}
