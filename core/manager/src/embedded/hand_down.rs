//! On a clean close, gives a tier that writes on eviction what only RAM has.

use kvrack_backend::{Key, Storage};
use tokio::time::timeout;

use crate::{hub::Hub, tier::most_useful_first};

pub(super) async fn before_closing(hub: &Hub) {
    for tier in hub.all_tiers().iter() {
        let Some(heir) = hub.state.lock().heirs(tier).iter().last() else { continue };
        let to = &hub.tiers[heir];
        if matches!(to.info.storage, Storage::Persistent | Storage::Shared)
            && timeout(to.timeout, copy(hub, tier, heir)).await.is_err()
        {
            tracing::warn!(
                "tier {:?} did not get all that RAM held within {:?}; raise its timeout to keep more",
                to.name,
                to.timeout
            );
        }
    }
}

/// The latest prompts go first, each from its head, so that any cut leaves prefixes.
async fn copy(hub: &Hub, tier: usize, heir: usize) {
    let footprint = hub.tiers[heir].info.footprint;
    let mut room = hub.tiers[heir].capacity().saturating_sub(footprint.fixed);
    let chunks: Vec<(Key, usize)> = {
        let metas = &hub.state.lock().lanes[tier].metas;
        let ordered = most_useful_first(metas).into_iter().filter_map(|id| metas.at(id));
        ordered.map(|(_, meta)| (meta.key, meta.len)).collect()
    };
    for (key, len) in chunks.into_iter().filter(|(_, len)| hub.tiers[heir].fits(*len)) {
        let Some(left) = room.checked_sub(footprint.of(len)) else { return };
        room = left;
        loop {
            let progress = hub.progress.notified();
            {
                let mut state = hub.state.lock();
                if !state.ready.contains(heir) {
                    return;
                } else if !state.is_congested(heir, len) {
                    if let Some(chunk) = state.heirloom(tier, &key) {
                        state.offer(heir, &chunk, hub.all_tiers());
                    }
                    break;
                }
            }
            progress.await;
        }
    }
}
