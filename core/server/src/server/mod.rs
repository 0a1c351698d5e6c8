//! Accepts clients until it is told to stop, and then flushes.

mod account;
mod budget;
mod exchanges;
mod host;
mod image;
mod orders;
mod peer;
mod recorder;
mod reload;
mod running;
mod saved;
mod session;
mod sessions;
mod take_over;
mod transfer;

use std::{pin::pin, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::{Builder, Config, Manager, Status};
use tokio::time::{sleep, timeout};

pub use self::running::Program;
use self::{
    host::Host,
    orders::Orders,
    running::{Running, retire},
    sessions::Sessions,
};
use crate::{About, Socket};

/// How long a server that is told to stop lets a reload or a take-over go on.
const ORDER_GRACE: Duration = Duration::from_secs(5);
/// How long a server that has been replaced goes on with the HTTP requests that it has accepted.
const HTTP_GRACE: Duration = Duration::from_millis(250);

/// A manager that listens on a socket.
pub struct Server {
    running: Running,
    orders: Orders,
    idle_limit: Option<Duration>,
    flush_limit: Duration,
    lingers: bool,
}

impl Server {
    /// Listens for the clients of `manager`, which was opened in this process from `config`.
    pub fn new(socket: Socket, manager: Manager, config: &Config) -> Result<Self> {
        let (host, keys) = (Host::new(&socket, manager, config)?, config.encryption.keyring()?);
        let sessions = Sessions::new(socket.listen()?, 0);
        Ok(Self::of(Running::new(Arc::new(host), socket, sessions, config.clone(), keys)))
    }

    /// Replaces the server at the socket of `builder`'s config, and keeps its RAM and its clients.
    /// With no server there it gives `None`. If it fails, that server goes on.
    pub async fn take_over(builder: Builder, is_for_engine: bool) -> Result<Option<Self>> {
        Ok(take_over::take_over(builder, is_for_engine).await?.map(Self::of))
    }

    fn of(running: Running) -> Self {
        let (orders, idle_limit, lingers) = Default::default();
        Self { running, orders, idle_limit, flush_limit: Duration::MAX, lingers }
    }

    /// Which server this is.
    pub fn about(&self) -> &About {
        &self.running.host.about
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

    /// Lets it reload, and give way to a take-over. If it `lingers`, it still waits for its stop then.
    #[must_use]
    pub fn restartable(mut self, program: impl Program + 'static, lingers: bool) -> Self {
        self.orders.program = Some(Box::new(program));
        Self { lingers, ..self }
    }

    /// Serves until `stop` resolves, and then flushes and closes the manager. If another process
    /// takes over, it returns with neither, and this process has to exit.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let Self { mut running, mut orders, idle_limit, flush_limit, lingers } = self;
        let (mut stop, mut is_stopped) = (pin!(stop), false);
        while !is_stopped && !orders.is_replaced {
            let host = running.host.clone();
            let job = tokio::select! {
                () = &mut stop => break,
                () = host.watch() => break,
                () = host.idle(idle_limit) => break,
                () = host.displaced.notified() => {
                    tracing::info!("giving way to another server");
                    break;
                }
                job = orders.next(&mut running) => job,
            };
            let pool = host.pool.clone();
            drop(host);
            let grace = async {
                (&mut stop).await;
                is_stopped = true;
                sleep(ORDER_GRACE).await;
                // While the pool is frozen, only the take-over itself can tell who the server is.
                if pool.is_frozen() {
                    std::future::pending().await
                }
            };
            tokio::select! {
                () = orders.run(job, &mut running) => {}
                () = grace => {}
            }
        }
        let Running { host, socket, sessions, peers_listener, turn, .. } = running;
        drop((peers_listener, turn));
        if orders.is_replaced {
            sessions.shutdown().await;
            if let Some(http) = &socket.http {
                http.stop_accepting();
                sleep(HTTP_GRACE).await;
            }
            drop(socket);
            retire(host).await;
            if lingers && !is_stopped {
                stop.await;
            }
            return Ok(());
        }
        socket.http.iter().for_each(|http| http.source.stopping());
        socket.remove();
        sessions.shutdown().await;
        if let Some(recorder) = &host.recorder {
            recorder.finish().await;
        }
        let flush = async {
            // After a reload, a tier takes the writes that it has missed only once it is scanned.
            drop(timeout(flush_limit / 2, host.stores.read()).await);
            close(&host.manager).await
        };
        timeout(flush_limit, flush).await.unwrap_or_else(|_| {
            let message = format!("the flush did not end in {flush_limit:?}, so chunks were lost");
            Err(Error::new(ErrorKind::Timeout, message))
        })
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
