//! A server at work, and the steps that a reload and a take-over have in common.
//!
//! Both replace the manager. The old one closes its stores and serves from RAM while the new one
//! opens them. Clients wait only while the list of RAM's chunks moves, and the scans come after.

use std::{net::TcpListener, process::Command, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result, async_trait};
use kvrack_chunk::Keyring;
use kvrack_manager::{
    Builder, Config, Manager, Restored,
    service::{self, Restart},
};
use tokio::{sync::OwnedRwLockWriteGuard, time::timeout};

use super::{host::Host, session::Paused, sessions::Sessions};
use crate::{Report, Socket, http::Reporter};

/// How long a reload or a take-over waits for the requests that use the stores.
const TURN_TIME: Duration = Duration::from_secs(60);
/// How long those requests wait for the next manager's scans.
const SCAN_TIME: Duration = Duration::from_secs(300);

/// What a server needs of the program that runs it, to reload and to be upgraded.
pub trait Program: Send + Sync {
    /// The config as it is written now.
    fn config(&self) -> Result<Config>;

    /// A builder that knows the program's backends.
    fn builder(&self, config: Config) -> Builder;

    /// The command that starts the program again, to take over.
    fn successor(&self) -> Result<Command>;

    /// That command's process is the server now.
    fn upgraded(&self, pid: u32);
}

pub(super) struct Running {
    pub(super) host: Arc<Host>,
    pub(super) socket: Socket,
    pub(super) sessions: Sessions,
    pub(super) config: Config,
    /// What the key files held when the stores were opened. They may have been overwritten since.
    pub(super) keys: Keyring,
    /// Whether the manager has closed its stores, and no other has opened them for good.
    pub(super) has_closed_stores: bool,
    /// The socket of its peers, kept open for as long as the stores are closed.
    pub(super) peers_listener: Option<Arc<TcpListener>>,
    /// The hold on [`Host::stores`].
    pub(super) turn: Option<OwnedRwLockWriteGuard<()>>,
}

impl Running {
    pub(super) fn new(
        host: Arc<Host>,
        socket: Socket,
        sessions: Sessions,
        config: Config,
        keys: Keyring,
    ) -> Self {
        socket.http.iter().for_each(|http| http.source.started(host.clone()));
        let (has_closed_stores, peers_listener, turn) = Default::default();
        Self { host, socket, sessions, config, keys, has_closed_stores, peers_listener, turn }
    }

    /// Serves until `work` is done.
    pub(super) async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        self.sessions.during(&self.host, work).await
    }

    /// Waits for the requests that use the stores, and holds later ones back. It comes before any
    /// tier opens, since a clear opens the stores that the running config does not name.
    pub(super) async fn take_turn(&mut self) -> Result<()> {
        if self.turn.is_none() {
            let turn = timeout(TURN_TIME, self.host.stores.clone().write_owned());
            self.turn = Some(self.during(turn).await.map_err(|_| {
                let busy = "a clear, flush, resize, verify or scan is still under way; try again";
                Error::new(ErrorKind::Timeout, busy)
            })?);
        }
        Ok(())
    }

    /// Call it once it has [its turn](Self::take_turn).
    pub(super) async fn close_stores(&mut self) -> Result<()> {
        let manager = self.host.manager.clone();
        let manager = restart(&manager)?;
        self.peers_listener = self.peers_listener.take().or_else(|| manager.peers_listener());
        self.has_closed_stores = true;
        self.during(manager.close_stores()).await;
        Ok(())
    }

    /// Serves the `paused` clients from a manager that has been restored, which is `self.host`'s.
    pub(super) fn begin(&mut self, restored: Restored, paused: Vec<Paused>) {
        self.sessions.resume(&self.host, paused);
        (self.has_closed_stores, self.peers_listener) = (false, None);
        let (turn, scans) = (self.turn.take(), tokio::spawn(restored.begin()));
        tokio::spawn(async move {
            let _ = timeout(SCAN_TIME, scans).await;
            drop(turn);
        });
    }
}

/// Ends a host that has been replaced.
pub(super) async fn retire(host: Arc<Host>) {
    if let Ok(manager) = restart(&host.manager) {
        manager.retire().await;
    }
    if let Some(recorder) = &host.recorder {
        recorder.finish().await;
    }
}

pub(super) fn restart(manager: &Manager) -> Result<&dyn Restart> {
    service::of(manager).restart().ok_or_else(|| Error::input("the cache is another server's"))
}

/// The error for a key that only a restart can change.
pub(super) fn needs_restart(config: &Config, key: &str) -> Error {
    let message = format!("{key}: it differs from the running server's; set it back, or restart");
    Error::config(message).context(config.origin())
}

#[async_trait]
impl Reporter for Host {
    async fn report(&self) -> Result<Report> {
        self.report(None).await
    }
}
