//! Opens a store with the best engine that the system allows.

use std::sync::Arc;

use kvrack_backend::{
    Backend, Capability, Description, Error, Factory, Result, Settings, async_trait,
};
use kvrack_store::IoEngine;

use crate::{
    config::{Config, Io},
    engine::{Ring, Threads},
};

/// Makes `disk` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct DiskFactory;

#[async_trait]
impl Factory for DiskFactory {
    fn name(&self) -> &str {
        "disk"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Resize]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let config = Config::read(settings)?;
        let mut notices = Vec::new();
        let engine = start_engine(config.io, &mut notices).await?;
        kvrack_store::open(config.store, engine, notices).await
    }
}

async fn start_engine(io: Io, notices: &mut Vec<String>) -> Result<Box<dyn IoEngine>> {
    if io != Io::Threads {
        let refusal = match Ring::start().await {
            Ok(ring) => return Ok(Box::new(ring)),
            Err(error) => format!("io_uring is not available: {error}"),
        };
        if io == Io::Uring {
            return Err(Error::config(format!("options.io: {refusal}; set it to auto or threads")));
        }
        notices.push(format!("{refusal}; threads read and write in its place"));
    }
    let threads = Threads::start().map_err(|it| Error::from(it).context("starting I/O threads"))?;
    Ok(Box::new(threads))
}
