//! `kvrack.Store`, and the ways to get one.

use std::{path::PathBuf, sync::Arc};

use kvrack::Manager;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use crate::{
    error::ClosedError,
    process::{Local, Process},
};

/// Opens the tiers of a config, and returns once they have recovered what they hold.
#[pyfunction]
pub(crate) fn open(py: Python<'_>, config: PathBuf) -> PyResult<Store> {
    let process = Process::current(py)?;
    Ok(Store::new(process, process.wait(py, kvrack::open(config))?))
}

/// A cache of chunks over some tiers, in this process or in a server.
#[pyclass(frozen, module = "kvrack")]
#[derive(Clone)]
pub(crate) struct Store(Arc<Local<Mutex<Option<Open>>>>);

struct Open {
    manager: Manager,
    _keeper: oneshot::Sender<()>,
}

impl Store {
    pub(crate) fn new(process: &'static Process, manager: Manager) -> Self {
        let open = Open { _keeper: process.close_later(manager.clone()), manager };
        Self(Arc::new(Local::new(process, Mutex::new(Some(open)))))
    }

    /// An error after a close or a fork. The manager is closed when the last clone of the store
    /// drops, so keep one beside it.
    pub(crate) fn manager(&self) -> PyResult<Manager> {
        let manager = self.0.get()?.lock().as_ref().map(|open| open.manager.clone());
        manager.ok_or_else(|| ClosedError::new_err("the store is closed; open or connect again"))
    }

    pub(crate) fn process(&self) -> &'static Process {
        self.0.process()
    }
}
