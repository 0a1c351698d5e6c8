//! Keeps a sequence's cached pages from eviction for as long as it lives.

use std::{sync::Arc, time::Duration};

use kvrack_lock::Mutex;
use kvrack_manager::{Chain, Lease, Manager, service::LEASE_TIME};
use tokio::{task::AbortHandle, time::sleep};

/// A renewal can be late by twice this, and still leave no gap.
const PERIOD: Duration = Duration::from_secs(LEASE_TIME.as_secs() / 3);

/// Its leases end as it drops. Those of a process that has stalled still end at their deadline.
pub(crate) struct Hold {
    _leases: Arc<Mutex<Vec<Lease>>>,
    renewal: AbortHandle,
}

impl Hold {
    /// Takes over from the `leases` that hold the chunks of `pages` now.
    pub(crate) fn new(manager: Manager, pages: Chain, leases: Vec<Lease>) -> Self {
        let leases = Arc::new(Mutex::new(leases));
        let held = Arc::downgrade(&leases);
        let renew = async move {
            loop {
                sleep(PERIOD).await;
                let lease = manager.claim(&pages, 0..pages.len()).await;
                let Some(held) = held.upgrade() else { return };
                *held.lock() = vec![lease];
            }
        };
        Self { _leases: leases, renewal: tokio::spawn(renew).abort_handle() }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.renewal.abort();
    }
}
