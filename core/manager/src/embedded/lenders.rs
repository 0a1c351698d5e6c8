//! Hints for the tiers that lend.

use kvrack_backend::{Hint, Key};

use crate::hub::Hub;

/// Passes a hint to each lending tier, for those of `keys` that it holds.
pub(super) async fn hint(hub: &Hub, keys: &[Key], hint: Hint) {
    for tier in hub.tiers_where(|tier| tier.info.lends_records).iter() {
        for batch in keys.chunks(hub.tiers[tier].max_batch()) {
            let records: Vec<_> = {
                let state = hub.state.lock();
                let is_held = |key: &&Key| {
                    !state.closed && (state.index.holders(key) & state.ready).contains(tier)
                };
                batch.iter().filter(is_held).map(|key| state.record_key(tier, *key)).collect()
            };
            if records.is_empty() {
                continue;
            }
            let call = hub.tiers[tier].call(|it| async move { it.hint(records, hint).await }).await;
            // Advice may be refused, but a tier that hangs is not waited for again.
            if call.overdue.is_some() {
                hub.state.lock().judge(tier, &[call.result], true);
            }
        }
    }
}
