//! The listeners that a config names.

use std::{path::PathBuf, sync::Arc, thread};

use kvrack_backend::{Error, ErrorKind, Listener, ListenerFactory, Result, Settings};
use kvrack_loader::Plugin;
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::{Builder, plan::OPENING_TIME};
use kvrack_config::{ListenerConfig, Source};

use crate::tier::within;

/// One listener of a [`Checked`](super::Checked) config.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CheckedListener {
    /// Its plugin's name.
    #[serde(rename = "type")]
    pub name: String,
    /// The plugin.
    pub library: PathBuf,
    /// Every option in effect, with secrets hidden.
    pub options: Map<String, Value>,
}

pub(super) struct Planned {
    pub(super) checked: CheckedListener,
    factory: Arc<dyn ListenerFactory>,
    settings: Settings,
}

impl Builder {
    /// One whose plugin is not on this machine is left out, with a warning.
    pub(super) fn plan_listeners(&self, warnings: &mut Vec<String>) -> Result<Vec<Planned>> {
        let (mut planned, dirs) = (Vec::new(), &self.config.plugin_dirs);
        for (index, listener) in self.config.listeners.iter().enumerate() {
            let place = format!("listeners[{index}]");
            let library = match &listener.source {
                Source::Library(path) if path.exists() => Ok(path.clone()),
                Source::Library(path) => Err(format!("library: {path:?} does not exist; check the path")),
                Source::Type(name) => kvrack_loader::find(name, dirs).ok_or_else(|| {
                    format!("type: the plugin {name:?} is in none of {dirs:?}; add its folder to plugin_dirs")
                }),
            };
            match library {
                Ok(library) => planned
                    .push(self.plan_listener(listener, library).map_err(|it| it.context(place))?),
                Err(lack) => warnings.push(format!("{place}: {lack}")),
            }
        }
        Ok(planned)
    }

    fn plan_listener(&self, listener: &ListenerConfig, library: PathBuf) -> Result<Planned> {
        let factory = Plugin::load(&library)?.listeners().ok_or_else(|| {
            Error::config(format!(
                "{library:?} is a backend and no listener; name it under `tiers`"
            ))
        })?;
        let mut settings = Settings::new(factory.name(), None, listener.options.clone());
        settings.base_dir = self.config.base_dir.clone();
        let (name, options) = (factory.name().to_owned(), factory.describe(&settings)?);
        Ok(Planned { checked: CheckedListener { name, library, options }, factory, settings })
    }

    pub(super) async fn open_listeners(&self) -> Result<Vec<Box<dyn Listener>>> {
        let mut listeners = Vec::new();
        for Planned { checked, factory, settings } in self.plan_listeners(&mut Vec::new())? {
            let opened = within(OPENING_TIME, open_detached(factory, settings)).await;
            let blame = |error: Error| error.context(format_args!("listener {:?}", checked.name));
            listeners.push(opened.result.map_err(blame)?);
        }
        Ok(listeners)
    }
}

/// In tokio's blocking pool, an open that hangs would keep the runtime from ever ending.
async fn open_detached(
    factory: Arc<dyn ListenerFactory>,
    settings: Settings,
) -> Result<Box<dyn Listener>> {
    let (sender, opened) = oneshot::channel();
    let open = move || drop(sender.send(factory.open(&settings)));
    thread::Builder::new().name("kvrack-open".into()).spawn(open)?;
    opened.await.map_err(|_| Error::new(ErrorKind::Internal, "the thread that opens it ended"))?
}
