//! The options of a `nixl` tier.

use kvrack_backend::{Result, Settings};
use serde_json::Value;

use crate::{library::Places, plugin::Plugin};

pub(crate) struct Config {
    pub(crate) places: Places,
    pub(crate) plugin: Plugin,
    pub(crate) store: kvrack_store::Config,
}

impl Config {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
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
