//! What all sessions share: the manager, and the accounts of its clients.

use std::{collections::BTreeMap, process, sync::Arc, time::Duration};

use kvrack_backend::{Error, Result};
use kvrack_lock::Mutex;
use kvrack_manager::{Config, Manager, Usage, service};
use kvrack_memory::Pool;
use tokio::{
    sync::{Notify, RwLock, watch},
    time::{sleep, timeout},
};

use super::{
    account::Account,
    budget::{Held, Limits},
    recorder::Recorder,
};
use crate::{
    About, Report, Socket,
    digest::digest,
    protocol::{RELEASE, Welcome, millis},
};

/// A client that keeps all its grants for this long counts as stalled.
const STALL_TIME: Duration = Duration::from_secs(1);
/// The most that the pool grows by for stalled clients, in multiples of `pool.staging`.
const MAX_REPLACED: u64 = 4;

pub(crate) struct Host {
    pub(super) manager: Manager,
    pub(super) pool: Pool,
    pub(super) about: About,
    pub(super) limits: Limits,
    pub(super) recorder: Option<Recorder>,
    /// The longest timeout of a tier.
    pub(super) max_wait: Duration,
    pub(super) accounts: Mutex<BTreeMap<u64, Arc<Account>>>,
    pub(super) connected: watch::Sender<usize>,
    /// Another server wants the socket.
    pub(super) displaced: Notify,
    /// A request that needs the stores holds it to read. A reload or a take-over holds it to write,
    /// from before the stores close until the next manager has scanned them.
    pub(super) stores: Arc<RwLock<()>>,
    tiers: u32,
    config_digest: String,
    /// Held from the start of a flush until every account knows how it went.
    flushing: tokio::sync::Mutex<()>,
}

impl Host {
    pub(super) fn new(socket: &Socket, manager: Manager, config: &Config) -> Result<Self> {
        let pool = (service::of(&manager).pool().cloned())
            .ok_or_else(|| Error::input("a client of one server cannot be served by another"))?;
        let limits = Limits { pool: pool.clone(), staging: config.pool.staging };
        let about = About {
            version: RELEASE.into(),
            pid: process::id(),
            socket: socket.path().display().to_string(),
            http: socket.http.as_ref().map(|http| http.address),
            config: config.file.as_ref().map_or("the default config".into(), |_| config.origin()),
            started_by_engine: socket.is_for_engine,
            grant_cap_bytes: limits.cap(),
        };
        Ok(Self {
            manager,
            pool,
            about,
            limits,
            recorder: config.server.record.as_deref().map(Recorder::open).transpose()?,
            max_wait: config.tiers.iter().map(|tier| tier.timeout).max().unwrap_or_default(),
            accounts: Mutex::default(),
            connected: watch::Sender::new(0),
            displaced: Notify::new(),
            stores: Arc::default(),
            tiers: config.tiers.len() as u32,
            config_digest: digest(config),
            flushing: ().into(),
        })
    }

    /// For a client that speaks this `version` of the protocol.
    pub(super) fn welcome(&self, version: u32) -> Welcome {
        // A chunk may wait at the cap, and before and after that for memory and a read in each tier.
        let max_wait = self.max_wait.saturating_mul(1 + 4 * self.tiers);
        Welcome {
            version,
            epoch: self.pool.epoch(),
            pool_bytes: self.pool.capacity(),
            patience_ms: millis(max_wait),
            server: self.about(),
            config_digest: self.config_digest.clone(),
        }
    }

    fn about(&self) -> About {
        About { grant_cap_bytes: self.limits.cap(), ..self.about.clone() }
    }

    /// Resolves once there has been no client for `limit`.
    pub(super) async fn idle(&self, limit: Option<Duration>) {
        let Some(limit) = limit else { return std::future::pending().await };
        let mut connected = self.connected.subscribe();
        loop {
            let _ = connected.wait_for(|clients| *clients == 0).await;
            if timeout(limit, connected.changed()).await.is_err() {
                return;
            }
        }
    }

    /// Resolves if the cache stops after a panic, so that the server ends and can be restarted.
    ///
    /// Until then it keeps stalled clients from starving the others. A grant cannot be taken back,
    /// since its client may wake and read it. So the pool grows by what they hold, for as long as
    /// they do.
    pub(super) async fn watch(&self) {
        let (cache, staging, mut before) =
            (service::of(&self.manager), self.limits.staging, BTreeMap::new());
        while cache.check().is_ok() {
            sleep(STALL_TIME).await;
            let now: BTreeMap<_, _> = self
                .accounts
                .lock()
                .iter()
                .map(|(client, it)| (*client, it.budget.held()))
                .collect();
            let stalled = |(client, held): (_, &Held)| {
                before.get(client).filter(|it: &&Held| it.ended == held.ended).map(|it| it.bytes)
            };
            let bytes: u64 = now.iter().filter_map(stalled).sum();
            let bytes = if bytes > staging / 4 { bytes.min(MAX_REPLACED * staging) } else { 0 };
            if let Err(error) = cache.replace_memory(bytes).await {
                tracing::debug!("the memory of stalled clients is not replaced: {error}");
            }
            before = now;
        }
    }

    /// The manager tells only one flush of a loss, and the chunks may be any client's.
    pub(super) async fn flush(&self, asker: &Account) -> Result<()> {
        let _alone = self.flushing.lock().await;
        let flushed = self.manager.flush().await;
        if let Err(loss) = &flushed {
            self.accounts.lock().values().for_each(|account| account.note_loss(loss));
        }
        flushed.and(asker.take_loss().map_or(Ok(()), Err))
    }

    pub(crate) async fn report(&self, asker: Option<u64>) -> Result<Report> {
        let mut status = self.manager.status().await?;
        // A client's device memory is out of this process's reach.
        status.tiers.iter_mut().for_each(|tier| tier.direct = tier.direct.and(Some(false)));
        let accounts = self.accounts.lock();
        let others = accounts.iter().filter(|(number, _)| Some(**number) != asker);
        let clients = others.map(|(_, account)| account.status()).collect();
        let models = status.by_model.iter().map(|model| model.name.clone());
        let models = models.filter(|name| name != Usage::OTHERS).collect();
        Ok(Report { server: self.about(), status, clients, models })
    }
}
