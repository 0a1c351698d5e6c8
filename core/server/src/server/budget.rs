//! Caps the pool memory that one client holds.
//!
//! Grants ahead of need stop well below the cap. So whatever a client's idle transfers have
//! fetched, there is room left for the one that it waits on.

use std::{sync::Arc, time::Duration};

use kvrack_backend::ALIGNMENT;
use kvrack_lock::Mutex;
use kvrack_memory::Pool;
use tokio::{sync::Notify, time::timeout};

/// However large chunks are, a client can copy from one into another.
const LEAST_GRANTS: u64 = 2;

/// They follow the pool's capacity.
#[derive(Clone)]
pub(super) struct Limits {
    pub(super) pool: Pool,
    pub(super) staging: u64,
}

impl Limits {
    pub(super) fn cap(&self) -> u64 {
        self.pool.capacity() / 4
    }

    /// Slots ahead of need must fit the staging area, or they would push cached chunks out.
    fn ahead(&self) -> u64 {
        self.cap().min(self.staging) / 2
    }
}

pub(super) struct Budget {
    limits: Limits,
    held: Mutex<Held>,
    freed: Notify,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Held {
    pub(super) grants: u64,
    pub(super) bytes: u64,
    pub(super) refusals: u64,
    /// How many grants have ended. While it stays the same, the client is stalled.
    pub(super) ended: u64,
}

/// One grant's share of a budget.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    pub(super) fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, held: Mutex::default(), freed: Notify::new() })
    }

    pub(super) fn held(&self) -> Held {
        *self.held.lock()
    }

    /// Room for a grant that the client waits for. The last one may reach over the cap.
    pub(super) async fn charge(self: &Arc<Self>, len: usize, wait: Duration) -> Option<Charge> {
        let attempts = async {
            loop {
                let freed = self.freed.notified();
                match self.try_charge(len) {
                    Some(charge) => return charge,
                    None => freed.await,
                }
            }
        };
        timeout(wait, attempts).await.ok()
    }

    /// As [`charge`](Self::charge), with no wait.
    pub(super) fn try_charge(self: &Arc<Self>, len: usize) -> Option<Charge> {
        self.charge_if(len, |held, _| held.grants < LEAST_GRANTS || held.bytes < self.limits.cap())
    }

    /// As [`charge`](Self::charge), for a transfer that ends if there is no room.
    pub(super) async fn charge_or_refuse(
        self: &Arc<Self>,
        len: usize,
        wait: Duration,
    ) -> Option<Charge> {
        let charge = self.charge(len, wait).await;
        self.held.lock().refusals += u64::from(charge.is_none());
        charge
    }

    /// Room for a grant that the client does not need yet.
    pub(super) fn charge_ahead(self: &Arc<Self>, len: usize) -> Option<Charge> {
        self.charge_if(len, |held, bytes| held.bytes + bytes <= self.limits.ahead())
    }

    /// Room for a grant that the client has already.
    pub(super) fn charge_anyway(self: &Arc<Self>, len: usize) -> Charge {
        self.book(&mut self.held.lock(), len.next_multiple_of(ALIGNMENT) as u64)
    }

    fn charge_if(
        self: &Arc<Self>,
        len: usize,
        fits: impl Fn(&Held, u64) -> bool,
    ) -> Option<Charge> {
        let (mut held, bytes) = (self.held.lock(), len.next_multiple_of(ALIGNMENT) as u64);
        fits(&held, bytes).then(|| self.book(&mut held, bytes))
    }

    fn book(self: &Arc<Self>, held: &mut Held, bytes: u64) -> Charge {
        held.grants += 1;
        held.bytes += bytes;
        Charge { budget: self.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut held = self.budget.held.lock();
        held.grants -= 1;
        held.ended += 1;
        held.bytes -= self.bytes;
        drop(held);
        self.budget.freed.notify_waiters();
    }
}
