//! Rebuilds a tier's part of the index from the headers of its records.

use std::{
    cmp::Reverse,
    mem,
    time::{Duration, SystemTime},
};

use kvrack_backend::Result;
use kvrack_chunk::Meta;
use kvrack_collections::KeyMap;

use crate::{
    hub::Hub,
    state::{BATCH, State},
    tier::{PROBE_KEY, blocking, scan},
};

/// Scans a tier, and queues the removal of what is damaged, cleared or over its capacity. If the
/// scan fails, nothing has changed.
pub(crate) async fn recover(hub: &Hub, tier: usize) -> Result<()> {
    // It is asked for each key instead.
    if hub.tiers[tier].is_shared() {
        return hub.tiers[tier].ping().await;
    }
    let (records, useless) = scan(&hub.tiers[tier]).await?;
    let (records, order) = blocking(|| {
        let order = most_useful_first(&records);
        (records, order)
    })
    .await?;
    for ids in order.chunks(BATCH) {
        {
            let mut state = hub.state.lock();
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let metas = ids.iter().filter_map(|id| records.at(*id));
            metas.for_each(|(_, meta)| restore(&mut state, tier, meta, now));
        }
        tokio::task::yield_now().await;
    }
    let damaged = useless.iter().filter(|key| **key != PROBE_KEY).count() as u64;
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
pub(crate) fn most_useful_first(records: &KeyMap<Meta>) -> Vec<u32> {
    let mut by_age: Vec<_> =
        records.iter_from(0).map(|(id, _, meta)| (Reverse(meta.stamp), id)).collect();
    by_age.sort_unstable();
    let ids = by_age.iter().map(|(_, id)| *id as usize + 1).max().unwrap_or(0);
    let (mut order, mut placed) = (Vec::with_capacity(by_age.len()), vec![false; ids]);
    for (_, id) in by_age {
        let (start, mut next) = (order.len(), Some(id));
        while let Some(id) = next.filter(|id| !mem::replace(&mut placed[*id as usize], true)) {
            order.push(id);
            next = records.at(id).and_then(|(_, meta)| records.id(meta.parent?.as_bytes()));
        }
        order[start..].reverse();
    }
    order
}

fn restore(state: &mut State, tier: usize, meta: &Meta, wall_clock: Duration) {
    state.stamps.saw(meta.stamp);
    let age = wall_clock.saturating_sub(Duration::from_nanos(meta.stamp));
    if state.marks.voids(meta.owner, meta.stamp) || !state.enter(tier, meta, Some(age)) {
        state.sweep(tier, meta.key);
    }
}
