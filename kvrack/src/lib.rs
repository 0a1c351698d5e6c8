//! kvrack keeps the KV cache of an LLM in RAM, on disk and wherever a plugin puts it, and hands it
//! back when a prompt starts the same way again. A load gives the right bytes or a miss.
//!
//! [`open`] a config to get a [`Manager`]. A [`Namespace`] turns a prompt into a [`Chain`] of keys,
//! one for each chunk. Store chunks under the chain, and look it up for a [`Lease`] on its longest
//! cached prefix:
//!
//! ```
//! use kvrack::{Config, Namespace, Wait};
//!
//! # #[tokio::main]
//! # async fn main() -> kvrack::Result<()> {
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! let config = Config::from_value(serde_json::json!({
//!     "state_dir": folder.join("state"),
//!     "tiers": [
//!         {"type": "cpu", "capacity": "64MiB"},
//!         {"type": "disk", "capacity": "1GiB", "options": {"path": folder.join("chunks")}},
//!     ],
//! }))?;
//! let manager = kvrack::builder(config).open().await?;
//! let namespace = Namespace::builder("llama-3-8b").dtype("bf16").chunk_tokens(4).build()?;
//!
//! let first = namespace.chain(&[1, 2, 3, 4, 5, 6, 7, 8])?;
//! manager.put(&first, &[b"KV of 1..4", b"KV of 5..8"], Wait::ForRoom).await?;
//!
//! // This prompt shares its first chunk with that one.
//! let second = namespace.chain(&[1, 2, 3, 4, 9, 9, 9, 9])?;
//! let mut chunks = [[0; 10]; 2];
//! assert_eq!(manager.lookup(&second).await.read_into(&mut chunks).await?, 1);
//! assert_eq!(&chunks[0], b"KV of 1..4");
//! manager.close().await
//! # }
//! ```
//!
//! [`connect`] gives the same [`Manager`] for the cache of a `kvrack serve`, which processes share.
//!
//! An engine with paged memory stores and loads through a [`Connector`] instead, with one copy each
//! way. [`backend`] has what a backend, a listener or an eviction policy implements, and [`mock`] is
//! a backend for tests.
//!
//! What these pages show is kept in later versions, as are `kvrack-backend`, `kvrack-sdk` and
//! `kvrack-conformance`. The other `kvrack-*` crates are internal, and may change at any time.
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod cli;

use std::path::Path;

#[doc(inline)]
pub use kvrack_attention as attention;
#[doc(inline)]
pub use kvrack_backend as backend;
pub use kvrack_backend::{Buffer, BufferMut, Error, ErrorKind, Key, Result};
pub use kvrack_connector::{Connector, Layout, PagedMemory, PinnedPool, PrefixKeeper};
pub use kvrack_manager::{
    AuditStatus, BudgetStatus, Builder, Chain, Clock, Config, Explanation, Latency, Lease, Load,
    Manager, ManualClock, Miss, MissCause, Namespace, NamespaceBuilder, PinStatus, PoolStatus,
    RecentError, Resized, Scope, Slot, Source, Status, Store, TierState, TierStatus, Usage,
    Verified, Wait, config::default_socket,
};
#[doc(inline)]
pub use kvrack_memory::elastic;
#[doc(inline)]
pub use kvrack_mock as mock;
#[doc(inline)]
pub use kvrack_primitives as primitives;
#[doc(inline)]
pub use kvrack_radix as radix;
pub use kvrack_server::connect;
#[doc(hidden)]
pub use kvrack_server::{ensure_server, inspect};

/// The suite that every backend must pass, for a backend's own tests.
pub mod conformance {
    pub use kvrack_conformance::{Failure, Report, Skip, run};
}

/// A manager's builder with `cpu`, `disk`, `fs`, `mmap` and `mock` linked in, and each backend whose
/// cargo feature is on. Any other type is a plugin.
pub fn builder(config: Config) -> Builder {
    let builder = Manager::builder(config);
    #[cfg(feature = "gds")]
    let builder = builder.backend(kvrack_gds::GdsFactory);
    #[cfg(feature = "nixl")]
    let builder = builder.backend(kvrack_nixl::NixlFactory);
    #[cfg(feature = "peers")]
    let builder = builder.backend(kvrack_peers::PeersFactory {
        #[cfg(feature = "nixl")]
        nixl: Some(kvrack_nixl::open_mover),
        #[cfg(not(feature = "nixl"))]
        nixl: None,
    });
    #[cfg(feature = "s3")]
    let builder = builder.backend(kvrack_s3::S3Factory);
    #[cfg(feature = "valkey")]
    let builder = builder.backend(kvrack_valkey::ValkeyFactory);
    builder
        .alias("redis", "valkey")
        .backend(kvrack_cpu::CpuFactory)
        .backend(kvrack_disk::DiskFactory)
        .backend(kvrack_fs::FsFactory)
        .backend(kvrack_mmap::MmapFactory)
        .backend(kvrack_mock::MockFactory)
}

/// Opens the tiers of a YAML or TOML config, under the `KVRACK_*` variables, and returns once they
/// have recovered what they hold.
pub async fn open(config: impl AsRef<Path>) -> Result<Manager> {
    builder(Config::load(Some(config.as_ref()))?).open().await
}
