//! Ctrl-C and SIGTERM: the first asks the run to close, and the second ends it at once.

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{outcome::FAILURE, output};

#[derive(Clone)]
pub(super) struct Interrupt(watch::Receiver<bool>);

impl Interrupt {
    /// Takes over both signals for the rest of the process.
    pub(super) fn listen() -> Result<Self> {
        let mut ctrl_c = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let (asked, receiver) = watch::channel(false);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Some(()) = ctrl_c.recv() => {}
                    Some(()) = terminate.recv() => {}
                    else => return,
                }
                if asked.send_replace(true) {
                    std::process::exit(FAILURE.into());
                }
                output::note("closing; interrupt again to quit without a flush");
            }
        });
        Ok(Self(receiver))
    }

    /// Resolves once an interrupt has come.
    pub(super) async fn asked(&mut self) {
        if self.0.wait_for(|asked| *asked).await.is_err() {
            std::future::pending().await
        }
    }

    /// The result of `work`, unless an interrupt comes first or has come already.
    pub(super) async fn unless<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.asked() => Err(Error::new(ErrorKind::Closed, "interrupted")),
            result = work => result,
        }
    }
}
