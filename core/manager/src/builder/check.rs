//! Resolves a config against the backends and the machine. It creates nothing.

use std::{path::PathBuf, sync::Arc, time::Duration};

use kvrack_backend::{Description, Error, Factory, Result, Settings, Storage, did_you_mean};
use kvrack_loader::Plugin;
use serde::Serialize;
use serde_json::{Map, Value};

use kvrack_config::{self as config, AuditConfig, Compression, Source, TierConfig, WriteMode};
use kvrack_index::TierSet;
use kvrack_policy::{self as policy, MakePolicy};

use super::{Builder, listeners::CheckedListener, plan::Plan};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// A config with everything resolved.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Checked {
    /// The most that the pool would take: staging, and the tiers that keep its buffers.
    pub pool_bytes: u64,
    /// The tiers, the fastest first.
    pub tiers: Vec<CheckedTier>,
    /// The listeners whose plugins are here.
    pub listeners: Vec<CheckedListener>,
    /// The files of the keys that encrypt every tier but RAM.
    pub key_files: Vec<PathBuf>,
    /// What this machine lacks. Each would stop a start here.
    pub warnings: Vec<String>,
}

/// One tier of a [`Checked`] config.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CheckedTier {
    /// Its name.
    pub name: String,
    /// The type of its backend.
    #[serde(rename = "type")]
    pub backend: String,
    /// The plugin, unless the backend is linked in.
    pub library: Option<PathBuf>,
    /// The most that it may take.
    pub capacity_bytes: Option<u64>,
    /// Its policy. A shared tier has none.
    pub eviction: Option<String>,
    /// When it takes a chunk.
    pub write: WriteMode,
    /// The most that is written to it in a day.
    pub write_budget_bytes: Option<u64>,
    /// How long it keeps a chunk that is neither stored nor hit.
    pub ttl_seconds: Option<f64>,
    /// Whether other hosts write to it too.
    pub shared: bool,
    /// Whether nothing is ever written to it.
    pub read_only: bool,
    /// Whether its records are compressed.
    pub compression: Compression,
    /// Its audit, if it has one.
    pub audit: Option<AuditConfig>,
    /// Every option in effect, with secrets hidden. Without its plugin, none can be shown.
    pub options: Map<String, Value>,
}

enum Found {
    Factory(Arc<dyn Factory>, Option<PathBuf>),
    /// The config may be right for another machine.
    NotHere(Error),
}

impl Builder {
    /// Validates the config and resolves it. It loads plugins, but creates nothing and connects to
    /// nothing, and what this machine lacks is only a warning.
    #[doc(hidden)]
    pub fn check(&self) -> Result<Checked> {
        self.resolve().map(|(checked, _)| checked).map_err(|error| self.blame(error))
    }

    /// A plan for every tier, and the pool's size.
    pub(super) fn plan(&self) -> Result<(Vec<Plan>, u64)> {
        let (checked, plans) = self.resolve()?;
        match checked.warnings.into_iter().next() {
            Some(warning) => Err(Error::config(warning)),
            None => Ok((plans, checked.pool_bytes)),
        }
    }

    pub(super) fn resolve(&self) -> Result<(Checked, Vec<Plan>)> {
        if !(1..=TierSet::MAX).contains(&self.config.tiers.len()) {
            return Err(Error::config(format!("tiers: give 1 to {} of them", TierSet::MAX)));
        }
        let (mut tiers, mut warnings, mut plans) = (Vec::new(), Vec::new(), Vec::new());
        for tier in &self.config.tiers {
            let blame = |error: Error| error.context(format_args!("tier {:?}", tier.name));
            let policy = self
                .find_policy(tier.eviction.as_deref().unwrap_or(policy::DEFAULT))
                .map_err(blame)?;
            check_write_mode(tier, tiers.last(), plans.last()).map_err(blame)?;
            let mut checked = CheckedTier::as_written(tier);
            match self.find_backend(&tier.source).map_err(blame)? {
                Found::NotHere(error) => warnings.push(blame(error).to_string()),
                Found::Factory(factory, library) => {
                    let plan =
                        self.describe(tier, factory, library.clone(), policy).map_err(blame)?;
                    checked.backend = plan.factory.name().into();
                    checked.library = library;
                    checked.capacity_bytes = plan.settings.capacity;
                    checked.shared = plan.description.storage == Storage::Shared;
                    if !checked.shared {
                        checked.eviction.get_or_insert(policy::DEFAULT.into());
                    }
                    checked.options = plan.description.options.clone();
                    plans.push(plan);
                }
            }
            let folder = tier.audit.as_ref().and_then(|audit| audit.path.parent());
            if let Some(folder) = folder.filter(|folder| !folder.is_dir()) {
                let lack = format!("audit.path: there is no folder {folder:?}; create it");
                warnings.push(blame(Error::config(lack)).to_string());
            }
            tiers.push(checked);
        }
        super::folders::refuse_shared(&plans)?;
        check_below_peers(&plans)?;
        let staging = self.config.pool.staging;
        let pooled = plans.iter().filter(|plan| plan.description.storage == Storage::Pool);
        let pool_bytes = pooled.fold(staging, |sum, plan| sum.saturating_add(plan.capacity));
        let in_ram = (plans.iter())
            .filter(|plan| matches!(plan.description.storage, Storage::Pool | Storage::Memory))
            .map(|plan| (plan.settings.tier.as_str(), plan.capacity));
        warnings.extend(config::check_memory(staging, in_ram).err().map(|it| it.to_string()));
        let listeners =
            self.plan_listeners(&mut warnings)?.into_iter().map(|it| it.checked).collect();
        warnings.extend(self.config.encryption.keyring().err().map(|it| it.to_string()));
        let key_files = self.config.encryption.key_files.clone();
        Ok((Checked { pool_bytes, tiers, listeners, key_files, warnings }, plans))
    }

    fn find_policy(&self, name: &str) -> Result<MakePolicy> {
        let found = self.policies.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, make)| make.clone()).ok_or_else(|| {
            let known: Vec<_> = self.policies.iter().map(|(known, _)| known.as_str()).collect();
            Error::config(format!(
                "eviction: {name:?} is no policy; {}",
                did_you_mean(name, &known)
            ))
        })
    }

    fn find_backend(&self, source: &Source) -> Result<Found> {
        let (key, path) = match source {
            Source::Library(path) => ("library", path.clone()),
            Source::Type(name) => {
                let name = self.unalias(name);
                if let Some(factory) = self.linked(name) {
                    return Ok(Found::Factory(factory.clone(), None));
                }
                match kvrack_loader::find(name, &self.config.plugin_dirs) {
                    Some(path) => ("type", path),
                    None => return self.unknown_type(name),
                }
            }
        };
        match Plugin::load(&path).map_err(|error| error.context(key)) {
            Ok(plugin) => Ok(Found::Factory(Arc::new(plugin), Some(path))),
            Err(error) if !path.exists() => Ok(Found::NotHere(error)),
            Err(error) => Err(error),
        }
    }

    fn linked(&self, name: &str) -> Option<&Arc<dyn Factory>> {
        self.factories.iter().find(|known| known.name().eq_ignore_ascii_case(name))
    }

    fn unalias<'a>(&'a self, name: &'a str) -> &'a str {
        let dirs = &self.config.plugin_dirs;
        let is_free = || self.linked(name).is_none() && kvrack_loader::find(name, dirs).is_none();
        let alias = self.aliases.iter().rfind(|(alias, _)| alias.eq_ignore_ascii_case(name));
        alias.filter(|_| is_free()).map_or(name, |(_, name)| name)
    }

    /// A name that is close to a known one is a slip. Any other may be a plugin that is not here.
    fn unknown_type(&self, name: &str) -> Result<Found> {
        let dirs = &self.config.plugin_dirs;
        let plugins = kvrack_loader::names(dirs);
        let linked = self.factories.iter().map(|factory| factory.name());
        let mut known: Vec<_> = linked.chain(plugins.iter().map(String::as_str)).collect();
        known.sort_unstable();
        known.dedup();
        let advice = did_you_mean(name, &known);
        if advice.starts_with("did you mean") {
            return Err(Error::config(format!("type: {name:?} is no backend; {advice}")));
        }
        Ok(Found::NotHere(Error::config(format!(
            "type: {name:?} is not linked in, and its plugin is in none of {dirs:?}; \
             add its folder to plugin_dirs, or {advice}"
        ))))
    }

    fn describe(
        &self,
        tier: &TierConfig,
        factory: Arc<dyn Factory>,
        library: Option<PathBuf>,
        policy: MakePolicy,
    ) -> Result<Plan> {
        let mut settings = Settings::new(&tier.name, tier.capacity, tier.options.clone());
        settings.base_dir = self.config.base_dir.clone();
        (settings.timeout, settings.read_only) = (tier.timeout, tier.read_only);
        let description = factory.describe(&settings)?;
        let is_shared = description.storage == Storage::Shared;
        refuse_misplaced_keys(tier, &description)?;
        check_write_budget(tier, &description)?;
        if description.storage == Storage::Pool && tier.compression != Compression::None {
            let problem = "engines read this tier's chunks in place, so it cannot compress them";
            return Err(Error::config(format!("compression: {problem}; remove it")));
        }
        let (capacity, policy) = match is_shared {
            true => (u64::MAX, policy::none()),
            false => {
                settings.capacity = settings.capacity.or(description.default_capacity);
                let missing = "capacity: it is missing; add one, such as `capacity: 4GiB`";
                (settings.capacity.ok_or_else(|| Error::config(missing))?, policy)
            }
        };
        let lookup_timeout = tier.lookup_timeout.unwrap_or(LOOKUP_TIMEOUT);
        let audit = tier.audit.clone();
        let shares = tier.quotas.as_ref().map(|quotas| quotas.resolve(capacity)).transpose()?;
        Ok(Plan {
            factory,
            library,
            compression: tier.compression,
            settings,
            description,
            capacity,
            policy,
            quotas: tier.quotas.clone(),
            shares,
            pin_limit: tier.pin_limit,
            write: tier.write,
            write_budget: tier.write_budget,
            ttl: tier.ttl,
            lookup_timeout,
            audit,
        })
    }
}

fn check_below_peers(plans: &[Plan]) -> Result<()> {
    for plan in plans.iter().skip_while(|plan| !plan.description.is_peers).skip(1) {
        let problem = match &plan.description {
            it if it.is_peers => "a host has one peers tier; list all its members there",
            it if it.storage == Storage::Shared => continue,
            _ => "peers would be read before this host's own copy; move this tier above them",
        };
        return Err(Error::config(problem).context(format_args!("tier {:?}", plan.settings.tier)));
    }
    Ok(())
}

/// `planned` is the nearest tier above whose backend is on this machine.
fn check_write_mode(
    tier: &TierConfig,
    above: Option<&CheckedTier>,
    planned: Option<&Plan>,
) -> Result<()> {
    let storage = |above: &CheckedTier| {
        planned.filter(|plan| plan.settings.tier == above.name).map(|it| it.description.storage)
    };
    let problem = match (tier.write, above) {
        (WriteMode::Always, _) => return Ok(()),
        (_, None) => "needs a faster tier; put a `cpu` tier above this one, or remove it".into(),
        _ if tier.read_only => "is given with read_only; keep one".into(),
        (WriteMode::OnEvict, Some(above))
            if storage(above).is_some_and(|it| it != Storage::Pool) =>
        {
            format!(
                "needs a `cpu` tier just above, and {:?} is not one; move this tier, or write \
                 always or on_reuse",
                above.name
            )
        }
        _ => return Ok(()),
    };
    Err(Error::config(format!("write: {} {problem}", tier.write.name())))
}

fn check_write_budget(tier: &TierConfig, description: &Description) -> Result<()> {
    let problem = match tier.write {
        _ if tier.write_budget.is_none() => return Ok(()),
        _ if description.storage == Storage::Pool => {
            "RAM does not wear, and keeps a chunk with no write; move it to a slower tier".into()
        }
        _ if description.is_peers => "nothing is written to peers; remove it".into(),
        _ if tier.read_only => "is given with read_only; keep one".into(),
        WriteMode::Always => return Ok(()),
        mode => format!(
            "is given with write: {}, and a budget decides by itself when to write; keep one",
            mode.name()
        ),
    };
    Err(Error::config(format!("write_budget: {problem}")))
}

fn refuse_misplaced_keys(tier: &TierConfig, description: &Description) -> Result<()> {
    let bounds = vec![
        ("capacity", tier.capacity.is_some()),
        ("eviction", tier.eviction.is_some()),
        ("quotas", tier.quotas.is_some()),
        ("pin_limit", tier.pin_limit.is_some()),
        ("ttl", tier.ttl.is_some()),
    ];
    let (keys, problem) = match description.storage == Storage::Shared {
        true if description.is_peers => (
            [
                bounds,
                vec![("write", tier.write != WriteMode::Always), ("read_only", tier.read_only)],
            ]
            .concat(),
            "nothing is written to peers, and each keeps its chunks in its own tiers; remove it",
        ),
        true => (
            bounds,
            "other hosts write this store too, so kvrack cannot enforce that; remove it, and bound \
             the store by its own means: a lifecycle rule, maxmemory, an expiry or max_size",
        ),
        false => (
            vec![("read_only", tier.read_only), ("lookup_timeout", tier.lookup_timeout.is_some())],
            "it is only for a store that hosts share, such as s3 or valkey; remove it",
        ),
    };
    let misplaced = keys.into_iter().find(|(_, is_given)| *is_given);
    misplaced.map_or(Ok(()), |(key, _)| Err(Error::config(format!("{key}: {problem}"))))
}

impl CheckedTier {
    fn as_written(tier: &TierConfig) -> Self {
        let (backend, library) = match &tier.source {
            Source::Type(name) => (name.clone(), None),
            Source::Library(path) => ("unknown".into(), Some(path.clone())),
        };
        let (name, eviction) = (tier.name.clone(), tier.eviction.clone());
        Self {
            name,
            backend,
            library,
            capacity_bytes: tier.capacity,
            eviction,
            write: tier.write,
            write_budget_bytes: tier.write_budget,
            ttl_seconds: tier.ttl.map(|ttl| ttl.as_secs_f64()),
            shared: false,
            read_only: tier.read_only,
            compression: tier.compression,
            audit: tier.audit.clone(),
            options: Map::new(),
        }
    }
}
