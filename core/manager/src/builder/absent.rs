//! Takes a clear to the stores that the config no longer names. A persistent one is opened and
//! erased. A shared one gets a floor, for when it is named again.

use std::{collections::BTreeSet, fs, path::PathBuf, sync::Arc, time::Duration};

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
    service,
    tier::blocking,
};

pub(super) struct Absent {
    state_dir: PathBuf,
    factories: Vec<Arc<dyn Factory>>,
    /// Whether its manager is itself one that was opened for a clear.
    is_nested: bool,
    own: Mutex<Vec<Registration>>,
    /// Two clears at once would find each other in the stores.
    turn: tokio::sync::Mutex<()>,
}

impl Absent {
    pub(super) fn new(builder: &Builder, own: Vec<Registration>) -> Self {
        Self {
            state_dir: builder.config.state_dir.clone(),
            factories: builder.factories.clone(),
            is_nested: builder.absent_store.is_some(),
            own: own.into(),
            turn: ().into(),
        }
    }

    async fn clear_one(
        &self,
        location: Location,
        scope: &Scope,
        (target, stamp): (Target, Stamp),
        is_replaced: bool,
    ) -> Result<u64> {
        let (mut marks, file) =
            (Marks::default(), marks::file_of(&self.state_dir, &location.store));
        marks.add(target, stamp);
        if location.is_shared {
            marks.add_floor(target, stamp);
            return blocking(move || marks::save(&marks, &[file])).await?.map(|()| 0);
        }
        let folders = location.folders.clone();
        blocking(move || {
            // This much holds even if the store cannot be reached.
            marks::save(&marks, &[file])?;
            // Opening it would make a new store there.
            folders.iter().try_for_each(|folder| {
                match fs::read_dir(folder).map(|mut it| it.next()) {
                    Ok(None) => Err(Error::config("it is empty").context(folder.display())),
                    Err(error) if !folder.is_file() => {
                        Err(Error::from(error).context(folder.display()))
                    }
                    _ => Ok(()),
                }
            })
        })
        .await??;
        if is_replaced {
            return Err(Error::config("another store has taken its place"));
        }
        let config = json!({"state_dir": self.state_dir, "tiers": [location.tier]});
        let mut config = Config::from_value(config)?;
        (config.base_dir, config.encryption.key_files) = (location.base_dir, location.key_files);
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
    async fn clear(&self, scope: &Scope, mark: (Target, Stamp)) -> Result<u64> {
        if self.is_nested {
            return Ok(0);
        }
        let (_turn, state_dir) = (self.turn.lock().await, self.state_dir.clone());
        let entries = blocking(move || registry::entries(&state_dir)).await?;
        let entries =
            entries.map_err(|error| Error::from(error).context(self.state_dir.display()))?;
        let own: Vec<_> = self.own.lock().iter().map(|it| it.location.store.clone()).collect();
        let (mut count, mut unreached, mut taken) = (0, Vec::new(), BTreeSet::new());
        for Entry { file, location, is_in_use } in entries {
            let folders = location.iter().flat_map(|it| it.folders.clone());
            let is_replaced = folders.filter(|folder| !taken.insert(folder.clone())).count() > 0;
            let name = location.as_ref().map_or("a tier".into(), describe);
            let cleared = match location {
                _ if is_in_use => continue,
                Ok(location) if own.contains(&location.store) => continue,
                Ok(location) => self.clear_one(location, scope, mark, is_replaced).await,
                Err(error) => Err(error),
            };
            match cleared {
                Ok(chunks) => count = chunks.max(count),
                Err(error) => unreached.push(format!(
                    "{name}, which this host has used, may still hold the chunks: {error}; make it \
                     available and clear again, or delete {} if it is gone for good",
                    file.display()
                )),
            }
        }
        match unreached.is_empty() {
            true => Ok(count),
            false => Err(Error::new(ErrorKind::Io, unreached.join(". Also, "))),
        }
    }

    fn release(&self) {
        self.own.lock().clear();
    }
}

fn describe(location: &Location) -> String {
    let at = location.folders.first().map(|folder| format!(" at {}", folder.display()));
    format!("tier {}{}", location.tier["name"], at.unwrap_or_default())
}
