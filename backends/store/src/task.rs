//! Running work so that it neither blocks the async thread nor stops halfway.

use std::{
    future::poll_fn,
    panic::resume_unwind,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::runtime::Handle;

/// Runs `work` on a thread that may block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(output) => output,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `work` in the caller's task. If the caller drops it, it goes on in a task of its own, so
/// that its extents are released when its I/O has ended, and no sooner.
pub(crate) async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let mut unfinished = Unfinished { work: Some(Box::pin(work)), runtime: Handle::current() };
    poll_fn(|context| unfinished.poll(context)).await
}

struct Unfinished<T: Send + 'static> {
    work: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    runtime: Handle,
}

impl<T: Send> Unfinished<T> {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<T> {
        // While it is out, a panic drops it for good.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let poll = work.as_mut().poll(context);
        self.work = poll.is_pending().then_some(work);
        poll
    }
}

impl<T: Send> Drop for Unfinished<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.runtime.spawn(work);
        }
    }
}
