//! A loaded plugin, as a factory of backends or of listeners.

use std::{path::Path, sync::Arc};

use kvrack_backend::{
    Backend, Capability, Description, Error, Factory, ListenerFactory, Result, Settings,
    async_trait,
};

use crate::{
    backend::PluginBackend,
    host::{HOST, WAKER},
    instance::Instance,
    library::{self, Symbols},
    listener::Factory as Listeners,
    setup,
    table::{Offer, Table},
    threads,
};

/// A shared library that makes backends, or listeners, or both.
#[derive(Clone, Debug)]
pub struct Plugin(Arc<Offer>);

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
        Offer::read(symbols).map(Arc::new).map(Self)
    }

    /// The plugin's own version.
    pub fn version(&self) -> &str {
        &self.0.version
    }

    /// The major and minor version of the interface that it was built with.
    pub fn interface(&self) -> (u32, u32) {
        (self.0.interface.major, self.0.interface.minor)
    }

    /// Whether it makes backends. If not, it refuses to as a [`Factory`].
    pub fn is_backend(&self) -> bool {
        self.0.backend.is_some()
    }

    /// What makes its listeners, if it has any.
    pub fn listeners(&self) -> Option<Arc<dyn ListenerFactory>> {
        Some(Arc::new(Listeners { name: self.0.name.clone(), table: self.0.listener? }))
    }

    fn table(&self) -> Result<&Arc<Table>> {
        let advice = "the plugin is a listener and no backend; name it under `listeners`";
        self.0.backend.as_ref().ok_or_else(|| Error::config(advice))
    }
}

#[async_trait]
impl Factory for Plugin {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn capabilities(&self) -> &[Capability] {
        &self.0.capabilities
    }

    fn describe(&self, settings: &Settings) -> Result<Description> {
        setup::describe(&HOST, self.table()?, settings)
    }

    async fn open(&self, settings: &Settings) -> Result<Arc<dyn Backend>> {
        let (table, settings) = (self.table()?.clone(), settings.clone());
        let opened = threads::elsewhere(move || {
            PluginBackend::new(Instance::open(table, &settings, &HOST, WAKER)?)
        });
        Ok(Arc::new(opened.await?))
    }
}
