//! An open store, as everything that was made from it shares it.

use std::sync::Arc;

use kvrack::{Connector, Manager};
use kvrack_lock::Mutex;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use crate::{
    error::{ClosedError, OrRaise},
    process::{Local, Process},
};

/// A few threads fill the memory bus.
const MAX_COPY_THREADS: usize = 4;

#[derive(Clone)]
pub(crate) struct Handle(Arc<Local<Mutex<Option<Open>>>>);

struct Open {
    manager: Manager,
    /// It has threads, so it is made by the first paged transfer.
    connector: Option<Connector>,
    keeper: oneshot::Sender<()>,
}

impl Handle {
    pub(crate) fn new(process: &'static Process, manager: Manager) -> Self {
        let open = Open { keeper: process.close_later(manager.clone()), manager, connector: None };
        Self(Arc::new(Local::new(process, Mutex::new(Some(open)))))
    }

    /// An error after a close or a fork. The manager is closed when the last clone of this
    /// drops, so keep one beside it.
    pub(crate) fn manager(&self) -> PyResult<Manager> {
        self.0.get()?.lock().as_ref().map(|open| open.manager.clone()).ok_or_else(closed)
    }

    pub(crate) fn connector(&self) -> PyResult<Connector> {
        let mut open = self.0.get()?.lock();
        let open = open.as_mut().ok_or_else(closed)?;
        if let Some(connector) = &open.connector {
            return Ok(connector.clone());
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let made = Connector::new(open.manager.clone(), cores.min(MAX_COPY_THREADS)).or_raise()?;
        Ok(open.connector.insert(made).clone())
    }

    pub(crate) fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(open) = self.0.get().ok().and_then(|open| open.lock().take()) else {
            return Ok(());
        };
        self.process().wait(py, async move {
            let closed = open.manager.close().await;
            let _ = open.keeper.send(());
            drop((open.manager, open.connector));
            closed
        })
    }

    pub(crate) fn process(&self) -> &'static Process {
        self.0.process()
    }
}

fn closed() -> PyErr {
    ClosedError::new_err("the store is closed; open or connect again")
}

/// A store that is kept open for as long as this lives, and a value that uses it.
pub(crate) struct WithStore<T> {
    value: Local<Mutex<T>>,
    _store: Handle,
}

impl<T: Send> WithStore<T> {
    pub(crate) fn new(store: &Handle, value: T) -> Self {
        let value = Local::new(store.process(), value.into());
        Self { value, _store: store.clone() }
    }

    /// For work of microseconds. It keeps the GIL, which could take milliseconds to get back.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> PyResult<R> {
        let _context = self.value.process().runtime.enter();
        Ok(work(&mut self.value.get()?.lock()))
    }

    /// For work that may wait or take long.
    pub(crate) fn detached<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> R + Send,
    ) -> PyResult<R> {
        py.detach(|| self.with(work))
    }
}
