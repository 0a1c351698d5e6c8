//! Rebuilds a tier's part of the index from the headers of its records.

use std::{cmp::Reverse, mem};

use kvrack_backend::{Change, Cursor, ErrorKind, Key, Reason, Result};
use kvrack_collections::KeyMap;

use super::{Tier, blocking, trail::Trail};
use crate::{
    chunk::Meta,
    hub::Hub,
    state::{STRIDE, State},
};

/// Scans a tier, and queues the removal of what is damaged, cleared or over its capacity. If the
/// scan fails, nothing has changed.
pub(crate) async fn recover(hub: &Hub, tier: usize) -> Result<()> {
    // It is asked for each key instead.
    if hub.tiers[tier].is_shared() {
        return hub.tiers[tier].ping().await;
    }
    let (records, damaged) = scan(&hub.tiers[tier]).await?;
    let (records, order) = blocking(|| {
        let order = most_useful_first(&records);
        (records, order)
    })
    .await?;
    for ids in order.chunks(STRIDE) {
        {
            let mut state = hub.state.lock();
            let metas = ids.iter().filter_map(|id| records.at(*id));
            metas.for_each(|(_, meta)| restore(&mut state, tier, meta));
        }
        tokio::task::yield_now().await;
    }
    let lost = damaged.len() as u64 + hub.tiers[tier].backend.info().lost_records;
    let mut state = hub.state.lock();
    state.lanes[tier].totals.damaged_chunks += lost;
    state.lanes[tier].lost_at_start = lost;
    damaged.into_iter().for_each(|key| state.sweep(tier, key));
    state.lanes[tier].recovered = true;
    Ok(())
}

async fn scan(tier: &Tier) -> Result<(KeyMap<Meta>, Vec<Key>)> {
    let (mut records, mut damaged) = (KeyMap::default(), Vec::new());
    let (mut next, mut trail) = (Some(Cursor::default()), Trail::default());
    while let Some(cursor) = next {
        trail.visit(&cursor)?;
        let page = tier.call(|backend| async move { backend.scan(cursor).await }).await.result?;
        for listing in page.listings {
            match Meta::decode(listing.key, &listing.header, listing.len) {
                Ok((meta, _)) => drop(records.insert(*listing.key.as_bytes(), meta)),
                Err(error) if error.kind() == ErrorKind::Damaged => damaged.push(listing.key),
                Err(error) => return Err(error),
            }
        }
        next = page.next;
    }
    Ok((records, damaged))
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

fn restore(state: &mut State, tier: usize, meta: &Meta) {
    state.stamps.saw(meta.stamp);
    if state.marks.voids(meta.owner, meta.stamp) || !state.index.insert(tier, meta, true) {
        return state.sweep(tier, meta.key);
    }
    if state.index.shelves[tier].is_overfull() {
        state.index.remove(tier, &meta.key, Reason::Evicted);
        state.count_removal(tier, meta.key, Reason::Evicted);
        return state.sweep(tier, meta.key);
    }
    state.emit(Change::Stored, tier, meta.key, meta.len);
}
