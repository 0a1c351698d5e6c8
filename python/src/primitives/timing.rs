//! `TTLLock` and `PeriodicEventNotifier`.
#![allow(unsafe_code)]

use std::{
    os::fd::{BorrowedFd, RawFd},
    time::Duration,
};

use kvrack::primitives;
use pyo3::prelude::*;

use crate::error::{InputError, OrRaise};

/// A thread-safe count with an expiry. It has no owner: a late `unlock` can release a newer holder.
#[pyclass(frozen, name = "TTLLock", module = "kvrack.native_storage_ops")]
pub(super) struct TtlLock(primitives::TtlLock);

#[pymethods]
impl TtlLock {
    #[new]
    #[pyo3(signature = (ttl_second = 300.0))]
    fn new(ttl_second: f64) -> PyResult<Self> {
        let ttl = Duration::try_from_secs_f64(ttl_second).map_err(|_| {
            InputError::new_err(format!("ttl_second is {ttl_second}; give 0 or more seconds"))
        })?;
        Ok(Self(primitives::TtlLock::new(ttl)))
    }

    /// Adds one and renews the expiry, or starts again at 1 if that has passed.
    fn lock(&self) {
        self.0.lock();
    }

    /// Subtracts one, but not below 0.
    fn unlock(&self) {
        self.0.unlock();
    }

    fn is_locked(&self) -> bool {
        self.0.is_locked()
    }

    fn reset(&self) {
        self.0.reset();
    }
}

/// The process's one thread that signals descriptors at an interval.
#[pyclass(frozen, module = "kvrack.native_storage_ops")]
pub(super) struct PeriodicEventNotifier(primitives::PeriodicEventNotifier);

#[pymethods]
impl PeriodicEventNotifier {
    /// Starts it, unless it runs already.
    #[staticmethod]
    fn create(interval_ms: i64, use_eventfd: bool) -> PyResult<()> {
        let created = primitives::PeriodicEventNotifier::create(interval(interval_ms), use_eventfd);
        created.map(drop).map_err(kvrack::Error::from).or_raise()
    }

    #[staticmethod]
    fn get() -> Option<Self> {
        primitives::PeriodicEventNotifier::get().map(Self)
    }

    /// Stops it, if it runs, and waits for its thread.
    #[staticmethod]
    fn shutdown(py: Python<'_>) {
        py.detach(primitives::PeriodicEventNotifier::shutdown);
    }

    /// Signals `fd` from now on. One that is not open is ignored.
    fn register_fd(&self, fd: RawFd) -> PyResult<()> {
        const EBADF: i32 = 9;
        if fd < 0 {
            return Ok(());
        }
        // SAFETY: it is only duplicated, which fails cleanly for a number that is not open.
        match self.0.register_fd(unsafe { BorrowedFd::borrow_raw(fd) }) {
            Err(error) if error.raw_os_error() == Some(EBADF) => Ok(()),
            result => result.map_err(kvrack::Error::from).or_raise(),
        }
    }

    /// No write to `fd` follows this.
    fn unregister_fd(&self, fd: RawFd) {
        self.0.unregister_fd(fd);
    }

    fn set_interval_ms(&self, interval_ms: i64) {
        self.0.set_interval(interval(interval_ms));
    }
}

fn interval(milliseconds: i64) -> Duration {
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}
