//! The threads that call what may block in a plugin, so that it never stalls the host's runtime.
//!
//! None is joined, and none is in tokio's blocking pool: a plugin that hangs would hang the host.

use std::{
    sync::{Condvar, mpsc},
    thread,
    time::Duration,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;
use tokio::sync::oneshot;

/// How long an open waits for releases, one of which may hold the store that it wants.
const PATIENCE: Duration = Duration::from_secs(5);

static RELEASING: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// A thread that runs jobs in order, and ends once this is dropped.
pub(crate) struct Caller(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Caller {
    pub(crate) fn start() -> Result<Self> {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::Builder::new()
            .name("kvrack-submit".to_owned())
            .spawn(move || jobs.into_iter().for_each(|job| job()))
            .map_err(|error| Error::from(error).context("starting a thread to call the plugin"))?;
        Ok(Self(sender))
    }

    pub(crate) fn run(&self, job: impl FnOnce() + Send + 'static) {
        // The thread outlives the sender.
        let _ = self.0.send(Box::new(job));
    }
}

/// Makes a call that is rare and may block, on a thread of its own.
pub(crate) async fn elsewhere<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, answer) = oneshot::channel();
    thread::Builder::new()
        .name("kvrack-call".to_owned())
        .spawn(move || drop(sender.send(call())))
        .map_err(|error| Error::from(error).context("starting a thread to call the plugin"))?;
    answer
        .await
        .map_err(|_| Error::new(ErrorKind::Internal, "the thread that calls the plugin ended"))?
}

/// Runs `release` on a thread of its own. Without one, a leak is the only safe way.
pub(crate) fn release_elsewhere(release: impl FnOnce() + Send + 'static) {
    let mut releasing = RELEASING.lock();
    let spawned = thread::Builder::new().name("kvrack-release".to_owned()).spawn(|| {
        release();
        *RELEASING.lock() -= 1;
        RELEASED.notify_all();
    });
    match spawned {
        Ok(_) => *releasing += 1,
        Err(error) => {
            tracing::warn!(%error, "no thread to release a plugin's backend or listener, which stays open");
        }
    }
}

/// Lets a store be opened right after its last backend was dropped. Blocks.
pub(crate) fn outwait_releases() {
    drop(RELEASED.wait_timeout_while(RELEASING.lock(), PATIENCE, |count| *count > 0));
}
