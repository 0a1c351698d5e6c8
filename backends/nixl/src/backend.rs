//! Opens a store over NIXL.

use std::{env, sync::Arc};

use kvrack_backend::{Backend, Capability, Description, Factory, Result, Settings, async_trait};

use crate::{config::Config, engine::Engine};

/// With one of these, NIXL starts a client or a server that no option of its agent turns off.
const NETWORK_VARIABLES: [&str; 3] =
    ["NIXL_ETCD_ENDPOINTS", "NIXL_TCPSTORE_ENDPOINT", "NIXL_TELEMETRY_EXPORTER"];

/// Makes `nixl` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct NixlFactory;

#[async_trait]
impl Factory for NixlFactory {
    fn name(&self) -> &str {
        "nixl"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Segments, Capability::Resize]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.store.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let Config { places, plugin, store } = Config::read(settings)?;
        let engine = Engine::start(places, plugin).await?;
        let notices = NETWORK_VARIABLES.iter().filter(|it| env::var_os(it).is_some()).map(|it| {
            format!("{it} is set, so NIXL may use the network; this tier does not need it")
        });
        kvrack_store::open(store, Box::new(engine), notices.collect()).await
    }
}
