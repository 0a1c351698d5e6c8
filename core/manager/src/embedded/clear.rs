//! Drops chunks for good: on this host, and on request in the stores that it shares.

use std::sync::Arc;

use kvrack_backend::{Error, ErrorKind, Reason, Result};
use kvrack_chunk::{Owner, Target, shared_filter};

use crate::{
    hub::Hub,
    params::Scope,
    tier::{self, blocking, within},
};

/// How far the index may run ahead of the backends, since each queued removal takes memory.
const BATCHES_AHEAD: u32 = 256;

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
    if shared && !hub.state.lock().is_closed {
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
    let clearing = Clearing::begin(hub, target)?;
    let removals = hub.walk(|state, id| {
        let entries = state.index.entries();
        let holders = target.takes(entries.owner(id.chunk)?).then(|| entries.rank(id).holders())?;
        holders.iter().for_each(|tier| state.remove(tier, id, Reason::Cleared));
        Some(())
    });
    for (number, _) in (1..).zip(removals) {
        tokio::task::yield_now().await;
        if number % BATCHES_AHEAD == 0 {
            hub.settle(hub.all_tiers()).await;
        }
    }
    {
        let mut state = hub.state.lock();
        state.check_open()?;
        let stamp = state.stamps.next();
        state.marks.add(target, stamp);
    }
    drop(clearing);
    let saved = within(hub.longest_timeout(), save_marks(hub.clone())).await.result;
    hub.settle(hub.all_tiers()).await;
    saved.map_err(|error| error.context("recording the clear in state_dir"))
}

/// While it lives, no chunk of its target enters a tier or is loaded. So the index can be walked in
/// batches. The mark cannot come first, or a load could give a cleared chunk a new stamp.
struct Clearing<'a>(&'a Hub, Target);

impl<'a> Clearing<'a> {
    fn begin(hub: &'a Hub, target: Target) -> Result<Self> {
        let mut state = hub.state.lock();
        state.check_open()?;
        state.marks.under_way.push(target);
        Ok(Self(hub, target))
    }
}

impl Drop for Clearing<'_> {
    fn drop(&mut self) {
        let under_way = &mut self.0.state.lock().marks.under_way;
        under_way.iter().position(|it| *it == self.1).map(|at| under_way.swap_remove(at));
    }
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
        let queue = &state.traffic[tier].queue;
        queue.has_stuck_keys() || (!state.writable().contains(tier) && queue.bytes() > 0)
    };
    tier::purge(&hub.tiers[tier], shared_filter(target)).await?;
    match is_writing {
        true => Err(Error::new(
            ErrorKind::Timeout,
            "a late write may yet bring a record back; clear again",
        )),
        false => Ok(()),
    }
}
