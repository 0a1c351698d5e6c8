//! The exported factory, and each backend that it has opened, with its runtime and its calls in flight.

use std::{
    sync::{Arc, OnceLock},
    thread,
};

use kvrack_abi::{self as abi, Host};
use kvrack_backend::{Backend, Error, Factory, Info, Result, Settings};
use tokio::runtime::{Builder, Runtime};

use crate::{
    request::Request,
    task::{Tasks, Threads, catch},
    ticket::Ticket,
};

/// Backends wait more than they compute, and a host may have hundreds of cores and many tiers.
const MAX_WORKERS: usize = 8;

pub(crate) struct Export {
    pub(crate) factory: &'static dyn Factory,
    pub(crate) threads: Threads,
    pub(crate) table: abi::Plugin,
}

/// Every plugin has its own copy of this crate, and so of this.
pub(crate) static EXPORT: OnceLock<Export> = OnceLock::new();

pub(crate) fn exported() -> Result<&'static Export> {
    EXPORT.get().ok_or_else(|| Error::input("the plugin's entry function has not been called"))
}

pub(crate) struct Instance {
    pub(crate) host: &'static Host,
    backend: Arc<dyn Backend>,
    pub(crate) tasks: Arc<Tasks>,
    /// One for each instance, so that a stalled tier stalls no other.
    runtime: Runtime,
}

impl Instance {
    /// Blocks until the backend is open.
    pub(crate) fn open(
        factory: &dyn Factory,
        settings: &Settings,
        host: &'static Host,
    ) -> Result<Self> {
        let workers = thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
        let runtime = Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name("kvrack-plugin")
            .enable_all()
            .build()
            .map_err(|error| Error::from(error).context("starting the plugin's threads"))?;
        match catch(|| runtime.block_on(factory.open(settings))).flatten() {
            Ok(backend) => {
                let tasks = Tasks::new(runtime.handle().clone());
                Ok(Self { host, backend, tasks, runtime })
            }
            Err(error) => {
                runtime.shutdown_background();
                Err(error)
            }
        }
    }

    /// Makes a call that does not wait.
    pub(crate) fn ask<T>(&self, call: impl FnOnce(&dyn Backend) -> T) -> T {
        let _context = self.runtime.enter();
        call(&*self.backend)
    }

    pub(crate) fn info(&self) -> Info {
        self.ask(|backend| backend.info())
    }

    /// Makes a call on this thread, and blocks until it has ended.
    pub(crate) fn wait_for<'a, F: Future>(
        &'a self,
        call: impl FnOnce(&'a dyn Backend) -> F,
    ) -> F::Output {
        self.runtime.block_on(call(&*self.backend))
    }

    pub(crate) fn submit(&self, request: Request, ticket: Arc<Ticket>) {
        self.tasks.start(Box::pin(request.run(self.backend.clone())), ticket);
    }

    /// Drops the backend, and stops its tasks without waiting for one that is stuck.
    pub(crate) fn release(self) {
        let Self { backend, runtime, .. } = self;
        drop(catch(|| {
            let _context = runtime.enter();
            drop(backend);
        }));
        runtime.shutdown_background();
    }
}
