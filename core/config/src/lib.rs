//! The config: a YAML or TOML file, or the default for this machine, under `KVRACK_*` variables.
//!
//! Only the shape is checked here. Whether a backend exists and what its options mean is for
//! `Builder::check`, which knows the backends.
#![forbid(unsafe_code)]

mod audit;
mod encryption;
mod file;
mod http;
mod limits;
mod lmcache;
mod load;
mod machine;
mod quotas;
mod schema;
mod share;
mod tier;
mod variables;
mod yaml;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

pub use encryption::{Encryption, read_key};
#[doc(hidden)]
pub use file::read_text;
#[doc(hidden)]
pub use http::http_address;
pub use kvrack_audit::AuditConfig;
use kvrack_memory::Numa;
pub use machine::{check_memory, default_socket, memory_limit};
pub use quotas::Quotas;
use serde::Serialize;
use serde_json::Value;
pub use share::Share;
#[doc(hidden)]
pub use yaml::parse as parse_yaml;

/// Everything that a manager is opened from.
///
/// Its keys are the interface, and its fields are not. To change one in a program, give
/// [`load_with`](Self::load_with) its variable, or use [`from_value`](Self::from_value).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The file that it was read from.
    #[doc(hidden)]
    pub file: Option<PathBuf>,
    /// The `KVRACK_*` variables that changed it.
    #[doc(hidden)]
    pub variables: Vec<String>,
    /// Where relative paths start: the folder of the file, or else the working folder.
    #[doc(hidden)]
    pub base_dir: PathBuf,
    /// Where plugins are looked for, in order.
    #[doc(hidden)]
    pub plugin_dirs: Vec<PathBuf>,
    /// Where the manager keeps what must outlive every tier.
    #[doc(hidden)]
    pub state_dir: PathBuf,
    /// Where `kvrack serve` listens, and for whom.
    #[doc(hidden)]
    pub server: ServerConfig,
    /// The host memory that chunks pass through.
    #[doc(hidden)]
    pub pool: PoolConfig,
    /// The keys that seal every tier but RAM.
    #[doc(hidden)]
    pub encryption: Encryption,
    /// The tiers, fastest first.
    #[doc(hidden)]
    pub tiers: Vec<TierConfig>,
    /// The plugins that hear of changes to the cache.
    #[doc(hidden)]
    pub listeners: Vec<ListenerConfig>,
}

/// The `server` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerConfig {
    /// The Unix socket.
    pub socket: PathBuf,
    /// The name or number of a group whose members may connect, beside the owner.
    pub socket_group: Option<String>,
    /// The file to which it adds each lookup, as a trace.
    pub record: Option<PathBuf>,
    /// Where it answers probes, scrapes and browsers, if anywhere.
    pub http: Option<SocketAddr>,
}

/// The `pool` section.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PoolConfig {
    /// Bytes for chunks in flight, beyond what the tiers keep in the pool.
    pub staging: u64,
    /// Whether all of the pool is faulted in at start.
    pub preallocate: bool,
    /// Whether huge pages are required or refused. `None` takes them where there are any.
    pub hugepages: Option<bool>,
    /// Which NUMA node the memory comes from.
    pub numa: Numa,
}

/// One entry of `tiers`.
#[derive(Clone, derive_more::Debug, PartialEq)]
#[non_exhaustive]
pub struct TierConfig {
    /// Unique in the config, whatever the case.
    pub name: String,
    /// Which backend stores its records.
    pub source: Source,
    /// The most bytes that it may take.
    pub capacity: Option<u64>,
    /// The name of its eviction policy, in lower case.
    pub eviction: Option<String>,
    /// The shares that tenants keep.
    pub quotas: Option<Quotas>,
    /// How much of it pins may hold.
    pub pin_limit: Option<Share>,
    /// When it takes a chunk.
    pub write: WriteMode,
    /// The most bytes that are written to it in a day.
    pub write_budget: Option<u64>,
    /// How long it keeps a chunk that is neither stored nor hit.
    pub ttl: Option<Duration>,
    /// The deadline of each operation on it.
    pub timeout: Duration,
    /// For a shared tier: how long a lookup waits for it.
    pub lookup_timeout: Option<Duration>,
    /// For a shared tier: whether nothing is ever written to it.
    pub read_only: bool,
    /// Whether its records are compressed.
    pub compression: Compression,
    /// The log of its operations, if one is wanted.
    pub audit: Option<AuditConfig>,
    /// The backend's options, as written. They may hold secrets, so `Debug` leaves them out.
    #[debug(skip)]
    pub options: Value,
}

/// When a tier takes a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WriteMode {
    /// When it is stored.
    Always,
    /// When the tier just above gives it up, or cannot take it.
    OnEvict,
    /// When it is loaded from another tier, or is stored again after its eviction.
    OnReuse,
}

impl WriteMode {
    /// Its word in a config.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How a tier compresses its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Compression {
    /// It does not.
    None,
    /// Every byte comes back as it was.
    Lossless,
}

/// One entry of `listeners`.
#[derive(Clone, derive_more::Debug, PartialEq)]
#[non_exhaustive]
pub struct ListenerConfig {
    /// Which plugin it is.
    pub source: Source,
    /// Its options, as written. They may hold secrets, so `Debug` leaves them out.
    #[debug(skip)]
    pub options: Value,
}

/// Where a tier's backend, or a listener, comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The linked backend of this name, or else its plugin. The name is in lower case.
    Type(String),
    /// The plugin in this file.
    Library(PathBuf),
}

impl Config {
    /// The socket of its server.
    pub fn socket(&self) -> &Path {
        &self.server.socket
    }

    /// What to call this config in a message: its file, and the variables that changed it.
    pub fn origin(&self) -> String {
        let file = self.file.as_ref().map_or("the config".into(), |file| file.to_string_lossy());
        match self.variables.as_slice() {
            [] => file.into_owned(),
            variables => format!("{file} (with {})", variables.join(", ")),
        }
    }
}
