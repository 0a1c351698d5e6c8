//! Runs a call under a deadline, or off the runtime's threads.

use std::time::Duration;

use kvrack_backend::{Error, ErrorKind, Result};
use tokio::{
    task::{self, JoinError, JoinHandle},
    time::Instant,
};

/// A batch ends once it has this many bytes, so that its first chunks need not wait for many more.
pub(crate) const CALL_BYTES: usize = 4 << 20;

/// How a call turned out by its deadline.
pub(crate) struct Outcome<T> {
    pub(crate) result: T,
    /// How long it was waited for.
    pub(crate) time: Duration,
    /// The call, if it is still running. It keeps its buffers until it ends.
    pub(crate) overdue: Option<JoinHandle<()>>,
}

/// Waits for `call` until a deadline. The call is a task of its own and is never dropped, since
/// that could free memory that a device is still using.
pub(crate) async fn within<T: Send + 'static>(
    limit: Duration,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Outcome<Result<T>> {
    let (start, mut task) = (Instant::now(), tokio::spawn(call));
    let (result, overdue) = match tokio::time::timeout(limit, &mut task).await {
        Ok(ended) => (ended.map_err(panicked).flatten(), None),
        Err(_) => (
            Err(Error::new(ErrorKind::Timeout, format!("no answer within {limit:?}"))),
            Some(tokio::spawn(async { drop(task.await) })),
        ),
    };
    Outcome { result, time: start.elapsed(), overdue }
}

/// Runs blocking work off the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    task::spawn_blocking(work).await.map_err(panicked)
}

/// Runs a pass over `bytes` of payload: here if it is short, since a change of thread costs more.
/// One that `may_block` waits for a device's kernel, or for a page fault.
pub(crate) async fn pass_over<T: Send + 'static>(
    bytes: u64,
    may_block: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    if bytes <= CALL_BYTES as u64 && !may_block { Ok(work()) } else { blocking(work).await }
}

fn panicked(error: JoinError) -> Error {
    Error::new(ErrorKind::Internal, error.to_string())
}
