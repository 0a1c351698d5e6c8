//! Lets go of the tiers for the manager that replaces this one: first the stores, and then RAM.

use std::{slice, time::Duration};

use futures_util::future::join_all;
use kvrack_backend::{Error, ErrorKind, Result};
use kvrack_index::TierSet;
use tokio::{sync::oneshot, time::timeout};

use super::flush::{close_backends, leave_to_next_start};
use crate::{hub::Hub, io::save_policies, state::closed, tier::blocking};

/// How long the stores stay open for the leases on chunks that RAM lacks.
const LEASE_GRACE: Duration = Duration::from_secs(5);

/// Writes what is queued, and closes every tier but RAM. What is stored from now on is owed to them,
/// and the next manager pays those debts.
pub(super) async fn close_stores(hub: &Hub) {
    let stores = {
        let mut state = hub.state.lock();
        let stores = state.all() - state.ram() - state.released;
        state.draining = state.all() - state.ram();
        stores
    };
    if stores.is_empty() {
        return save_policies(hub).await;
    }
    let _ = tokio::join!(hub.settle(stores), timeout(LEASE_GRACE, leases_need_only_ram(hub)));
    {
        let mut state = hub.state.lock();
        state.released = state.draining;
        state.follow_health();
        stores.iter().for_each(|tier| state.traffic[tier].fail_flushes(&closed()));
    }
    hub.progress.notify_waiters();
    leave_to_next_start(hub).await;
    // Other hosts can read RAM for as long as the peers are open.
    let peers = stores.filter(|tier| hub.tiers[tier].is_peers);
    for tiers in [stores - peers, peers] {
        close_each(hub, tiers).await;
    }
}

async fn leases_need_only_ram(hub: &Hub) {
    loop {
        let released = hub.released.notified();
        {
            let state = hub.state.lock();
            let entries = state.index.entries();
            let ranks = state.index.all_leased().flat_map(|chunk| entries.ranks(chunk));
            let mut holders = ranks.map(|rank| rank.holders() & state.readable());
            if holders.all(|tiers| tiers.is_empty() || tiers.meets(state.ram())) {
                return;
            }
        }
        released.await;
    }
}

/// A call that has missed its deadline still reads or fills its buffers when it goes on.
pub(super) fn check_quiet(hub: &Hub) -> Result<()> {
    let state = hub.state.lock();
    let is_busy = |tier: &usize| {
        state.traffic[*tier].queue.bytes() > 0 || state.traffic[*tier].reads.bytes > 0
    };
    let Some(tier) = state.released.iter().find(is_busy) else { return Ok(()) };
    let message = "it has calls that have not ended; try again when it works, or restart";
    Err(hub.tiers[tier].blame(Error::new(ErrorKind::Timeout, message)))
}

/// `listeners` resolve as each ends.
pub(super) async fn retire(hub: &Hub, listeners: Vec<oneshot::Receiver<()>>) {
    hub.begin_closing(&mut hub.state.lock());
    // Until RAM lets go of its buffers, the next manager frees no memory by evicting them.
    for tier in hub.tiers.iter().filter(|tier| tier.is_ram()) {
        let (backend, runtime) = (tier.backend.clone(), hub.runtime.clone());
        let _ = blocking(move || runtime.block_on(backend.close())).await;
    }
    hub.state.lock().events.close();
    let _ = timeout(hub.longest_timeout(), join_all(listeners)).await;
}

/// A tier that fails to close may keep its lock, and then the next manager says so.
async fn close_each(hub: &Hub, tiers: TierSet) {
    let close = |tier: usize| close_backends(slice::from_ref(&hub.tiers[tier]));
    for error in join_all(tiers.iter().map(close)).await.into_iter().filter_map(Result::err) {
        tracing::warn!("{error}");
    }
}
