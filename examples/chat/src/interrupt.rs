//! Waits that end when their request does.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};

const POLL: Duration = Duration::from_millis(50);

/// Says whether to give up.
#[derive(Clone, Copy)]
pub(crate) struct Interrupt<'a>(pub(crate) &'a dyn Fn() -> bool);

impl Interrupt<'_> {
    pub(crate) fn check(self) -> Result<()> {
        ensure!(!(self.0)(), "interrupted");
        Ok(())
    }

    /// Repeats `attempt`, which may block for as long as it is told, until it gives something.
    pub(crate) fn wait<T>(self, mut attempt: impl FnMut(Duration) -> Option<T>) -> Result<T> {
        loop {
            self.check()?;
            if let Some(found) = attempt(POLL) {
                return Ok(found);
            }
        }
    }

    /// Runs a call that cannot be cancelled on a thread, which is left behind if need be.
    pub(crate) fn run<T: Send + 'static>(
        self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.check()?;
        let (sender, result) = mpsc::channel();
        thread::Builder::new().spawn(move || drop(sender.send(call())))?;
        self.wait(|time| match result.recv_timeout(time) {
            Ok(result) => Some(Ok(result)),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(anyhow!("a thread panicked"))),
        })?
    }
}
