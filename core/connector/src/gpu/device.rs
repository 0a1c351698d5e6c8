//! The streams and threads of one device. They last as long as the process: to free anything on a
//! device is to wait for all of it.

use std::{
    collections::BTreeMap,
    process,
    sync::{Arc, OnceLock, mpsc},
    thread,
};

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_cuda::{CopyStream, Device, Direction, Event};
use kvrack_lock::Mutex;
use kvrack_manager::service::Staging;
use tokio::task::spawn_blocking;

use super::{error::failed, staging};

/// For each direction. One copies while the other queues its next copy.
pub(super) const STREAMS: usize = 2;

#[derive(derive_more::Debug)]
#[debug("{device:?}")]
pub(super) struct Gpu {
    pub(super) device: Device,
    stores: mpsc::Sender<Arc<Job>>,
    loads: mpsc::Sender<Arc<Job>>,
    /// Loads share a read only if they have the very same `Arc`.
    staging: OnceLock<Option<Arc<dyn Staging>>>,
}

impl Gpu {
    /// The first call for a device compiles the kernels for it.
    pub(super) fn get(ordinal: u32) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<u32, &Gpu>> = Mutex::new(BTreeMap::new());
        check_process()?;
        let mut gpus = GPUS.lock();
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu);
        }
        let device = Device::open(ordinal).map_err(failed(ordinal))?;
        let mut streams = CopyStream::several(&device, 2 * STREAMS).map_err(failed(ordinal))?;
        let stores = start("kvrack-gpu-save", streams.split_off(STREAMS))?;
        let loads = start("kvrack-gpu-load", streams)?;
        let gpu = Box::new(Self { device, stores, loads, staging: OnceLock::new() });
        Ok(gpus.entry(ordinal).or_insert(Box::leak(gpu)))
    }

    pub(super) fn submit(&self, direction: Direction, job: Arc<Job>) -> Result<()> {
        let queue = if direction == Direction::Gather { &self.stores } else { &self.loads };
        queue.send(job).map_err(|_| thread_lost())
    }

    /// It is made on first use. A device that has no room for it is not asked again.
    pub(super) async fn staging(&'static self) -> Option<Arc<dyn Staging>> {
        let make = || {
            let arena = staging::Arena::new(&self.device).map_err(failed(self.device.ordinal()));
            let arena = arena.inspect_err(|it| tracing::warn!("chunks go through the pool: {it}"));
            Some(Arc::new(&*Box::leak(Box::new(arena.ok()?))) as Arc<dyn Staging>)
        };
        match self.staging.get() {
            Some(staging) => staging.clone(),
            None => spawn_blocking(move || self.staging.get_or_init(make)).await.ok()?.clone(),
        }
    }
}

/// A forked child has none of the threads, and would wait for them for ever.
pub(super) fn check_process() -> Result<()> {
    static OWNER: OnceLock<u32> = OnceLock::new();
    if *OWNER.get_or_init(process::id) == process::id() {
        return Ok(());
    }
    let message = "CUDA does not survive a fork, so start workers with spawn";
    Err(Error::new(ErrorKind::Unsupported, message))
}

pub(super) fn thread_lost() -> Error {
    Error::new(ErrorKind::Internal, "a thread that copies for the GPU has panicked")
}

/// A thread for each stream, and their one queue.
fn start(name: &str, streams: Vec<CopyStream>) -> Result<mpsc::Sender<Arc<Job>>> {
    let (sender, jobs) = mpsc::channel::<Arc<Job>>();
    let jobs = Arc::new(Mutex::new(jobs));
    for mut stream in streams {
        let jobs = jobs.clone();
        let next = move || jobs.lock().recv();
        let work = move || {
            while let Ok(job) = next() {
                job.run(&mut stream);
            }
        };
        let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
        spawned.map_err(|error| Error::from(error).context("starting the threads that copy"))?;
    }
    Ok(sender)
}

pub(super) type Work = Box<dyn FnOnce(kvrack_cuda::Result<&mut CopyStream>) + Send>;

/// A copy, as a thread of the device sees it.
pub(super) struct Job {
    /// The engine's work that comes first.
    pub(super) after: Vec<Arc<Event>>,
    /// Whoever takes it out first decides whether the copy ever starts.
    pub(super) work: Mutex<Option<Work>>,
}

impl Job {
    pub(super) fn run(&self, stream: &mut CopyStream) {
        if self.work.lock().is_none() {
            return;
        }
        let waited = self.after.iter().try_for_each(|event| event.wait());
        if let Some(work) = self.take() {
            work(waited.map(|()| stream));
        }
    }

    pub(super) fn take(&self) -> Option<Work> {
        self.work.lock().take()
    }
}
