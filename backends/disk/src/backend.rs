//! Opens a store with the best engine that the system allows.

use std::sync::Arc;

use kvrack_backend::{
    Backend, Capability, Description, Error, Factory, Result, Settings, async_trait,
};
use kvrack_store::{Config, IoEngine};

use crate::engine::Engine;

/// Which engine moves the payloads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Io {
    Auto,
    Uring,
    Threads,
}

/// Makes `disk` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskFactory;

#[async_trait]
impl Factory for DiskFactory {
    fn name(&self) -> &str {
        "disk"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize, Capability::Wipe, Capability::Metrics]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        read_options(settings).map(|(_, config)| config.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let (io, config) = read_options(settings)?;
        let mut notices = Vec::new();
        let engine = start_engine(io, &mut notices).await?;
        kvrack_store::open(config, engine, notices).await
    }
}

fn read_options(settings: &Settings) -> Result<(Io, Config)> {
    let mut options = settings.options()?;
    let engines = [("auto", Io::Auto), ("uring", Io::Uring), ("threads", Io::Threads)];
    Ok((options.choice("io", &engines)?, Config::read(settings, &mut options)?))
}

async fn start_engine(io: Io, notices: &mut Vec<String>) -> Result<Box<dyn IoEngine>> {
    if io != Io::Threads {
        let refusal = match Engine::with_rings().await {
            Ok(engine) => return Ok(Box::new(engine)),
            Err(error) => format!("io_uring is not available: {error}"),
        };
        if io == Io::Uring {
            return Err(Error::config(format!("options.io: {refusal}; set it to auto or threads")));
        }
        notices.push(format!("{refusal}; threads read and write in its place"));
    }
    Ok(Box::new(Engine::with_threads()))
}
