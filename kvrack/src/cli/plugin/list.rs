//! `kvrack plugin list`: every backend and listener that a config could name.

use std::{
    collections::HashSet,
    fmt,
    path::{Path, PathBuf},
    slice,
    time::Duration,
};

use kvrack_backend::{Factory, Result};
use kvrack_loader::Plugin;
use kvrack_manager::{Config, config::Source};
use serde::Serialize;

use crate::cli::{output, place::ConfigFile, table::Table};

const LOADING_TIME: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct Report {
    plugin_dirs: Vec<String>,
    plugins: Vec<Entry>,
}

#[derive(Default, Serialize)]
struct Entry {
    name: Option<String>,
    version: Option<String>,
    interface: Option<String>,
    backend: bool,
    listener: bool,
    capabilities: Vec<String>,
    /// None for a backend that is linked in.
    path: Option<String>,
    error: Option<String>,
}

pub(super) async fn run(file: &ConfigFile, json: bool) -> Result<()> {
    let config = file.load()?;
    let plugin_dirs = config.plugin_dirs.iter().map(|dir| dir.display().to_string()).collect();
    let libraries = libraries(&config);
    let builder = crate::builder(config);
    let mut plugins: Vec<_> = builder.linked_backends().iter().map(|it| Entry::of(&**it)).collect();
    plugins.sort_by(|a, b| a.name.cmp(&b.name));
    for path in libraries {
        plugins.push(Entry::load(&path).await);
    }
    output::report(&Report { plugin_dirs, plugins }, json)
}

/// Each file once: those of the folders in the order of the search, and then those named by path.
fn libraries(config: &Config) -> Vec<PathBuf> {
    let in_folders = config.plugin_dirs.iter().map(slice::from_ref).flat_map(|dir| {
        kvrack_loader::names(dir).into_iter().filter_map(|name| kvrack_loader::find(&name, dir))
    });
    let tiers = config.tiers.iter().map(|tier| &tier.source);
    let sources = tiers.chain(config.listeners.iter().map(|listener| &listener.source));
    let named = sources.filter_map(|source| match source {
        Source::Library(path) => Some(path.clone()),
        _ => None,
    });
    let mut seen = HashSet::new();
    let is_new = |path: &PathBuf| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()));
    in_folders.chain(named).filter(is_new).collect()
}

impl Entry {
    fn of(factory: &dyn Factory) -> Self {
        let capabilities = factory.capabilities().iter();
        Self {
            name: Some(factory.name().to_owned()),
            version: Some(env!("CARGO_PKG_VERSION").to_owned()),
            backend: true,
            capabilities: capabilities.map(|it| format!("{it:?}").to_lowercase()).collect(),
            ..Self::default()
        }
    }

    async fn load(path: &Path) -> Self {
        let (file, path) = (path.to_owned(), path.display().to_string());
        match super::loading::within(LOADING_TIME, move || Plugin::load(&file)).await {
            Ok(plugin) => {
                let (major, minor) = plugin.interface();
                Self {
                    version: Some(plugin.version().to_owned()),
                    interface: Some(format!("{major}.{minor}")),
                    backend: plugin.is_backend(),
                    listener: plugin.listeners().is_some(),
                    path: Some(path),
                    ..Self::of(&plugin)
                }
            }
            Err(error) => {
                let error = error.to_string();
                let reason = error.trim_start_matches(&format!("plugin {path}: ")).to_owned();
                Self { path: Some(path), error: Some(reason), ..Self::default() }
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["name", "version", "interface", "capabilities", "path"], &[]);
        for entry in self.plugins.iter().filter(|entry| entry.error.is_none()) {
            let listener = entry.listener.then_some("listener");
            let all: Vec<_> =
                entry.capabilities.iter().map(String::as_str).chain(listener).collect();
            let all = (!all.is_empty()).then(|| all.join(", "));
            let cells = [&entry.name, &entry.version, &entry.interface, &all];
            let cells = cells.into_iter().map(|cell| cell.as_deref().unwrap_or("-"));
            table.row(cells.chain([entry.path.as_deref().unwrap_or("linked in")]));
        }
        writeln!(f, "{table}")?;
        for Entry { path, error, .. } in &self.plugins {
            if let (Some(path), Some(error)) = (path, error) {
                writeln!(f, "{}", output::plain(format_args!("not loaded: {path}: {error}")))?;
            }
        }
        writeln!(f, "plugin_dirs: {}", output::plain(self.plugin_dirs.join(", ")))
    }
}
