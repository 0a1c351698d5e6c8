//! An open backend, and every call that the manager makes to one.

mod batch;
mod drops;
mod loans;
mod purge;
mod reader;
mod recovery;
mod renewal;
mod segments;
mod trail;
mod ttl;
mod upload;
mod writer;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use kvrack_backend::{Backend, Error, ErrorKind, Info, Key, Result, Storage, show_size};
use tokio::{
    task::{self, JoinError, JoinHandle},
    time::Instant,
};

pub(crate) use self::{
    batch::Batch,
    drops::follow_drops,
    reader::{Flight, fly, is_lost},
    recovery::{most_useful_first, recover},
    renewal::renew,
    segments::{Segments, follow_retirements},
    ttl::follow_ttl,
    writer::{log_bypass, run_writer},
};
use crate::{
    audit::Audited,
    config::{Quotas, WriteMode},
};

/// A batch ends once it has this many bytes, so that its first chunks need not wait for many more.
pub(crate) const CALL_BYTES: usize = 4 << 20;

/// What is known of a tier without the lock. The rest is in its [`Lane`](crate::state::Lane).
pub(crate) struct Tier {
    pub(crate) name: Arc<str>,
    pub(crate) type_name: String,
    pub(crate) backend: Arc<dyn Backend>,
    /// The same backend, if the tier is audited.
    pub(crate) audited: Option<Arc<Audited>>,
    pub(crate) info: Info,
    /// It changes only under the lock.
    pub(crate) capacity: AtomicU64,
    pub(crate) quotas: Option<Quotas>,
    pub(crate) write: WriteMode,
    pub(crate) ttl: Option<Duration>,
    pub(crate) timeout: Duration,
    pub(crate) lookup_timeout: Duration,
    pub(crate) read_only: bool,
    pub(crate) segments: Arc<Segments>,
}

/// How a call turned out by its deadline.
pub(crate) struct Outcome<T> {
    pub(crate) result: T,
    /// The call, if it is still running. It keeps its buffers until it ends.
    pub(crate) overdue: Option<JoinHandle<()>>,
}

impl Tier {
    pub(crate) fn keeps_pool_buffers(&self) -> bool {
        self.info.storage == Storage::Pool
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.info.storage == Storage::Shared
    }

    /// Whether the index knows all its records, and their first bytes can be read in place.
    pub(crate) fn can_be_listed(&self) -> bool {
        self.info.lends_records && !self.is_shared()
    }

    pub(crate) fn max_batch(&self) -> usize {
        self.info.max_batch.max(1)
    }

    /// Whether it could ever take a chunk of `len` bytes.
    pub(crate) fn fits(&self, len: usize) -> bool {
        let footprint = self.info.footprint;
        !self.read_only
            && len <= self.info.max_payload
            && footprint.of(len).saturating_add(footprint.fixed) <= self.capacity()
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity.load(Relaxed)
    }

    pub(crate) fn set_capacity(&self, capacity: u64) {
        self.capacity.store(capacity, Relaxed);
    }

    pub(crate) fn check_capacity(&self, capacity: u64) -> Result<()> {
        let least = self.info.footprint.of(1).saturating_add(self.info.footprint.fixed);
        match self.is_shared() || least <= capacity {
            true => Ok(()),
            false => Err(Error::config(format!(
                "capacity: it leaves no room for a chunk; give at least {}",
                show_size(least)
            ))),
        }
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("tier {:?}", self.name))
    }

    /// Whether it answers at all.
    pub(crate) async fn ping(&self) -> Result<()> {
        self.contains(vec![Key::new([0; 32])])
            .await
            .result
            .into_iter()
            .try_for_each(|it| it.map(drop))
    }

    pub(crate) async fn contains(&self, keys: Vec<Key>) -> Outcome<Vec<Result<Option<usize>>>> {
        self.batch(keys.len(), |backend| async move { Ok(backend.contains(keys).await) }).await
    }

    /// Makes a call under the tier's deadline.
    pub(crate) async fn call<T, F>(
        &self,
        call: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Outcome<Result<T>>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        within(self.timeout, call(self.backend.clone())).await
    }

    /// Makes a call for several `items`, and gives exactly one result for each, whatever happens.
    pub(crate) async fn batch<T, F>(
        &self,
        items: usize,
        call: impl FnOnce(Arc<dyn Backend>) -> F,
    ) -> Outcome<Vec<Result<T>>>
    where
        T: Send + 'static,
        F: Future<Output = Result<Vec<Result<T>>>> + Send + 'static,
    {
        let Outcome { result, overdue } = self.call(call).await;
        let error = match result {
            Ok(results) if results.len() == items => return Outcome { result: results, overdue },
            Ok(results) => {
                let message =
                    format!("the backend gave {} results for {items} items", results.len());
                Error::new(ErrorKind::Internal, message)
            }
            Err(error) => error,
        };
        Outcome { result: (0..items).map(|_| Err(error.clone())).collect(), overdue }
    }
}

/// Waits for `call` until a deadline. The call is a task of its own and is never dropped, since
/// that could free memory that a device is still using.
pub(crate) async fn within<T: Send + 'static>(
    time: Duration,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Outcome<Result<T>> {
    let mut task = tokio::spawn(call);
    match tokio::time::timeout(time, &mut task).await {
        Ok(ended) => Outcome { result: ended.map_err(panicked).flatten(), overdue: None },
        Err(_) => Outcome {
            result: Err(Error::new(ErrorKind::Timeout, format!("no answer within {time:?}"))),
            overdue: Some(tokio::spawn(async { drop(task.await) })),
        },
    }
}

async fn timed<T>(call: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (call.await, start.elapsed())
}

/// Runs blocking work off the runtime's own threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    task::spawn_blocking(work).await.map_err(panicked)
}

/// Runs a pass over `bytes` of payload: here if it is short, since a change of thread costs more.
/// A pass `on_device` waits for a kernel.
pub(crate) async fn pass_over<T: Send + 'static>(
    bytes: u64,
    on_device: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    if bytes <= CALL_BYTES as u64 && !on_device { Ok(work()) } else { blocking(work).await }
}

fn panicked(error: JoinError) -> Error {
    Error::new(ErrorKind::Internal, error.to_string())
}
