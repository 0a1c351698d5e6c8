//! Opens the backends, and recovers what they hold.

use std::{mem, sync::Arc, time::Duration};

use futures_util::future::join_all;
use kvrack_audit::Audit;
use kvrack_backend::{Error, ErrorKind, Result, Settings, Storage};
use kvrack_chunk::{Codec, Keyring};
use kvrack_config::Compression;
use kvrack_index::{Index, SpaceOptions, TierSet};
use kvrack_memory::{Pool, PoolOptions};
use tokio::runtime::Handle;

use super::{
    Builder,
    absent::Absent,
    plan::{OPENING_TIME, Plan},
    registry::Registration,
};
use crate::{
    api::Manager,
    budgets::{Budgets, Opening},
    catalog::Catalog,
    credit_file,
    embedded::{Embedded, Pinner, close_backends},
    events::Events,
    hub::Hub,
    io::{
        Serving, copy_pinned, follow_drops, follow_expiry, follow_handovers, follow_losses,
        follow_marks, follow_policies, follow_retirements, follow_state_dir, read_marks, recover,
        run_writer, store_marks,
    },
    lock::StateLock,
    marks::{self, Marks},
    outage,
    policy_files::PolicyFile,
    service,
    state::State,
    tier::{Access, Segments, Tier, blocking, scan, within},
};

/// How long the scans wait for the marks of all stores, which mostly come at once.
const MARKS_TIME: Duration = Duration::from_secs(1);

/// A manager whose tiers are open, and have not been scanned. It serves no peer and writes no chunk.
pub(super) struct Assembled {
    pub(super) manager: Manager,
    pub(super) hub: Arc<Hub>,
    pub(super) absent: Arc<Absent>,
    pub(super) registrations: Vec<Registration>,
}

impl Builder {
    /// Opens every tier, and returns once what they hold can be looked up.
    ///
    /// A tier that cannot be opened is an error. One that opens and does not answer is bypassed.
    pub async fn open(mut self) -> Result<Manager> {
        self.start(Duration::MAX).await.map_err(|error| self.blame(error))
    }

    /// As [`open`](Self::open), but it waits only a moment for the scans. A tier whose scan takes
    /// longer joins when it is done. With encryption it waits for them all, since only a scan shows
    /// that a key is missing.
    pub async fn open_early(mut self) -> Result<Manager> {
        self.is_server = true;
        let is_plain = self.config.encryption.key_files.is_empty();
        let scan_time = if is_plain { Duration::from_millis(250) } else { Duration::MAX };
        self.start(scan_time).await.map_err(|error| self.blame(error))
    }

    /// Opens every backend and closes it again, evicting nothing, and gives their notices.
    #[doc(hidden)]
    pub async fn probe(self) -> Result<Vec<String>> {
        let probe = async {
            let plans = self.plan()?.0;
            drop(self.open_listeners().await?);
            let tiers = self.open_tiers(&plans).await?;
            let mut said: Vec<_> = tiers.iter().flat_map(notices).collect();
            for tier in tiers.iter().filter(|tier| tier.is_shared()) {
                let outage =
                    tier.ping().await.err().map(|it| it.context("it would start bypassed"));
                said.extend(outage.map(|error| tier.blame(error).to_string()));
            }
            for tier in tiers.iter().filter(|tier| tier.is_persistent()) {
                or_close(check_keys(tier).await.map_err(|it| tier.blame(it)), &tiers).await?;
            }
            close_backends(&tiers).await.map(|()| said)
        };
        probe.await.map_err(|error| self.blame(error))
    }

    pub(super) async fn start(&mut self, scan_time: Duration) -> Result<Manager> {
        let (plans, capacity) = self.plan()?;
        let listeners = self.open_listeners().await?;
        self.listeners.get_mut().extend(listeners);
        let pool = &self.config.pool;
        let (preallocate, hugepages, numa) = (pool.preallocate, pool.hugepages, pool.numa);
        let (options, runtime) =
            (PoolOptions { capacity, preallocate, hugepages, numa }, Handle::current());
        let pool = blocking(move || Pool::new(&options, runtime)).await??;
        let tiers = self.open_tiers(&plans).await?.into();
        let Assembled { manager, hub, absent, registrations } =
            self.assemble(plans, pool, tiers, Marks::default(), Duration::ZERO).await?;
        let recovered = async {
            recover_tiers(&hub, hub.all_tiers(), scan_time).await?;
            // Only now, since a config that is refused says nothing about how a store is opened.
            absent.register(registrations).await
        };
        if let Err(refusal) = recovered.await {
            let _ = manager.close().await;
            return Err(refusal);
        }
        Ok(manager)
    }

    /// It goes on with the marks and the uptime of the manager that it replaces. If it fails, it closes
    /// the tiers.
    pub(super) async fn assemble(
        &mut self,
        plans: Vec<Plan>,
        pool: Pool,
        tiers: Arc<[Tier]>,
        inherited: Marks,
        uptime: Duration,
    ) -> Result<Assembled> {
        tiers.iter().flat_map(notices).for_each(|notice| tracing::warn!("{notice}"));

        let mark_files: Vec<_> = (tiers.iter().zip(&plans))
            .filter(|(tier, _)| tier.is_persistent() || tier.is_shared())
            .map(|(tier, plan)| marks::file_of(&self.config.state_dir, &store_name(tier, plan)))
            .collect();
        let registrations = or_close(self.registrations(&tiers, &plans), &tiers).await?;
        let marks = marks::adopt(&self.config.state_dir, &mark_files);
        let mut marks = or_close(marks.and_then(|()| marks::load(&mark_files)), &tiers).await?;
        if !inherited.is_empty() {
            marks.merge(&inherited);
        }
        let (events, names) =
            (Events::default(), || tiers.iter().map(|it| it.name.clone()).collect());
        let (files, mut spaces): (Vec<_>, Vec<_>) = (tiers.iter().zip(&plans))
            .map(|(tier, plan)| (self.policy_file(tier, plan), self.space(tier, plan)))
            .unzip();
        let load = blocking(move || {
            let files = (0..).zip(files).filter_map(|(tier, file)| Some((tier, file?, Vec::new())));
            let files = files.inspect(|(tier, file, _)| file.load_into(&mut *spaces[*tier].policy));
            (files.collect(), spaces)
        });
        let (policy_files, spaces) = or_close(load.await, &tiers).await?;
        let index = Index::new(spaces);
        let mut state = State::new(index, tiers.clone(), marks, events.clone());
        let credits = or_close(self.claim_credits(&tiers, &plans).await, &tiers).await?;
        state.budgets =
            Budgets::new(&mut state.index, &tiers, credits, |tier| (plans[tier].policy)());
        let listeners = mem::take(self.listeners.get_mut()).into_iter();
        let listeners = listeners.map(|listener| events.listen(listener, names())).collect();
        let listeners = or_close(listeners, &tiers).await?;
        let state = StateLock::new(state, self.clock.take(), self.times_lock_in_cpu).after(uptime);
        let hub = Arc::new(Hub::new(pool, self.config.pool.staging, tiers, state, mark_files));
        *hub.policy_files.lock().await = policy_files;
        tokio::spawn(follow_policies(hub.clone()));
        tokio::spawn(follow_retirements(hub.clone()));
        tokio::spawn(follow_state_dir(hub.clone()));
        tokio::spawn(follow_handovers(hub.clone()));
        let absent = Arc::new(Absent::new(self));
        let (state_dir, runtime) = (self.config.state_dir.clone(), Handle::current());
        let is_persistent = hub.tiers.iter().any(|tier| tier.is_persistent() || tier.is_shared());
        let catalog = blocking(move || Catalog::open(&state_dir, is_persistent, runtime));
        let catalog = Arc::new(catalog.await?);
        let pinner = Pinner::open(hub.clone(), catalog.clone(), &self.config.state_dir).await?;
        let embedded = Embedded::new(hub.clone(), absent.clone(), listeners, catalog, pinner);
        let manager = service::manager(embedded);
        Ok(Assembled { manager, hub, absent, registrations })
    }

    fn registrations(&self, tiers: &[Tier], plans: &[Plan]) -> Result<Vec<Registration>> {
        let stores = tiers.iter().zip(plans).filter(|(it, _)| it.is_persistent() || it.is_shared());
        let register = |(tier, plan)| match store_name(tier, plan) {
            name if self.absent_store.as_ref().is_some_and(|expected| *expected != name) => {
                Err(Error::config("another store has taken its place"))
            }
            name => Ok(Registration::new(&self.config, plan, name)),
        };
        stores.map(register).collect()
    }

    async fn claim_credits(&self, tiers: &[Tier], plans: &[Plan]) -> Result<Vec<Opening>> {
        let mut openings = Vec::new();
        for (tier, plan) in plans.iter().enumerate() {
            let Some(bytes_a_day) = plan.write_budget else { continue };
            let file =
                credit_file::path_of(&self.config.state_dir, &store_name(&tiers[tier], plan));
            let claim =
                move || Opening { tier, credit: credit_file::claim(&file, bytes_a_day), file };
            openings.push(blocking(claim).await?);
        }
        Ok(openings)
    }

    fn policy_file(&self, tier: &Tier, plan: &Plan) -> Option<PolicyFile> {
        let name = match tier.is_persistent() {
            _ if tier.is_shared() || self.absent_store.is_some() => return None,
            true => store_name(tier, plan),
            false if self.is_server => format!("{:?}:{}", self.config.server.socket, tier.name),
            false => return None,
        };
        let config = self.config.tiers.iter().find(|config| *config.name == *tier.name)?;
        let policy = config.eviction.as_deref().unwrap_or(kvrack_policy::DEFAULT);
        Some(PolicyFile::new(&self.config.state_dir, &name, policy))
    }

    fn space(&self, tier: &Tier, plan: &Plan) -> SpaceOptions {
        SpaceOptions {
            policy: (plan.policy)(),
            footprint: tier.info.footprint,
            // A clear must evict nothing from a store that has been resized since it was registered.
            capacity: if self.absent_store.is_some() { u64::MAX } else { plan.capacity },
            quotas: plan.shares.clone(),
            ttl: tier.ttl,
            is_listed: tier.can_be_listed(),
            is_shared: tier.is_shared(),
            pin_limit: tier.pin_limit(plan.capacity),
        }
    }

    pub(super) fn migrate_command(&self) -> String {
        let file = self.config.file.iter().map(|file| file.to_string_lossy());
        let option =
            file.filter_map(|file| Some(format!(" --config {}", shlex::try_quote(&file).ok()?)));
        let option = if self.absent_store.is_some() {
            " --config ITS_CONFIG".into()
        } else {
            String::from_iter(option)
        };
        format!("kvrack migrate{option}")
    }

    pub(super) async fn open_tiers(&self, plans: &[Plan]) -> Result<Vec<Tier>> {
        let (keys, mut tiers) = (self.config.encryption.keyring()?, Vec::new());
        for plan in plans {
            let opened = open_tier(plan, &keys, self.migrate_command()).await;
            let opened = opened
                .map_err(|error| error.context(format_args!("tier {:?}", plan.settings.tier)));
            tiers.push(or_close(opened, &tiers).await?);
        }
        let check = |tier: &Tier| tier.check_capacity(tier.capacity()).map_err(|it| tier.blame(it));
        or_close(tiers.iter().try_for_each(check), &tiers).await?;
        Ok(tiers)
    }
}

/// Puts `tiers` to use, and waits for their scans no longer than `scan_time`.
pub(super) async fn recover_tiers(
    hub: &Arc<Hub>,
    tiers: TierSet,
    scan_time: Duration,
) -> Result<()> {
    for tier in tiers.iter() {
        let peers = hub.tiers[tier].backend.peers();
        peers.into_iter().for_each(|it| it.serve(Arc::new(Serving::new(hub, tier))));
    }
    // A mark that came after a scan would take all of its target, even what is younger.
    let stores = tiers & hub.tiers_where(Tier::is_persistent);
    let read = async |hub: Arc<Hub>, tier| read_marks(&hub, tier).await;
    for_each_tier(hub, stores, MARKS_TIME.min(scan_time), read).await?;
    for_each_tier(hub, tiers, scan_time, bring_up).await
}

/// Fails as a start would, for a store that the config's keys do not fit.
pub(super) async fn check_keys(tier: &Tier) -> Result<()> {
    // An encrypted store always has marks, so without keys those are enough to tell.
    let checked = match tier.codec.seals() {
        true => scan(tier).await.map(drop),
        false => tier.read_marks(&tier.codec, 0, None).await.map(drop),
    };
    checked
        .or_else(|error| if error.kind() == ErrorKind::Incompatible { Err(error) } else { Ok(()) })
}

/// Starts a task for each of `tiers`, and waits for them no longer than `limit`. It fails only for a
/// store that this config must not use. Other errors leave a tier bypassed.
async fn for_each_tier<F: Future<Output = Result<()>> + Send + 'static>(
    hub: &Arc<Hub>,
    tiers: TierSet,
    limit: Duration,
    task: impl Fn(Arc<Hub>, usize) -> F,
) -> Result<()> {
    let tasks = join_all(tiers.iter().map(|tier| tokio::spawn(task(hub.clone(), tier))));
    let results = tokio::time::timeout(limit, tasks).await.unwrap_or_default();
    tiers.iter().zip(results).try_for_each(|(tier, result)| match result {
        Ok(Err(error)) if error.kind() == ErrorKind::Incompatible => {
            Err(hub.tiers[tier].blame(error))
        }
        _ => Ok(()),
    })
}

pub(super) async fn open_tier(
    plan: &Plan,
    keys: &Keyring,
    migrate_command: String,
) -> Result<Tier> {
    let Settings { timeout, read_only, .. } = plan.settings;
    let (name, config) = (plan.settings.tier.clone(), plan.audit.clone());
    let audit = match config {
        Some(config) => {
            let open = blocking(move || Audit::open(&name, &config, timeout));
            Some(within(OPENING_TIME, open).await.result??)
        }
        None => None,
    };
    let (factory, settings) = (plan.factory.clone(), plan.settings.clone());
    let open = async move { factory.open(&settings).await };
    let backend = within(timeout.max(OPENING_TIME), open).await.result?;
    let audited = audit.map(|audit| audit.around(backend.clone()));
    let backend = audited.clone().map_or(backend, |audited| audited);
    let (mut info, is_peers) = (backend.info(), backend.peers().is_some());
    let compresses = plan.compression != Compression::None;
    let codec = match info.storage {
        Storage::Pool => Codec::default(),
        _ if is_peers => Codec::for_peers(keys.clone(), compresses),
        storage => Codec::new(keys.clone(), compresses, storage == Storage::Shared),
    };
    // What is encoded has to pass through the pool, and a hidden name does not tell its chunk.
    info.takes_device_buffers &= codec.is_plain();
    info.lends_records &= codec.is_plain();
    info.drops_records &= !codec.seals();
    Ok(Tier {
        name: plan.settings.tier.as_str().into(),
        type_name: plan.factory.name().into(),
        info,
        codec,
        migrate_command,
        segments: Segments::of(&backend),
        backend,
        audited,
        capacity: plan.capacity.into(),
        quotas: plan.quotas.clone(),
        pin_limit: plan.pin_limit,
        write: plan.write,
        write_budget: plan.write_budget,
        ttl: plan.ttl,
        timeout,
        lookup_timeout: plan.lookup_timeout,
        read_only: read_only || is_peers,
        is_peers,
        runtime: Handle::current(),
    })
}

/// Lets go of the files and locks of `tiers` if the start has failed.
async fn or_close<T>(result: Result<T>, tiers: &[Tier]) -> Result<T> {
    if result.is_err() {
        let _ = close_backends(tiers).await;
    }
    result
}

/// Scans a tier, starts its writer, and waits until it has removed what the scan left out.
async fn bring_up(hub: Arc<Hub>, tier: usize) -> Result<()> {
    let scan = recover(&hub, tier).await;
    let is_untidy = {
        let mut state = hub.state.lock();
        match &scan {
            Ok(()) => outage::heal(&mut state, tier, Access::Scan),
            Err(error) => {
                outage::note_error(&mut state, tier, error);
                outage::warn(&mut state, tier);
            }
        }
        !state.traffic[tier].queue.is_idle()
    };
    if !hub.tiers[tier].is_ram() {
        tokio::spawn(run_writer(hub.clone(), tier));
    }
    // What is known of a shared tier expires anyway.
    if hub.tiers[tier].info.drops_records && !hub.tiers[tier].is_shared() {
        tokio::spawn(follow_drops(hub.clone(), tier));
    } else if hub.tiers[tier].is_persistent() {
        tokio::spawn(follow_losses(hub.clone(), tier));
    }
    if hub.tiers[tier].ttl.is_some() || hub.tiers[tier].is_shared() {
        tokio::spawn(follow_expiry(hub.clone(), tier));
    }
    if is_untidy {
        hub.settle(TierSet::only(tier)).await;
    }
    if hub.tiers[tier].is_local_store() && scan.is_ok() {
        // If it fails, the task below tries again.
        let _ = store_marks(&hub, tier).await;
    }
    if !hub.tiers[tier].is_ram() {
        tokio::spawn(follow_marks(hub.clone(), tier));
        copy_pinned(&hub);
    }
    scan
}

fn notices(tier: &Tier) -> impl Iterator<Item = String> {
    tier.info.notices.iter().map(|notice| format!("tier {:?}: {notice}", tier.name))
}

/// What tells one store from another, from one start to the next. An id stands alone,
/// since several backends may open one store, as `disk` and `gds` do.
fn store_name(tier: &Tier, plan: &Plan) -> String {
    tier.info.store_id.clone().unwrap_or_else(|| {
        let mut options = serde_json::Value::from(plan.description.options.clone());
        options.sort_all_objects();
        format!("{}:{options}", tier.type_name)
    })
}
