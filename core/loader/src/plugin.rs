//! A loaded plugin, as a factory of backends.

use std::{path::Path, sync::Arc};

use kvrack_backend::{Backend, Description, Factory, Result, Settings, async_trait};

use crate::{
    backend::PluginBackend,
    instance::{self, Instance},
    library::{self, Symbols},
    table::Table,
    threads,
};

/// A shared library that makes backends.
#[derive(Clone, Debug)]
pub struct Plugin(Arc<Table>);

impl Plugin {
    /// Loads the library at `path`, for the life of the process. This runs its code, so it must be
    /// one that you trust.
    ///
    /// A file that is no plugin is a [`Config`](kvrack_backend::ErrorKind::Config) error, and a plugin for another
    /// interface is [`Incompatible`](kvrack_backend::ErrorKind::Incompatible).
    /// Both name the path.
    pub fn load(path: &Path) -> Result<Self> {
        library::open(path)
            .and_then(|symbols| Self::new(&symbols))
            .map_err(|error| error.context(format_args!("plugin {}", path.display())))
    }

    pub(crate) fn new(symbols: &Symbols) -> Result<Self> {
        Table::read(symbols).map(Arc::new).map(Self)
    }

    /// The plugin's own version.
    pub fn version(&self) -> &str {
        &self.0.version
    }

    /// The major and minor version of the interface that it was built with.
    pub fn interface(&self) -> (u32, u32) {
        (self.0.interface.major, self.0.interface.minor)
    }
}

#[async_trait]
impl Factory for Plugin {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        instance::describe(&self.0, settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let (table, settings) = (self.0.clone(), settings.clone());
        let opened =
            threads::elsewhere(move || PluginBackend::new(Instance::open(table, &settings)?));
        Ok(Arc::new(opened.await?))
    }
}
