//! Keeps the records of chunks that are in use from expiring, whichever tier serves them.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    hub::Hub,
    state::{LeaseId, State},
};

/// Past this many, the memory of what was renewed is worth more than the calls that it saves.
const MAX_REMEMBERED: usize = 1 << 18;

/// Touches the chunks of a lease in the background, each about four times in a record's life.
pub(crate) fn renew(hub: &Arc<Hub>, state: &mut State, lease: LeaseId) {
    for (number, tier) in hub.tiers.iter().enumerate() {
        let is_open = !tier.read_only && state.ready.contains(number);
        let Some(expiry) = tier.info.expiry.filter(|_| is_open) else { continue };
        let (since, renewed) = &mut state.lanes[number].renewed;
        if since.is_none_or(|since| since.elapsed() > expiry / 4) || renewed.len() > MAX_REMEMBERED
        {
            (*since, *renewed) = (Some(Instant::now()), Default::default());
        }
        let mut keys = state.index.leased_keys(lease);
        keys.retain(|key| tier.is_shared() || state.index.holders(key).contains(number));
        keys.retain(|key| state.lanes[number].renewed.1.insert(*key));
        let names: Vec<_> = keys.into_iter().map(|key| state.record_key(number, key)).collect();
        for batch in names.chunks(tier.max_batch()).map(<[_]>::to_vec) {
            let (runtime, hub) = (&hub.runtime, hub.clone());
            runtime.spawn(async move {
                let touch = hub.tiers[number]
                    .batch(batch.len(), |backend| async move { Ok(backend.touch(batch).await) });
                let outcome = touch.await;
                hub.state.lock().judge(number, &outcome.result, outcome.overdue.is_some());
            });
        }
    }
}
