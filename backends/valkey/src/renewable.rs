//! A value that is made on first use, and again after a user has found it broken.

use std::sync::Arc;

use kvrack_backend::Result;
use kvrack_lock::Mutex;
use tokio::sync::OnceCell;

/// One try at making the value. All who wait for it share its outcome, so an outage costs one
/// connection attempt at a time, and not one for each caller.
pub(crate) type Attempt<T> = Arc<OnceCell<Result<T>>>;

pub(crate) struct Renewable<T>(Mutex<Attempt<T>>);

impl<T> Default for Renewable<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Renewable<T> {
    pub(crate) fn current(&self) -> Attempt<T> {
        self.0.lock().clone()
    }

    /// Starts afresh, unless another user of `broken` has done so.
    pub(crate) fn discard(&self, broken: &Attempt<T>) {
        let mut current = self.0.lock();
        if Arc::ptr_eq(&current, broken) {
            *current = Attempt::default();
        }
    }
}
