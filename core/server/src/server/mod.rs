//! Accepts clients until it is told to stop, and then flushes.

mod account;
mod budget;
mod exchanges;
mod peer;
mod recorder;
mod session;
mod transfer;

use std::{collections::BTreeMap, pin::pin, process, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;
use kvrack_manager::{Config, Manager, Status, service};
use kvrack_memory::Pool;
use tokio::{
    net::UnixListener,
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{account::Account, budget::Limits, recorder::Recorder};
use crate::{About, Report, Socket, report::digest};

/// How long to stop accepting when the process has no descriptor left.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A manager that listens on a socket.
pub struct Server {
    host: Arc<Host>,
    socket: Socket,
    listener: UnixListener,
    idle_limit: Option<Duration>,
    flush_limit: Duration,
}

/// What all sessions share.
pub(crate) struct Host {
    manager: Manager,
    pool: Pool,
    about: About,
    limits: Limits,
    recorder: Option<Recorder>,
    /// The longest timeout of a tier.
    patience: Duration,
    tiers: u32,
    accounts: Mutex<BTreeMap<u64, Arc<Account>>>,
    connected: watch::Sender<usize>,
    /// Held from the start of a flush until every account knows how it went.
    flushing: tokio::sync::Mutex<()>,
}

impl Server {
    /// Listens for the clients of `manager`, which was opened in this process from `config`.
    pub fn new(socket: Socket, manager: Manager, config: &Config) -> Result<Self> {
        let pool = (service::of(&manager).pool().cloned())
            .ok_or_else(|| Error::input("a client of one server cannot be served by another"))?;
        let limits = Limits { pool: pool.clone(), staging: config.pool.staging };
        let about = About {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: process::id(),
            socket: socket.path().display().to_string(),
            http: socket.http.as_ref().map(|http| http.address),
            config: if config.file.is_some() {
                config.origin()
            } else {
                "the default config".into()
            },
            config_digest: digest(config),
            grant_cap_bytes: limits.cap(),
        };
        let host = Arc::new(Host {
            manager,
            pool,
            about,
            limits,
            recorder: config.server.record.as_deref().map(Recorder::open).transpose()?,
            patience: config.tiers.iter().map(|tier| tier.timeout).max().unwrap_or_default(),
            tiers: config.tiers.len() as u32,
            accounts: Mutex::default(),
            connected: watch::Sender::new(0),
            flushing: ().into(),
        });
        let listener = socket.listen()?;
        socket.http.iter().for_each(|http| http.source.started(host.clone()));
        Ok(Self { host, socket, listener, idle_limit: None, flush_limit: Duration::MAX })
    }

    /// Which server this is.
    pub fn about(&self) -> &About {
        &self.host.about
    }

    /// Makes it stop once it has had no client for this long.
    #[must_use]
    pub fn exit_when_idle(self, limit: Option<Duration>) -> Self {
        Self { idle_limit: limit, ..self }
    }

    /// Makes it give up on the flush at its end after this long.
    #[must_use]
    pub fn flush_within(self, limit: Duration) -> Self {
        Self { flush_limit: limit, ..self }
    }

    /// Serves until `stop` resolves, and then flushes and closes the manager.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { host, socket, listener, idle_limit, flush_limit } = self;
        let (mut sessions, mut accepted) = (JoinSet::new(), 0);
        let (mut stop, mut idle) = (pin!(stop), pin!(host.idle(idle_limit)));
        loop {
            tokio::select! {
                () = &mut stop => break,
                () = &mut idle => break,
                Some(_) = sessions.join_next() => {}
                connection = listener.accept() => match connection {
                    Ok((stream, _)) => {
                        accepted += 1;
                        sessions.spawn(session::run(host.clone(), accepted, stream));
                    }
                    Err(error) => {
                        tracing::warn!("cannot accept a client: {error}");
                        sleep(ACCEPT_PAUSE).await;
                    }
                },
            }
        }
        socket.http.iter().for_each(|http| http.source.stopping());
        socket.remove();
        drop(listener);
        sessions.shutdown().await;
        if let Some(recorder) = &host.recorder {
            recorder.finish().await;
        }
        timeout(flush_limit, close(&host.manager)).await.unwrap_or_else(|_| {
            let message = format!("the flush did not end in {flush_limit:?}, so chunks were lost");
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }
}

impl Host {
    fn about(&self) -> About {
        About { grant_cap_bytes: self.limits.cap(), ..self.about.clone() }
    }

    async fn idle(&self, limit: Option<Duration>) {
        let Some(limit) = limit else { return std::future::pending().await };
        let mut connected = self.connected.subscribe();
        loop {
            let _ = connected.wait_for(|clients| *clients == 0).await;
            if timeout(limit, connected.changed()).await.is_err() {
                return;
            }
        }
    }

    /// The manager tells only one flush of a loss, and the chunks may be any client's.
    async fn flush(&self, asker: &Account) -> Result<()> {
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
        Ok(Report { server: self.about(), status, clients })
    }
}

/// A flush fails for every chunk that a tier has missed since the last one. Engines drop chunks
/// under load by design, so only what is lost from here on is a failure.
async fn close(manager: &Manager) -> Result<()> {
    let lost = |status: Status| -> u64 {
        status.tiers.iter().map(|tier| tier.dropped_writes + tier.failed_writes).sum()
    };
    let before = lost(manager.status().await?);
    let flushed = manager.flush().await;
    let is_old_news = before > 0 && lost(manager.status().await?) == before;
    let closed = manager.close().await;
    if is_old_news { closed } else { flushed.and(closed) }
}
