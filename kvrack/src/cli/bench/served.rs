//! A manager behind a real socket, with threads of its own as a separate process would have.

use std::{net::SocketAddr, thread};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_manager::{Config, Manager};
use kvrack_server::{Server, Socket};
use tempfile::TempDir;
use tokio::{runtime::Runtime, sync::oneshot};

/// The server stops when this drops, and closes its manager.
pub(super) struct Served {
    pub(super) client: Manager,
    pub(super) http: Option<SocketAddr>,
    _stop: oneshot::Sender<()>,
    /// Not in the scratch folder, whose path may be too long for a socket.
    _folder: TempDir,
}

pub(super) async fn serve(manager: Manager, mut config: Config) -> Result<Served> {
    let folder = tempfile::Builder::new().prefix("kvrack-bench-").tempdir()?;
    let path = folder.path().join("socket");
    config.server.socket = path.clone();
    let socket = Socket::claim(&config.server).await?;
    let ((ready, readiness), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
    thread::Builder::new().spawn(move || -> Result<()> {
        Runtime::new()?.block_on(async {
            let server = Server::new(socket, manager, &config)?;
            let _ = ready.send(server.about().http);
            server.run(async { stopped.await.unwrap_or_default() }).await
        })
    })?;
    let http =
        readiness.await.map_err(|_| Error::new(ErrorKind::Io, "the server did not start"))?;
    Ok(Served { client: crate::connect(path).await?, http, _stop: stop, _folder: folder })
}
