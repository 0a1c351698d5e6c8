//! Drops chunks for good: on this host, and on request in the stores that it shares.

use std::sync::Arc;

use kvrack_backend::{Error, ErrorKind, Result};

use crate::{
    Scope,
    chunk::Target,
    hub::Hub,
    identity::{Owner, shared_filter},
    state::STRIDE,
    tier::{blocking, within},
};

pub(super) async fn clear(hub: &Arc<Hub>, scope: &Scope, shared: bool) -> Result<()> {
    let target = match scope {
        Scope::All => Target::All,
        Scope::Model(model) => Target::Model(Owner::model_id(model.as_bytes())),
        Scope::Tenant(salt) => Target::Tenant(Owner::tenant_id(salt)),
    };
    match scope {
        Scope::All => tracing::info!(shared, "clearing all chunks"),
        Scope::Model(model) => tracing::info!(shared, model, "clearing a model's chunks"),
        Scope::Tenant(_) => tracing::info!(shared, "clearing a tenant's chunks"),
    }
    let mut outcome = clear_here(hub, target).await;
    if shared && !hub.state.lock().closed {
        // Loads may fetch records while they are being removed, and copy them to faster tiers. So the
        // slowest goes first, and a clear here follows each.
        let writable = |tier: &usize| hub.tiers[*tier].is_shared() && !hub.tiers[*tier].read_only;
        for tier in (0..hub.tiers.len()).rev().filter(writable) {
            let purged =
                purge(hub, tier, target).await.map_err(|error| hub.tiers[tier].blame(error));
            outcome = outcome.and(purged).and(clear_here(hub, target).await);
        }
    }
    outcome
}

async fn clear_here(hub: &Arc<Hub>, target: Target) -> Result<()> {
    thin_out(hub, target).await?;
    hub.state.lock().clear(target)?;
    let saved = within(hub.patience(), save_marks(hub.clone())).await.result;
    hub.settle(hub.all_tiers()).await;
    saved.map_err(|error| error.context("recording the clear in state_dir"))
}

/// Takes chunks out a stride at a time, and leaves just one for the hold of the lock in which the
/// clear takes effect. It cannot follow the mark, or a load could give a cleared chunk a new stamp.
async fn thin_out(hub: &Hub, target: Target) -> Result<()> {
    let (stride, end) = (STRIDE as u32, hub.state.lock().index.end());
    for first in (stride..end).step_by(STRIDE) {
        hub.state.lock().discard_among(target, first..first + stride)?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

async fn save_marks(hub: Arc<Hub>) -> Result<()> {
    let files = hub.mark_files.lock().await;
    let (marks, paths) = (hub.state.lock().marks.clone(), files.clone());
    blocking(move || marks.save(&paths)).await?
}

async fn purge(hub: &Hub, tier: usize, target: Target) -> Result<()> {
    let is_writing = {
        let state = hub.state.lock();
        // Nothing has waited for the calls of a tier that is bypassed.
        let queue = &state.lanes[tier].queue;
        queue.has_stuck_keys() || (!state.ready.contains(tier) && queue.bytes() > 0)
    };
    hub.tiers[tier].purge(shared_filter(target)).await?;
    match is_writing {
        true => Err(Error::new(
            ErrorKind::Timeout,
            "a late write may yet bring a record back; clear again",
        )),
        false => Ok(()),
    }
}
