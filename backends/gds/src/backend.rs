//! Starts cuFile, and opens a store over it.

use std::sync::Arc;

use kvrack_backend::{Backend, Capability, Description, Factory, Result, Settings, async_trait};
use kvrack_store::blocking;

use crate::{config::Config, cufile::CuFile, engine::Engine};

/// Makes `gds` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct GdsFactory;

#[async_trait]
impl Factory for GdsFactory {
    fn name(&self) -> &str {
        "gds"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Segments, Capability::Devices, Capability::Resize]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let Config { cufile, store, .. } = Config::read(settings)?;
        CuFile::check_process()?;
        let cufile = blocking(move || CuFile::start(cufile.as_deref())).await?;
        let notices = vec![cufile.notice()];
        kvrack_store::open(store, Box::new(Engine::new(cufile)), notices).await
    }
}
