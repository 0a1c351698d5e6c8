//! Remembers which servers have taken chunks since the last flush.
//!
//! A new server knows nothing of what the last one lost, so its flush alone would vouch for that.

use std::collections::BTreeMap;

use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_lock::Mutex;

/// For each server's epoch, a number that changes with every store there.
#[derive(Default)]
pub(super) struct Unflushed(Mutex<BTreeMap<u64, u64>>);

impl Unflushed {
    pub(super) fn note(&self, epoch: u64) {
        *self.0.lock().entry(epoch).or_default() += 1;
    }

    /// Runs the `flush` of the server of `epoch`, and fails if an earlier one had chunks left.
    pub(super) async fn settle(
        &self,
        epoch: u64,
        flush: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let before = self.0.lock().clone();
        flush.await?;
        self.0.lock().retain(|epoch, stores| before.get(epoch) != Some(stores));
        if before.keys().all(|taker| *taker == epoch) {
            return Ok(());
        }
        let message = "the server has restarted, so chunks since the last flush may be lost; \
                       store them again";
        Err(Error::new(ErrorKind::Io, message))
    }
}
