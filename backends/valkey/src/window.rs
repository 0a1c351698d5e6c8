//! A bound on the bytes in flight.

use kvrack_backend::Result;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout_at},
};

use crate::{errors, format::MAX_PIECE};

/// Bounds the payload that is in commands, or in replies. The client holds up to two copies of it.
pub(crate) struct Window(Semaphore);

impl Window {
    pub(crate) fn new() -> Self {
        Self(Semaphore::new(4 * MAX_PIECE))
    }

    pub(crate) async fn admit(&self, len: usize, deadline: Instant) -> Result<SemaphorePermit<'_>> {
        let permit = timeout_at(deadline, self.0.acquire_many(len.min(MAX_PIECE) as u32)).await;
        permit.ok().and_then(Result::ok).ok_or_else(errors::timed_out)
    }
}
