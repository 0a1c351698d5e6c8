//! A client's way to its server, over one connection after another.

use std::{
    path::{self, Path, PathBuf},
    process,
    sync::Arc,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;
use tokio::{runtime::Handle, time::Instant};

use super::{connection::Connection, dial::dial, unflushed::Unflushed};

/// Finding no server takes microseconds, so every call tries. After any other failure, which may
/// have cost a whole deadline, calls fail at once for this long.
const PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Link {
    socket: PathBuf,
    process: u32,
    /// Where every connection's task runs, whichever caller finds the last one broken.
    runtime: Handle,
    /// `None` once the client is closed.
    connection: Mutex<Option<Arc<Connection>>>,
    /// Held while dialling, so that callers share one attempt.
    setback: tokio::sync::Mutex<Option<(Instant, Error)>>,
    pub(super) unflushed: Unflushed,
}

impl Link {
    pub(super) async fn new(socket: &Path) -> Result<Arc<Self>> {
        let connection = Mutex::new(Some(dial(socket).await?));
        let (socket, process, runtime) =
            (path::absolute(socket)?, process::id(), Handle::current());
        let (setback, unflushed) = Default::default();
        Ok(Arc::new(Self { socket, process, runtime, connection, setback, unflushed }))
    }

    /// The connection, unless it is broken. It is an error to use a client that is closed.
    pub(super) fn current(&self) -> Result<Option<Arc<Connection>>> {
        if self.process != process::id() {
            let message = "the client was made before a fork; connect again in this process";
            return Err(Error::new(ErrorKind::Closed, message));
        }
        let connection = self.connection.lock().clone().ok_or_else(closed)?;
        Ok(connection.is_open().then_some(connection))
    }

    /// A connection that works, or the reason that there is none.
    pub(super) async fn connection(self: &Arc<Self>) -> Result<Arc<Connection>> {
        match self.current()? {
            Some(connection) => Ok(connection),
            None => self.runtime.spawn(self.clone().reconnect()).await.map_err(|_| closed())?,
        }
    }

    pub(super) fn close(&self) {
        if self.process == process::id() {
            self.connection.lock().take().inspect(|connection| connection.end());
        }
    }

    async fn reconnect(self: Arc<Self>) -> Result<Arc<Connection>> {
        let mut setback = self.setback.lock().await;
        if let Some(connection) = self.current()? {
            return Ok(connection);
        } else if let Some((_, error)) = setback.as_ref().filter(|(at, _)| at.elapsed() < PAUSE) {
            return Err(error.clone());
        }
        let connection = dial(&self.socket).await.inspect_err(|error| {
            if error.kind() != ErrorKind::Io {
                tracing::warn!("cannot reconnect: {error}");
                *setback = Some((Instant::now(), error.clone()));
            }
        })?;
        let replaced = self.connection.lock().as_mut().map(|old| *old = connection.clone());
        if replaced.is_none() {
            connection.end();
            return Err(closed());
        }
        tracing::info!("reconnected to the server at {}", self.socket.display());
        Ok(connection)
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the client is closed; connect again")
}
