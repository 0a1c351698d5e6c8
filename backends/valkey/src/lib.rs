//! The `valkey` backend: chunks in a Valkey or Redis that hosts share.
//!
//! `format` says what is stored, and `transfer` moves one record. Commands go through the `router`,
//! which knows the server or the cluster, to a `node`, which owns the connections.
#![forbid(unsafe_code)]

mod backend;
mod baseline;
mod batch;
mod config;
mod errors;
mod format;
mod listing;
mod node;
mod probe;
mod renewable;
mod request;
mod router;
mod topology;
mod transfer;

use std::sync::Arc;

use kvrack_backend::{
    Backend, Capability, Description, Factory, Result, Settings, Storage, async_trait,
};

#[doc(hidden)]
pub use baseline::Baseline;

use crate::{backend::Valkey, config::Config};

/// Opens tiers of `type: valkey`.
#[derive(Clone, Copy, Debug, Default)]
pub struct ValkeyFactory;

#[async_trait]
impl Factory for ValkeyFactory {
    fn name(&self) -> &str {
        "valkey"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Expiry, Capability::Purge]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Description::new(Storage::Shared, Config::read(settings)?.shown))
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Valkey::open(settings).await?))
    }
}
