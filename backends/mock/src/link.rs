//! A throughput that concurrent calls share.

use std::time::Duration;

use kvrack_lock::Mutex;
use tokio::time::{Instant, sleep_until};

/// Carries one transfer at a time, in the order that they came.
pub(crate) struct Link {
    bytes_a_second: f64,
    free_at: Mutex<Instant>,
}

impl Link {
    pub(crate) fn new(bytes_a_second: u64) -> Self {
        Self { bytes_a_second: bytes_a_second as f64, free_at: Mutex::new(Instant::now()) }
    }

    /// Returns when `bytes` have crossed.
    pub(crate) async fn carry(&self, bytes: usize) {
        let done = {
            let mut free_at = self.free_at.lock();
            let takes = Duration::from_secs_f64(bytes as f64 / self.bytes_a_second);
            *free_at = Instant::now().max(*free_at) + takes;
            *free_at
        };
        sleep_until(done).await;
    }
}
