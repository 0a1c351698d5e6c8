//! Finds the server for a config, or starts one.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::{self, Path, PathBuf},
    process::{Command, ExitStatus},
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::Config;
use tokio::time::{sleep, timeout};

use crate::{
    About,
    client::reach,
    detached::Detached,
    digest::digest,
    protocol::{RELEASE, Welcome},
    socket::{POLL, StartTurn, open_beside, prepare},
};

/// A server may have a large pool to fault in before it listens.
const START_TIME: Duration = Duration::from_secs(300);

/// A server that runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ensured {
    /// Where it listens.
    pub socket: PathBuf,
    /// Whether this call has started it.
    pub is_new: bool,
}

/// A running server for `config`, or with none, whatever runs at the default socket.
///
/// If there is no server it starts `command serve --exit-when-idle`, which outlives the caller for
/// as long as it has clients. Of several processes that race, one starts it and the others join.
pub async fn ensure_server(command: &[OsString], config: Option<&Path>) -> Result<Ensured> {
    let file = config.map(path::absolute).transpose()?;
    let config = Config::load(file.as_deref())?;
    let socket = &config.server.socket;
    let launch = Launch { command, file: file.as_deref(), config: &config, socket };
    let is_new = timeout(START_TIME, launch.ensure()).await.unwrap_or_else(|_| {
        let log = socket.with_added_extension("log");
        let message = format!("the server did not start in {START_TIME:?}; see {}", log.display());
        Err(Error::new(ErrorKind::Timeout, message))
    })?;
    Ok(Ensured { socket: socket.clone(), is_new })
}

struct Launch<'a> {
    command: &'a [OsString],
    file: Option<&'a Path>,
    config: &'a Config,
    socket: &'a Path,
}

impl Launch<'_> {
    /// Says whether the server that runs is the one that it has started.
    async fn ensure(&self) -> Result<bool> {
        if self.running().await?.is_some() {
            return Ok(false);
        }
        prepare(&self.config.server)?;
        let _turn = StartTurn::take(self.socket).await?;
        if self.running().await?.is_some() {
            return Ok(false);
        }
        let mut server = self.spawn(open_beside(self.socket, "log")?)?;
        loop {
            // In this order, since ours ends if one that was started by hand has won.
            let ended = server.ended()?;
            match (self.running().await?, ended) {
                (Some(about), _) => return Ok(about.started_by_engine),
                (None, Some(status)) => return Err(self.failure(status)),
                (None, None) => sleep(POLL).await,
            }
        }
    }

    async fn running(&self) -> Result<Option<About>> {
        match reach(self.socket).await {
            Ok(greeted) => {
                self.check_config(&greeted.welcome).map(|()| Some(greeted.welcome.server))
            }
            Err(error) if error.kind() == ErrorKind::Io => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// An upgrade of either side must not lock engines out, so another version's is taken on trust.
    fn check_config(&self, Welcome { server, config_digest, .. }: &Welcome) -> Result<()> {
        if self.file.is_none() || *config_digest == digest(self.config) {
            return Ok(());
        }
        let About { version, pid, config: theirs, .. } = server;
        let (ours, socket) = (self.config.origin(), self.socket.display());
        if version != RELEASE {
            tracing::warn!(
                "{ours}: the server at {socket} (pid {pid}) is kvrack {version} and this is \
                 {RELEASE}, so their configs cannot be compared; the server's holds, from {theirs}"
            );
            return Ok(());
        }
        Err(Error::config(format!(
            "{ours}: the server at {socket} (pid {pid}) runs another config, from {theirs}; stop \
             it, set another server.socket, or join it by its socket"
        )))
    }

    fn spawn(&self, log: File) -> Result<Detached> {
        let (program, args) = (self.command.split_first())
            .ok_or_else(|| Error::input("the command that starts a server is empty"))?;
        let mut command = Command::new(program);
        command.args(args).args(["serve", "--exit-when-idle", "--for-engine", "--socket"]);
        command.arg(self.socket);
        // That is for the engine's own unit, which is not ready just because its cache is.
        command.env_remove("NOTIFY_SOCKET");
        if let Some(file) = self.file {
            command.arg("--config").arg(file);
        }
        log.set_len(0)?;
        Detached::spawn(command, log).map_err(|error| {
            Error::config(format!("cannot start {} as the server: {error}", program.display()))
        })
    }

    fn failure(&self, status: ExitStatus) -> Error {
        let log = fs::read(self.socket.with_added_extension("log")).unwrap_or_default();
        let said = String::from_utf8_lossy(&log[log.len().saturating_sub(4096)..]);
        let kind = if status.code() == Some(2) { ErrorKind::Config } else { ErrorKind::Io };
        Error::new(kind, format!("the server did not start ({status}): {}", said.trim()))
    }
}
