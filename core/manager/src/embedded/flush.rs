//! Waits for what was stored to be written, and closes the tiers after the last such wait.

use std::sync::Arc;

use futures_util::future::join_all;
use kvrack_backend::{Error, ErrorKind, Key, Result};
use kvrack_collections::KeyMap;
use kvrack_index::TierSet;
use tokio::{sync::oneshot, time::timeout};

use crate::{
    credit_file,
    hub::Hub,
    io::most_useful_first,
    io::save_policies,
    state::State,
    tier::{Tier, blocking},
};

pub(super) fn flush<'a>(
    hub: &'a Hub,
    state: &mut State,
) -> impl Future<Output = Result<()>> + use<'a> {
    // Taken now, so that two flushes at once both hear of a loss, and a chunk that is dropped as it
    // is stored later is left to a later flush.
    let counters = state.traffic.iter().map(|traffic| &traffic.counters);
    let before: Vec<_> = counters
        .map(|it| (it.reported_losses, it.totals.dropped_writes - it.cancelled_debts))
        .collect();
    let (flushes, mut outcome) =
        (hub.queue_flushes(state, hub.all_tiers(), true), state.check_open());
    async move {
        for (number, result) in flushes.await {
            let (mut state, (reported, dropped)) = (hub.state.lock(), before[number]);
            let (tier, counters) = (&hub.tiers[number], &mut state.traffic[number].counters);
            let losses = dropped + counters.cancelled_debts + counters.totals.failed_writes;
            counters.reported_losses = counters.reported_losses.max(losses);
            let why = counters.totals.last_error.as_deref().unwrap_or("it had no room for them");
            let complete = match losses - reported {
                0 => Ok(()),
                lost => {
                    Err(Error::new(ErrorKind::Io, format!("{lost} chunks were not written: {why}")))
                }
            };
            if tier.is_persistent() {
                outcome = outcome.and(result.and(complete).map_err(|error| tier.blame(error)));
            }
        }
        outcome
    }
}

/// `listeners` resolve as each ends.
pub(super) async fn close(hub: Arc<Hub>, listeners: Vec<oneshot::Receiver<()>>) -> Result<()> {
    for from in hub.tiers_where(Tier::is_ram).iter() {
        let below = hub.state.lock().demotion_chain(from).iter().last();
        let Some(to) =
            below.filter(|to| hub.tiers[*to].is_persistent() || hub.tiers[*to].is_shared())
        else {
            continue;
        };
        let Tier { name, timeout: limit, .. } = &hub.tiers[to];
        if timeout(*limit, demote_all(&hub, from, to)).await.is_err() {
            tracing::warn!(
                "tier {name:?} did not get all that RAM held within {limit:?}; raise its timeout to keep more"
            );
        }
    }
    let flushed = {
        let mut state = hub.state.lock();
        let flushed = flush(&hub, &mut state);
        hub.begin_closing(&mut state);
        flushed
    };
    let flushed = flushed.await;
    leave_to_next_start(&hub).await;
    let outcome = flushed.and(close_backends(&hub.tiers).await);
    hub.state.lock().events.close();
    let _ = timeout(hub.longest_timeout(), join_all(listeners)).await;
    outcome
}

/// Leaves to the next start what the policies have learnt, and what the write budgets have not spent.
pub(super) async fn leave_to_next_start(hub: &Hub) {
    save_policies(hub).await;
    let credits = {
        let state = &mut *hub.state.lock();
        state.budgets.close(&state.index)
    };
    for (file, bytes) in credits {
        let _ = blocking(move || credit_file::leave(&file, bytes)).await;
    }
}

/// Gives a tier that writes on eviction what only RAM has. The latest prompts go first, each from
/// its head, so that any cut leaves prefixes.
async fn demote_all(hub: &Hub, from: usize, to: usize) -> Option<()> {
    let mut cached = KeyMap::default();
    for meta in hub.walk(|state, id| state.cached_in(from, id).map(|it| it.meta.clone())).flatten()
    {
        cached.insert(*meta.key.as_bytes(), meta);
    }
    let footprint = hub.tiers[to].info.footprint;
    let mut room = hub.tiers[to].capacity().saturating_sub(footprint.fixed);
    let ordered =
        most_useful_first(&cached, |meta| meta).into_iter().filter_map(|id| cached.at(id));
    for (key, meta) in ordered.filter(|(_, meta)| hub.tiers[to].fits(meta.len)) {
        room = room.checked_sub(footprint.of(meta.len))?;
        loop {
            let progress = hub.progress.notified();
            {
                let (mut state, key) = (hub.state.lock(), Key::new(*key));
                if !state.writable().contains(to) {
                    return None;
                } else if state.open_for(&key, meta.len).contains(to) {
                    let chunk =
                        state.index.entries().find(&key).and_then(|id| state.cached_in(from, id));
                    chunk.inspect(|chunk| state.put(chunk, TierSet::only(to), hub.all_tiers()));
                    break;
                }
            }
            progress.await;
        }
    }
    Some(())
}

/// Closes all of them, and gives the first error.
pub(crate) async fn close_backends(tiers: &[Tier]) -> Result<()> {
    let mut outcome = Ok(());
    for tier in tiers {
        let closed = tier.call(|backend| async move { backend.close().await }).await;
        outcome = outcome.and(closed.result.map_err(|error| tier.blame(error)));
    }
    outcome
}
