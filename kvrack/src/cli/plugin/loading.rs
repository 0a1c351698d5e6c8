//! Keeps a plugin that hangs as it loads from hanging the command.

use std::{thread, time::Duration};

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::sync::oneshot;

/// Runs a plugin's code on a thread that is left behind if it hangs.
pub(super) async fn within<T: Send + 'static>(
    deadline: Duration,
    load: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, loaded) = oneshot::channel();
    thread::Builder::new().spawn(move || drop(sender.send(load())))?;
    let loaded = tokio::time::timeout(deadline, loaded).await.ok().and_then(Result::ok);
    loaded.unwrap_or_else(|| {
        let problem = format!(
            "a plugin did not load and describe itself within {deadline:?}; report this to its \
             author"
        );
        Err(Error::new(ErrorKind::Timeout, problem))
    })
}
