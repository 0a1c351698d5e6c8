//! Starts cuFile, and opens a store over it.

use std::{path::PathBuf, sync::Arc};

use kvrack_backend::{Backend, Capability, Description, Factory, Result, Settings, async_trait};
use kvrack_store::{Config, blocking};
use kvrack_vendor::cufile::WANTED;

use crate::{cufile::CuFile, engine::Engine};

/// Makes `gds` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct GdsFactory;

#[async_trait]
impl Factory for GdsFactory {
    fn name(&self) -> &str {
        "gds"
    }

    fn capabilities(&self) -> &[Capability] {
        &[
            Capability::Segments,
            Capability::Devices,
            Capability::Resize,
            Capability::Wipe,
            Capability::Metrics,
        ]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        read_options(settings).map(|(_, config)| config.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let (library, config) = read_options(settings)?;
        CuFile::check_process()?;
        let cufile = blocking(move || CuFile::start(library.as_deref())).await?;
        let notices = vec![cufile.notice()];
        kvrack_store::open(config, Box::new(Engine::new(cufile)), notices).await
    }
}

/// Where cuFile is, if the options say, and the store's own options.
fn read_options(settings: &Settings) -> Result<(Option<PathBuf>, Config)> {
    let mut options = settings.options()?;
    Ok((options.path(WANTED.option)?, Config::read(settings, &mut options)?))
}
