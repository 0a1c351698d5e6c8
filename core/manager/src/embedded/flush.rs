//! Waits for what was stored to be written, and closes the tiers after the last such wait.

use std::sync::Arc;

use kvrack_backend::{Error, ErrorKind, Result, Storage};

use super::hand_down;
use crate::{
    hub::{Hub, closed},
    state::State,
    tier::Tier,
};

pub(super) fn flush<'a>(
    hub: &'a Hub,
    state: &mut State,
) -> impl Future<Output = Result<()>> + use<'a> {
    // Taken now, so that two flushes at once both hear of a loss, and a later drop is left to a
    // later flush.
    let before: Vec<_> =
        state.lanes.iter().map(|lane| (lane.reported_losses, lane.totals.dropped_writes)).collect();
    let (flushes, was_closed) = (hub.queue_flushes(state, hub.all_tiers()), state.closed);
    async move {
        let mut outcome = if was_closed { Err(closed()) } else { Ok(()) };
        for (number, result) in flushes.await {
            let (tier, lane) = (&hub.tiers[number], &mut hub.state.lock().lanes[number]);
            let (reported, dropped) = before[number];
            let losses = dropped + lane.totals.failed_writes;
            lane.reported_losses = lane.reported_losses.max(losses);
            let complete = match losses - reported {
                0 => Ok(()),
                lost => {
                    let why =
                        lane.totals.last_error.as_deref().unwrap_or("it had no room for them");
                    Err(Error::new(ErrorKind::Io, format!("{lost} chunks were not written: {why}")))
                }
            };
            if tier.info.storage == Storage::Persistent {
                outcome = outcome.and(result.and(complete).map_err(|error| tier.blame(error)));
            }
        }
        outcome
    }
}

pub(super) async fn close(hub: Arc<Hub>) -> Result<()> {
    hand_down::before_closing(&hub).await;
    let flushed = {
        let mut state = hub.state.lock();
        let flushed = flush(&hub, &mut state);
        hub.begin_closing(&mut state);
        flushed
    };
    let outcome = flushed.await.and(close_backends(&hub.tiers).await);
    let listeners = hub.state.lock().events.close();
    let _ = tokio::time::timeout(hub.patience(), listeners).await;
    outcome
}

/// Closes all of them, and gives the first error.
pub(crate) async fn close_backends(tiers: &[Tier]) -> Result<()> {
    let close = async |tier: &Tier| {
        let closed = tier.call(|backend| async move { backend.close().await }).await;
        closed.result.map_err(|error| tier.blame(error))
    };
    let mut outcome = Ok(());
    for tier in tiers {
        outcome = outcome.and(close(tier).await);
    }
    outcome
}
