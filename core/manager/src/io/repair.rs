//! Keeps what is in use in the tiers that did not serve it: renews their records, and copies to
//! slower tiers what a local tier has and RAM does not.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{ChunkId, Key, Read};
use kvrack_index::TierSet;
use tokio::time::timeout;

use super::{
    reader::read_all,
    room::{Need, reserve},
    shared_lookup::ask_tier,
};
use crate::{
    hub::Hub,
    outage,
    state::{BATCH, State},
    tier::{Access, Tier},
};

/// A busy store under `allkeys-lru` turns over in seconds, and its clock counts whole ones.
const SHARED_RENEWAL: Duration = Duration::from_secs(1);

/// Touches the records of chunks that are in use, in the background: about four times in a record's
/// life, and in a shared tier, which evicts by itself, as often as each second.
pub(crate) fn renew(hub: &Arc<Hub>, state: &mut State, chunks: &[ChunkId]) {
    for number in state.writable().filter(|tier| !hub.tiers[tier].read_only).iter() {
        let tier = &hub.tiers[number];
        let intervals =
            [tier.info.expiry.map(|it| it / 4), tier.is_shared().then_some(SHARED_RENEWAL)];
        let Some(interval) = intervals.into_iter().flatten().min() else { continue };
        let period = 1 + (state.index.now().real.as_millis() / interval.as_millis().max(1)) as u32;
        let mut names = Vec::new();
        for &chunk in chunks {
            if std::mem::replace(&mut state.traffic[number].renewed[chunk.0], period) != period {
                let entries = state.index.entries();
                let held = entries
                    .rank_ids(chunk)
                    .filter(|id| entries.rank(*id).holders().contains(number));
                names.extend(
                    held.filter_map(|id| entries.key(id)).map(|key| state.record_key(number, key)),
                );
            }
        }
        for batch in names.chunks(tier.max_batch()) {
            hub.runtime.spawn(touch(hub.clone(), number, batch.to_vec()));
        }
    }
}

async fn touch(hub: Arc<Hub>, tier: usize, names: Vec<Key>) {
    let call = hub.tiers[tier].batch(names.len(), |it| async move { Ok(it.touch(names).await) });
    let outcome = call.await;
    // Its success says nothing of a put's.
    if outcome.result.iter().all(Result::is_err) {
        outage::judge(
            &mut hub.state.lock(),
            tier,
            Access::Write,
            &outcome.result,
            outcome.overdue.is_some(),
        );
    }
}

/// Reads these ranks from a local tier, and gives them to the slower tiers that lack them. An engine
/// never loads a prefix that it has itself, so nothing else would bring that there.
///
/// It runs in the background, unless an earlier one still does. A later hit then tries again.
pub(crate) fn copy_down(hub: &Arc<Hub>, keys: Vec<Key>) {
    if !keys.is_empty()
        && let Ok(alone) = hub.repairing.clone().try_lock_owned()
    {
        let task = hub.clone();
        hub.runtime.spawn(async move {
            copy(&task, keys).await;
            drop(alone);
        });
    }
}

/// Gives the pinned chunks to the slower tiers that lack them, as one does that is new in the config.
/// Those that RAM holds are owed at once, and the others are read in the background.
pub(crate) fn copy_pinned(hub: &Arc<Hub>) {
    let pins: Vec<_> = hub.state.lock().pins.iter().map(|(pin, _)| pin.clone()).collect();
    let keys: Vec<_> = pins.iter().flat_map(|pin| pin.keys()).collect();
    let mut unread = Vec::new();
    for batch in keys.chunks(BATCH) {
        let mut state = hub.state.lock();
        let entries = state.index.entries();
        let chunks = batch.iter().filter_map(|key| entries.find(key));
        let ranks = chunks.flat_map(|id| entries.rank_ids(id.chunk));
        let ranks = ranks.filter_map(|id| Some((id, entries.key(id)?, entries.rank(id))));
        for (id, key, rank) in ranks.collect::<Vec<_>>() {
            let wanted = state.lacking_for_pins(&key, rank.bytes()) & state.lacking(&key);
            if rank.holders().meets(state.ram()) {
                state.replicate(id, wanted, TierSet::NONE);
            } else if !wanted.is_empty() {
                unread.push(key);
            }
        }
    }
    if !unread.is_empty() {
        let task = hub.clone();
        hub.runtime.spawn(async move {
            let _alone = task.repairing.lock().await;
            copy(&task, unread).await;
        });
    }
}

async fn copy(hub: &Arc<Hub>, keys: Vec<Key>) -> Option<()> {
    let shared = hub.tiers_where(Tier::is_shared);
    // A shared store has most of them, and this host has only forgotten that.
    for tier in shared.iter() {
        for batch in keys.chunks(hub.tiers[tier].max_batch()) {
            let metas: Vec<_> = {
                let state = hub.state.lock();
                let entries = state.index.entries();
                let unknown = batch.iter().filter(|key| state.lacking(key).contains(tier));
                unknown.filter_map(|key| Some((entries.describe(entries.find(key)?)?, 0))).collect()
            };
            ask_tier(hub.clone(), tier, metas, None).await;
        }
    }
    for key in keys {
        let (from, len) = loop {
            let progress = hub.progress.notified();
            {
                let state = hub.state.lock();
                let (wanted, rank) = (state.lacking(&key), state.index.entries().get(&key));
                if (wanted - state.open_for(&key, rank.bytes())).is_empty() {
                    let local = rank.holders() & (state.readable() - state.ram() - shared);
                    break (local.fastest().filter(|_| !wanted.is_empty()), rank.bytes());
                }
            }
            timeout(hub.longest_timeout(), progress).await.ok()?;
        };
        let Some(from) = from else { continue };
        let into = reserve(hub, len, Need::Load).await?;
        let chunk = read_all(hub, from, vec![Read { key, into }]).await.pop()?.ok()??;
        let mut state = hub.state.lock();
        if !state.is_void(chunk.meta.owner, chunk.meta.origin) {
            let wanted = state.lacking(&key);
            state.put(&chunk, wanted, hub.all_tiers());
        }
    }
    Some(())
}
