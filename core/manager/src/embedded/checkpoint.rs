//! Lists what RAM holds, and enters that list into the manager that replaces this one.
//!
//! No chunk's bytes are copied. Both run while no client is served, in one hold of the lock.

use std::{cmp::Reverse, collections::HashMap, io, mem, sync::Arc};

use kvrack_backend::{ChunkId, Error, ErrorKind, Key, Result};
use kvrack_chunk::{Meta, Origin, Owner, Shard, Stored};
use kvrack_config::WriteMode;
use kvrack_index::{RankId, TierSet};

use crate::{
    catalog::Catalog,
    hub::Hub,
    saved::{Checkpoint, Kind, SavedCache, SavedChunk},
    state::State,
    tier::Counters,
};

pub(super) fn take(hub: &Hub, catalog: &Catalog) -> Result<Checkpoint> {
    let namespaces = catalog.all().into_iter().map(Arc::unwrap_or_clone).collect();
    let mut state = hub.state.lock();
    state.check_open()?;
    // What RAM holds has survived every clear so far, so this stands in for an unknown origin.
    let now = state.next_origin();
    let (entries, mut kinds) = (state.index.entries(), HashMap::new());
    let (mut chunks, mut payloads) = (Vec::new(), Vec::new());
    for id in latest_first(&state).into_iter().flat_map(|chunk| entries.rank_ids(chunk)) {
        let (rank, origin) = (entries.rank(id), state.origin_in_ram(id.chunk).unwrap_or(now));
        let Some(meta) = entries.meta(id, origin).filter(|it| !state.is_being_cleared(it.owner))
        else {
            continue;
        };
        let (Owner { model, tenant }, Shard { ranks, .. }) = (meta.owner, meta.shard);
        let (kind, count) =
            (Kind { namespace: *meta.namespace.as_bytes(), model, tenant, ranks }, kinds.len());
        let kind = *kinds.entry(kind).or_insert(count);
        for tier in ((rank.holders() & state.ram()) - state.index.overdue_in(id.chunk)).iter() {
            let Some(payload) = hub.tiers[tier].peek_unaudited(&meta.key) else { continue };
            payloads.push(payload);
            chunks.push(SavedChunk {
                key: *meta.key.as_bytes(),
                parent: meta.parent.map(|key| *key.as_bytes()),
                kind,
                rank: id.rank,
                stamp: origin.stamp,
                generation: origin.generation,
                tier,
                owed: rank.owed.iter().map(|tier| tier as u8).collect(),
                age: state.index.age_in(tier, id.chunk),
            });
        }
    }
    let mut kinds: Vec<_> = kinds.into_iter().collect();
    kinds.sort_unstable_by_key(|(_, number)| *number);
    let tiers = hub.tiers.iter().zip(&state.traffic);
    let tiers = tiers.map(|(tier, it)| Ok((tier.name.to_string(), to_json(&it.counters)?)));
    let transient = state.handovers.transient(state.index.now().real);
    let pinned =
        state.handovers.pinned().filter_map(|chunk| entries.key(RankId { chunk, rank: 0 }));
    let saved = SavedCache {
        tiers: tiers.collect::<Result<_>>()?,
        totals: to_json(&state.totals)?,
        activity: to_json(&state.activity)?,
        uptime: state.index.now().real,
        namespaces,
        departures: state.departures.save(),
        marks: state.marks.to_json()?,
        stamp: now.stamp,
        kinds: kinds.into_iter().map(|(kind, _)| kind).collect(),
        chunks,
        transient: transient.map(|(left, key)| (left, *key.as_bytes())).collect(),
        handovers: pinned.map(|key| *key.as_bytes()).collect(),
    };
    Ok(Checkpoint { saved, payloads })
}

/// The chunks in RAM, in the order in which a policy restores them.
fn latest_first(state: &State) -> Vec<ChunkId> {
    let entries = state.index.entries();
    let is_in_ram = |id: &ChunkId| entries.holders(*id).meets(state.ram());
    let stamp = |id| state.origin_in_ram(id).map(|origin| origin.stamp);
    let in_ram = (0..entries.end()).map(ChunkId).filter(is_in_ram);
    let mut by_age: Vec<_> = in_ram.map(|id| Reverse((stamp(id), id))).collect();
    by_age.sort_unstable();
    let (mut order, mut listed) = (Vec::new(), vec![false; entries.end() as usize]);
    for Reverse((_, id)) in by_age {
        let first = order.len();
        let lineage = std::iter::successors(Some(id), |id| entries.parent(*id).filter(is_in_ram));
        order.extend(lineage.take_while(|id| !mem::replace(&mut listed[id.0 as usize], true)));
        order[first..].reverse();
    }
    order
}

/// Fills the RAM tiers of a manager that has the checkpoint's marks and no chunk yet, and says how
/// many they have taken. A tier may end up above its capacity, for a resize to mend.
///
/// Tiers go by their names. The first RAM tier gets the chunks of one that is gone.
pub(crate) fn restore(hub: &Hub, Checkpoint { saved, payloads }: Checkpoint) -> Result<u64> {
    let mut state = hub.state.lock();
    let (ram, now) = (state.ram(), state.index.now().real);
    let position = |name: &str| hub.tiers.iter().position(|tier| *tier.name == *name);
    let tiers: Vec<_> = saved.tiers.iter().map(|(name, _)| position(name)).collect();
    let successor = |tier: usize| tiers.get(tier).copied().flatten();
    state.stamps.saw(saved.stamp);
    state.totals = serde_json::from_str(&saved.totals).unwrap_or_default();
    state.activity = serde_json::from_str(&saved.activity).unwrap_or_default();
    state.departures.restore(&saved.departures, successor);
    for (tier, (_, counters)) in tiers.iter().zip(&saved.tiers) {
        let Some((tier, mut counters)) = tier.zip(serde_json::from_str::<Counters>(counters).ok())
        else {
            continue;
        };
        (counters.totals.last_error, counters.full_early) = (None, None);
        state.traffic[tier].counters = counters;
    }

    ram.iter().for_each(|tier| state.index.resize(tier, u64::MAX, None));
    let mut restored = 0;
    for (chunk, payload) in saved.chunks.iter().zip(payloads) {
        let meta = meta_of(chunk, &saved.kinds, payload.len())?;
        let tier = successor(chunk.tier).filter(|tier| ram.contains(*tier)).or(ram.fastest());
        if state.is_cleared(meta.owner, meta.origin) {
            hub.pool.wipe_on_release(&payload);
        } else if let Some(tier) = tier
            && state.enter(tier, &meta, Stored::default(), Some(chunk.age))
            && let Some(id) = state.index.entries().find(&meta.key)
        {
            state.keep_in_ram(tier, id.chunk, &meta, payload);
            let owed: TierSet =
                chunk.owed.iter().filter_map(|it| successor((*it).into())).collect();
            let is_due = |it: usize| {
                hub.tiers[it].fits(meta.len) && hub.tiers[it].write != WriteMode::OnEvict
            };
            state.replicate(id, (owed - ram).filter(is_due), TierSet::NONE);
            restored += 1;
        }
    }
    ram.iter().for_each(|tier| state.index.resize(tier, hub.tiers[tier].capacity(), None));

    for &(left, key) in &saved.transient {
        state.handovers.resume_transient(Key::new(key), now, left);
    }
    let pinned = saved.handovers.iter().filter_map(|it| state.index.entries().find(&Key::new(*it)));
    let pinned: Vec<_> = pinned.map(|id| id.chunk).collect();
    state.pin_for_handover(&pinned);
    Ok(restored)
}

fn meta_of(chunk: &SavedChunk, kinds: &[Kind], len: usize) -> Result<Meta> {
    let unknown = || Error::new(ErrorKind::Damaged, "a chunk of the checkpoint has no namespace");
    let &Kind { namespace, model, tenant, ranks } = kinds.get(chunk.kind).ok_or_else(unknown)?;
    Ok(Meta {
        key: Key::new(chunk.key),
        parent: chunk.parent.map(Key::new),
        namespace: Key::new(namespace),
        owner: Owner { model, tenant },
        shard: Shard { rank: chunk.rank, ranks },
        origin: Origin { stamp: chunk.stamp, generation: chunk.generation },
        len,
    })
}

fn to_json(counters: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(counters).map_err(io::Error::from)?)
}
