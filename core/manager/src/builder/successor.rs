//! Opens the manager that replaces a running one, in steps that let the running one serve on.
//!
//! | Step | The running manager |
//! |---|---|
//! | [`Builder::successor`], [`Successor::open_free`] | Is untouched |
//! | [`Successor::open_rest`] | Has closed its stores, and serves from RAM |
//! | [`Successor::restore`] | Serves no one, and can still go on |
//! | [`Restored::begin`] | Has been replaced |

use std::{
    net::TcpListener,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use kvrack_backend::{Error, ErrorKind, Result, Storage};
use kvrack_chunk::Keyring;
use kvrack_config::Config;
use kvrack_index::LEASE_TIME;
use kvrack_memory::Pool;

use super::{
    Builder, folders,
    open::{Assembled, check_keys, open_tier, recover_tiers},
    plan::Plan,
};
use crate::{
    api::Manager,
    embedded::{self, close_backends},
    io::{save_marks, wipe_pool_later},
    marks::Marks,
    saved::Checkpoint,
    service,
    tier::Tier,
};

/// A checked config, and those of its tiers that are open. A step that fails closes them.
pub struct Successor {
    builder: Builder,
    plans: Vec<Plan>,
    keys: Keyring,
    tiers: Vec<Option<Tier>>,
}

/// A manager with the RAM of the one that it replaces. It reads and writes no chunk until it begins.
pub struct Restored {
    parts: Assembled,
    /// How many chunks it has taken over.
    pub chunks: u64,
}

impl Builder {
    /// Checks the config as a start would. With `keys`, it is one that has run with those before, and
    /// the key files are not needed.
    #[doc(hidden)]
    pub fn successor(mut self, keys: Option<Keyring>) -> Result<Successor> {
        self.is_server = true;
        let planned = match keys {
            Some(keys) => self.resolve().map(|(_, plans)| (plans, keys)),
            None => self.plan().and_then(|(it, _)| Ok((it, self.config.encryption.keyring()?))),
        };
        let (plans, keys) = planned.map_err(|error| self.blame(error))?;
        let tiers = plans.iter().map(|_| None).collect();
        Ok(Successor { builder: self, plans, keys, tiers })
    }

    /// The folders that its persistent tiers lock.
    #[doc(hidden)]
    pub fn locked_folders(&self) -> Vec<PathBuf> {
        let plans = self.resolve().map(|(_, plans)| plans).unwrap_or_default();
        let owners = plans.iter().filter(|plan| plan.description.storage == Storage::Persistent);
        owners.flat_map(folders::of).map(|(_, folder)| folder).collect()
    }
}

impl Successor {
    /// What it is opened from.
    pub fn config(&self) -> &Config {
        &self.builder.config
    }

    /// What its key files held when it was checked.
    pub fn keys(&self) -> &Keyring {
        &self.keys
    }

    /// Opens the listeners, and each tier that needs nothing which the running manager may hold.
    pub async fn open_free(&mut self, locked_folders: &[PathBuf]) -> Result<()> {
        let listeners = self.builder.open_listeners().await;
        let listeners = listeners.map_err(|error| self.builder.blame(error))?;
        self.builder.listeners.get_mut().extend(listeners);
        self.open(|plan| match plan.description.storage {
            Storage::Pool => true,
            Storage::Shared => !plan.description.is_peers,
            Storage::Persistent => {
                let own: Vec<_> = folders::of(plan).map(|(_, folder)| folder).collect();
                !own.is_empty() && !own.iter().any(|folder| locked_folders.contains(folder))
            }
            _ => false,
        })
        .await
    }

    /// Opens the other tiers. A `peers` tier goes first, since its `listener` has no one to accept.
    pub async fn open_rest(&mut self, listener: Option<Arc<TcpListener>>) -> Result<()> {
        for plan in self.plans.iter_mut().filter(|plan| plan.description.is_peers) {
            plan.settings.listener = listener.clone();
        }
        self.open(|plan| plan.description.is_peers).await?;
        self.open(|_| true).await
    }

    /// Closes the tiers that it has opened.
    pub async fn abandon(&mut self) {
        let tiers: Vec<_> = self.tiers.iter_mut().filter_map(Option::take).collect();
        let _ = close_backends(&tiers).await;
    }

    /// Makes the manager, over the `pool` in which the checkpoint's chunks lie.
    pub async fn restore(mut self, pool: Pool, checkpoint: Checkpoint) -> Result<Restored> {
        let marks = match Marks::from_json(&checkpoint.saved.marks) {
            Ok(marks) if self.tiers.iter().all(Option::is_some) => marks,
            other => {
                self.abandon().await;
                return other.and(Err(Error::new(ErrorKind::Internal, "a tier is not open")));
            }
        };
        let Self { mut builder, plans, tiers, .. } = self;
        let tiers = tiers.into_iter().flatten().collect();
        let parts = builder.assemble(plans, pool, tiers, marks, checkpoint.saved.uptime).await;
        let (parts, mut chunks) = (parts.map_err(|error| builder.blame(error))?, 0);
        let (hub, namespaces) = (&parts.hub, checkpoint.saved.namespaces.iter().rev());
        namespaces.for_each(|fields| service::of(&parts.manager).describe(fields));
        // The scan of a RAM tier expects it to be empty.
        let filled = recover_tiers(hub, hub.tiers_where(Tier::is_ram), Duration::MAX).await;
        let filled = filled.and_then(|()| embedded::restore(hub, checkpoint).map(|it| chunks = it));
        if filled.is_err() {
            let _ = parts.manager.close().await;
        }
        filled.map(|()| Restored { parts, chunks })
    }

    async fn open(&mut self, is_due: impl Fn(&Plan) -> bool) -> Result<()> {
        for number in 0..self.plans.len() {
            let plan = &self.plans[number];
            if self.tiers[number].is_some() || !is_due(plan) {
                continue;
            }
            let checked = async {
                let tier = open_tier(plan, &self.keys, self.builder.migrate_command()).await?;
                let tier = self.tiers[number].insert(tier);
                tier.check_capacity(tier.capacity())?;
                if tier.is_persistent() { check_keys(tier).await } else { Ok(()) }
            };
            if let Err(error) = checked.await {
                let error = error.context(format!("tier {:?}", plan.settings.tier));
                self.abandon().await;
                return Err(self.builder.blame(error));
            }
        }
        Ok(())
    }
}

impl Restored {
    /// The manager. Close it if it is not to begin.
    pub fn manager(&self) -> &Manager {
        &self.parts.manager
    }

    /// Puts the other tiers to use and brings RAM to its capacity. It ends when all are scanned.
    pub async fn begin(self) {
        let Assembled { manager, hub, absent, registrations } = self.parts;
        let warn = |result: Result<()>| result.unwrap_or_else(|error| tracing::warn!("{error}"));
        let marks = hub.marks();
        let since_clear = SystemTime::UNIX_EPOCH + Duration::from_nanos(marks.latest_stamp());
        // The last manager had not finished wiping what transfers gave back after that clear.
        if since_clear.elapsed().unwrap_or_default() < 2 * LEASE_TIME {
            tokio::spawn(wipe_pool_later(hub.clone()));
        }
        let fit_pool = async {
            if let Some(restart) = service::of(&manager).restart() {
                warn(restart.fit_pool().await);
            }
        };
        let record = async {
            warn(absent.register(registrations).await);
            // A store that is new here has yet to get the inherited marks.
            if !marks.is_empty() {
                warn(save_marks(&hub).await);
            }
        };
        let scan = recover_tiers(&hub, hub.tiers_where(|tier| !tier.is_ram()), Duration::MAX);
        warn(tokio::join!(fit_pool, record, scan).2);
        // Only now, so that a tier which writes on eviction gets what RAM has to give up.
        for tier in hub.tiers.iter().filter(|tier| tier.is_ram()) {
            warn(manager.resize(&tier.name, tier.capacity(), Duration::ZERO).await.map(drop));
        }
    }
}
