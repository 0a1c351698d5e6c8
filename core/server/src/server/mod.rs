//! Accepts clients until it is told to stop, and then flushes.

mod account;
mod budget;
mod exchanges;
mod host;
mod peer;
mod recorder;
mod session;
mod transfer;

use std::{pin::pin, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result, async_trait};
use kvrack_manager::{Config, Manager, Status};
use tokio::{
    net::UnixListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::host::Host;
use crate::{
    About, Report, Socket,
    http::{ACCEPT_PAUSE, Reporter},
};

/// A manager that listens on a socket.
pub struct Server {
    host: Arc<Host>,
    socket: Socket,
    listener: UnixListener,
    idle_limit: Option<Duration>,
    flush_limit: Duration,
}

impl Server {
    /// Listens for the clients of `manager`, which was opened in this process from `config`.
    pub fn new(socket: Socket, manager: Manager, config: &Config) -> Result<Self> {
        let host = Arc::new(Host::new(&socket, manager, config)?);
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
        let mut panicked = pin!(host.watch());
        loop {
            tokio::select! {
                () = &mut stop => break,
                () = &mut panicked => break,
                () = &mut idle => break,
                () = host.displaced.notified() => {
                    tracing::info!("giving way to another server");
                    break;
                }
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

#[async_trait]
impl Reporter for Host {
    async fn report(&self) -> Result<Report> {
        self.report(None).await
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
