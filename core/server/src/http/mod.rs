//! Read-only HTTP, for probes, scrapes and browsers.
//!
//! It has a thread of its own, and touches the cache only to take a report. It starts before the
//! tiers open and ends after they have closed, so a probe gets an answer throughout.

mod connection;
mod history;
mod labels;
mod metrics;
mod routes;
mod source;

use std::{
    collections::VecDeque,
    io,
    net::{self, SocketAddr},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use axum::Router;
use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{
    net::TcpListener,
    runtime,
    sync::{Notify, oneshot},
    task,
    time::sleep,
};

pub(crate) use self::source::Reporter;
use self::source::Source;

/// How long to stop accepting when the process has no descriptor left.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const MAX_CONNECTIONS: usize = 128;

/// It answers until this drops, and has let go of its port by then.
pub(crate) struct Http {
    /// The one that was bound, so its port is never 0.
    pub(crate) address: SocketAddr,
    pub(crate) source: Arc<Source>,
    /// For the process that takes over.
    pub(crate) listener: net::TcpListener,
    replaced: Arc<Notify>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Http {
    pub(crate) async fn start(address: SocketAddr) -> Result<Self> {
        Self::bind(address).await.map_err(|error| {
            // A busy port may be free at the next try, which a supervisor skips after a mistake.
            let kind = match error.kind() {
                io::ErrorKind::AddrNotAvailable
                | io::ErrorKind::InvalidInput
                | io::ErrorKind::PermissionDenied => ErrorKind::Config,
                _ => ErrorKind::Io,
            };
            Error::new(kind, format!("{address}: {error}; choose another server.http, or off"))
        })
    }

    async fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::adopt(TcpListener::bind(address).await?.into_std()?).await
    }

    /// Leaves new connections to the process that has taken over, and still answers those it has.
    pub(crate) fn stop_accepting(&self) {
        self.replaced.notify_one();
    }

    /// Answers on a socket that listens already, and does not block.
    pub(crate) async fn adopt(listener: net::TcpListener) -> io::Result<Self> {
        let (kept, replaced) = (listener.try_clone()?, Arc::new(Notify::new()));
        let is_replaced = replaced.clone().notified_owned();
        let (address, source) = (listener.local_addr()?, Arc::new(Source::new()));
        let router = routes::router(source.clone(), address);
        let history = source.clone().keep_history();
        let ((ready, readiness), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let thread = thread::Builder::new().name("kvrack-http".into()).spawn(move || {
            let adopt = || {
                let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
                Ok((runtime.block_on(async { TcpListener::from_std(listener) })?, runtime))
            };
            match adopt() {
                Ok((listener, runtime)) => {
                    let _ = ready.send(Ok(()));
                    runtime.spawn(async {
                        tokio::select! {
                            () = accept(listener, router) => {}
                            () = is_replaced => {}
                        }
                    });
                    runtime.spawn(history);
                    let _ = runtime.block_on(stopped);
                }
                Err(error) => drop(ready.send(Err(error))),
            }
        })?;
        let http =
            Self { address, source, listener: kept, replaced, running: Some((stop, thread)) };
        readiness.await.unwrap_or_else(|error| Err(io::Error::other(error))).map(|()| http)
    }
}

impl Drop for Http {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// At the limit the oldest connection gives way. Were the newest to wait, a few idle clients could
/// fail a liveness probe, and so have the cache restarted.
async fn accept(listener: TcpListener, router: Router) {
    let mut open = VecDeque::<task::JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let (reader, writer) = stream.into_split();
        open.push_back(tokio::spawn(connection::run(reader, writer, router.clone())));
        // So that a burst is answered as it is accepted, and does not push its own first ones out.
        task::yield_now().await;
    }
}
