//! Takes a clear to the stores that the config no longer names. A persistent one is opened and
//! erased. A shared one gets a floor, for when it is named again.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Factory, Result, async_trait};
use kvrack_chunk::{Stamp, Target};
use kvrack_config::Config;
use kvrack_lock::Mutex;
use serde_json::json;

use super::{
    Builder,
    registry::{self, Entry, Location, Registration},
};
use crate::{
    api::Manager,
    embedded::AbsentStores,
    marks::{self, Marks},
    params::Scope,
    service::{self, Cleared},
    tier::blocking,
};

pub(super) struct Absent {
    state_dir: PathBuf,
    key_files: Vec<PathBuf>,
    factories: Vec<Arc<dyn Factory>>,
    /// Whether its manager is itself one that was opened for a clear.
    is_nested: bool,
    own: Mutex<Vec<Registration>>,
    /// Two clears at once would find each other in the stores.
    turn: tokio::sync::Mutex<()>,
}

/// What a clear does about one entry of the registry.
enum Task {
    Erase(Location),
    Note(String),
    Fail(String, Error),
}

impl Absent {
    pub(super) fn new(builder: &Builder) -> Self {
        Self {
            state_dir: builder.config.state_dir.clone(),
            key_files: builder.config.encryption.key_files.clone(),
            factories: builder.factories.clone(),
            is_nested: builder.absent_store.is_some(),
            own: Mutex::default(),
            turn: ().into(),
        }
    }

    /// Notes the manager's own stores, for later clears.
    pub(super) async fn register(&self, stores: Vec<Registration>) -> Result<()> {
        if !self.is_nested {
            let written = blocking(|| stores.into_iter().map(Registration::write).collect());
            *self.own.lock() = written.await?;
        }
        Ok(())
    }

    /// Says how many chunks of the scope the store had.
    async fn erase(&self, location: Location, scope: &Scope) -> Result<u64> {
        let config = json!({"state_dir": self.state_dir, "tiers": [location.tier]});
        let mut config = Config::from_value(config)?;
        config.base_dir = location.base_dir;
        if !location.key_files.is_empty() {
            // A key's file may have been renamed since.
            let all = location.key_files.into_iter().chain(self.key_files.clone());
            config.encryption.key_files = all.filter(|file| file.exists()).collect();
        }
        // No chunk passes through its pool.
        config.pool.staging = 1 << 20;
        let (factories, absent_store) = (self.factories.clone(), Some(location.store));
        let manager = Builder { factories, absent_store, ..Manager::builder(config) }
            .start(Duration::MAX)
            .await?;
        // Its scan has left out what the mark takes, and so has counted that.
        let cleared = service::of(&manager).clear(scope.clone(), false).await;
        let status = manager.status().await;
        manager.close().await?;
        cleared?;
        Ok(status?.tiers.iter().filter_map(|tier| tier.removed.get("cleared")).sum())
    }
}

#[async_trait]
impl AbsentStores for Absent {
    async fn clear(&self, scope: &Scope, mark: (Target, Stamp), shared: bool) -> Result<Cleared> {
        if self.is_nested {
            return Ok(Cleared::default());
        }
        let (_turn, state_dir) = (self.turn.lock().await, self.state_dir.clone());
        let own: Vec<_> = self.own.lock().iter().map(|it| it.location.store.clone()).collect();
        let tasks = blocking(move || mark_all(&state_dir, &own, mark, shared)).await??;
        let (mut cleared, mut unreached) = (Cleared::default(), Vec::new());
        for (file, task) in tasks {
            let (name, erased) = match task {
                Task::Erase(location) => (describe(&location), self.erase(location, scope).await),
                Task::Fail(name, error) => (name, Err(error)),
                Task::Note(note) => {
                    cleared.notes.push(note);
                    continue;
                }
            };
            match erased {
                Ok(0) => {}
                Ok(chunks) => {
                    cleared.chunks = chunks.max(cleared.chunks);
                    let note = format!("{name} is not in the config, and was cleared too");
                    cleared.notes.push(note);
                }
                Err(error) => unreached.push(format!(
                    "{name}, which this host has used, may still hold the chunks: {error}; make it \
                     available and clear again, or delete {} if it is gone for good",
                    file.display()
                )),
            }
        }
        cleared.notes.iter().for_each(|note| tracing::warn!("{note}"));
        match unreached.is_empty() {
            true => Ok(cleared),
            false => Err(Error::new(ErrorKind::Io, unreached.join(". Also, "))),
        }
    }

    fn release(&self) {
        self.own.lock().clear();
    }
}

/// Saves the mark for every store but the manager's `own`, which holds even for one that cannot be
/// reached. It gives what is left to do, each with the file of its entry.
fn mark_all(
    state_dir: &Path,
    own: &[String],
    (target, stamp): (Target, Stamp),
    shared: bool,
) -> Result<Vec<(PathBuf, Task)>> {
    let mut marks = Marks::default();
    marks.add(target, stamp);
    marks.add_floor(target, stamp);
    // A manager with only RAM needs no `state_dir`.
    if let Err(error) = marks::save(&marks, &[marks::file_of_host(state_dir)]) {
        tracing::warn!("{error}");
    }
    let entries = registry::entries(state_dir);
    let entries = entries.map_err(|error| Error::from(error).context(state_dir.display()))?;
    let (mut tasks, mut taken) = (Vec::new(), BTreeSet::new());
    for Entry { file, location, is_in_use } in entries {
        let mut add = |task| tasks.push((file.clone(), task));
        let location = match location {
            Ok(location) => location,
            Err(_) if is_in_use => continue,
            Err(error) => {
                add(Task::Fail("a tier".into(), error));
                continue;
            }
        };
        left_behind(&location).map(Task::Erase).for_each(&mut add);
        let is_replaced =
            location.folders.iter().filter(|it| !taken.insert((*it).clone())).count() > 0;
        if own.contains(&location.store) {
            continue;
        }
        marks::save(&marks, &[marks::file_of(state_dir, &location.store)])?;
        let name = describe(&location);
        match check_folders(&location, is_replaced) {
            _ if is_in_use => add(Task::Note(format!(
                "{name} belongs to another running kvrack, which erases the chunks within seconds"
            ))),
            _ if location.is_shared && shared => {
                add(Task::Fail(
                    name,
                    Error::config("it is a shared tier that is not in the config"),
                ));
            }
            _ if location.is_shared => {}
            Ok(()) => add(Task::Erase(location)),
            Err(error) => add(Task::Fail(name, error)),
        }
    }
    Ok(tasks)
}

/// Opening a store whose folder is not there would make a new one.
fn check_folders(location: &Location, is_replaced: bool) -> Result<()> {
    for folder in location.folders.iter().filter(|folder| !folder.is_file()) {
        let first = fs::read_dir(folder).map(|mut files| files.next());
        let first = first.map_err(|error| Error::from(error).context(folder.display()))?;
        first.ok_or_else(|| Error::config("it is empty").context(folder.display()))??;
    }
    if is_replaced { Err(Error::config("another store has taken its place")) } else { Ok(()) }
}

/// Each former folder that still has files of the store. Their names have its id, and such a folder
/// opens by itself.
fn left_behind(location: &Location) -> impl Iterator<Item = Location> {
    let has_files = |folder: &&PathBuf| {
        let mut files = fs::read_dir(folder).into_iter().flatten().flatten();
        files.any(|file| file.file_name().to_string_lossy().contains(&location.store))
    };
    location.former_folders.iter().filter(has_files).map(|folder| {
        let mut part = Location { folders: vec![folder.clone()], ..location.clone() };
        if let Some(options) = part.tier["options"].as_object_mut() {
            options.retain(|key, _| !key.trim().eq_ignore_ascii_case("path"));
            options.insert("path".into(), folder.to_string_lossy().replace('$', "$$").into());
        }
        part
    })
}

fn describe(location: &Location) -> String {
    let at = location.folders.first().map(|folder| format!(" at {}", folder.display()));
    format!("tier {}{}", location.tier["name"], at.unwrap_or_default())
}
