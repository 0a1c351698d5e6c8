//! Rebuilds a tier's part of the index from the headers of its records.

use std::{
    cmp::Reverse,
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use kvrack_backend::{Reason, Result};
use kvrack_chunk::{Meta, Stored};
use kvrack_collections::KeyMap;

use super::marks::read_marks;
use crate::{
    explanation::MissCause,
    hub::Hub,
    state::{BATCH, State},
    tier::{Scanned, blocking, scan},
};

/// Scans a tier, and queues the removal of what is damaged, cleared or over its capacity. If the
/// scan fails, nothing has changed.
pub(crate) async fn recover(hub: &Arc<Hub>, tier: usize) -> Result<()> {
    // It is asked for each key instead.
    if hub.tiers[tier].is_shared() {
        return read_marks(hub, tier).await;
    }
    let Scanned { records, mut useless, damaged, marks_len } = scan(&hub.tiers[tier]).await?;
    if let Some(len) = marks_len {
        read_marks(hub, tier).await?;
        hub.state.lock().reserve(tier, hub.tiers[tier].info.footprint.of(len));
    }
    // The queue takes the keys of chunks, and these have only their hidden names.
    if hub.tiers[tier].codec.seals() {
        hub.tiers[tier].remove_names(&mem::take(&mut useless)).await?;
    }
    let (records, order) = blocking(|| {
        let order = most_useful_first(&records, |(meta, _)| meta);
        (records, order)
    })
    .await?;
    for ids in order.chunks(BATCH) {
        {
            let mut state = hub.state.lock();
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let metas = ids.iter().filter_map(|id| records.at(*id));
            metas.for_each(|(_, (meta, stored))| restore(&mut state, tier, meta, *stored, now));
        }
        tokio::task::yield_now().await;
    }
    let lost = damaged + hub.tiers[tier].backend.info().lost_records;
    let mut state = hub.state.lock();
    let counters = &mut state.traffic[tier].counters;
    counters.totals.damaged_chunks += lost;
    counters.lost_at_start = lost;
    drop(state);
    useless.into_iter().for_each(|key| hub.state.lock().sweep(tier, key));
    Ok(())
}

/// The latest stored first, but each after its parent, so that any cut leaves only prefixes.
pub(crate) fn most_useful_first<T>(records: &KeyMap<T>, meta: fn(&T) -> &Meta) -> Vec<u32> {
    let mut by_age: Vec<_> =
        records.iter_from(0).map(|(id, _, it)| (Reverse(meta(it).origin.stamp), id)).collect();
    by_age.sort_unstable();
    let ids = by_age.iter().map(|(_, id)| *id as usize + 1).max().unwrap_or(0);
    let (mut order, mut placed) = (Vec::with_capacity(by_age.len()), vec![false; ids]);
    for (_, id) in by_age {
        let (start, mut next) = (order.len(), Some(id));
        while let Some(id) = next.filter(|id| !mem::replace(&mut placed[*id as usize], true)) {
            order.push(id);
            next = records.at(id).and_then(|(_, it)| records.id(meta(it).parent?.as_bytes()));
        }
        order[start..].reverse();
    }
    order
}

fn restore(state: &mut State, tier: usize, meta: &Meta, stored: Stored, wall_clock: Duration) {
    state.stamps.saw(meta.origin.stamp);
    let age = wall_clock.saturating_sub(Duration::from_nanos(meta.origin.stamp));
    if state.is_cleared(meta.owner, meta.origin) {
        state.traffic[tier].counters.removed(Reason::Cleared);
        state.note_departure(&meta.key, MissCause::Cleared, Some(tier));
        state.sweep(tier, meta.key);
    } else if !state.enter(tier, meta, stored, Some(age)) {
        if state.tiers[tier].ttl.is_some_and(|ttl| age >= ttl) {
            state.note_departure(&meta.key, MissCause::Expired, Some(tier));
        }
        state.sweep(tier, meta.key);
    }
}
