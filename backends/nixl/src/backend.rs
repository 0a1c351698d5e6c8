//! Reads the options of a `nixl` tier, and opens a store over NIXL.

use std::sync::Arc;

use kvrack_backend::{Backend, Capability, Description, Factory, Result, Settings, async_trait};
use serde_json::Value;

use crate::{agent, engine::Engine, library::Places, plugin::Plugin};

/// Makes `nixl` backends.
#[derive(Clone, Copy, Debug, Default)]
pub struct NixlFactory;

#[async_trait]
impl Factory for NixlFactory {
    fn name(&self) -> &str {
        "nixl"
    }

    fn capabilities(&self) -> &[Capability] {
        &[Capability::Segments, Capability::Resize, Capability::Wipe, Capability::Metrics]
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        Ok(Config::read(settings)?.store.description)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let Config { places, plugin, store } = Config::read(settings)?;
        let engine = Engine::start(places, plugin).await?;
        let notices = agent::network_variables().map(|it| it + "; this tier does not need it");
        kvrack_store::open(store, Box::new(engine), notices.collect()).await
    }
}

struct Config {
    places: Places,
    plugin: Plugin,
    store: kvrack_store::Config,
}

impl Config {
    fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let places = Places {
            nixl: options.path("library")?,
            cufile: options.path("cufile")?,
            cudart: options.path("cudart")?,
        };
        let name = options.text("plugin")?;
        let params = options.raw("params")?.unwrap_or(&Value::Null);
        let mut store = kvrack_store::Config::read(settings, &mut options)?;
        let plugin = Plugin::read(name.as_deref().unwrap_or("POSIX"), params)?;

        let shown = &mut store.description.options;
        shown.insert("plugin".to_owned(), plugin.name.as_str().into());
        shown.insert("params".to_owned(), plugin.shown_params());
        Ok(Self { places, plugin, store })
    }
}
