//! Moves cached chunks within the pool: to clear a run for a large one, or to empty a segment.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Acquire},
};

use kvrack_backend::{Buffer, BufferMut, Key, Result};
use kvrack_memory::{Fence, Usage};

use super::room::{self, Need};
use crate::{
    chunk::Chunk,
    hub::Hub,
    state::TierSet,
    tier::{Tier, blocking, pass_over},
};

/// Queues the moves that clear a run of `len` bytes, and says whether all in it may go. The fence
/// must stand until they are done.
pub(super) fn compact(hub: &Hub, tier: usize, len: usize) -> Option<(Fence, bool)> {
    // Moving a chunk that is as long would need the very room that is being made.
    let shorter = hub.chunks_in(tier).filter(|(_, own)| *own < len).map(|(key, _)| key);
    let unqueued = shorter.filter(|key| !is_queued(hub, key));
    let mut cached: Vec<_> =
        unqueued.filter_map(|key| Some((key, peek(&hub.tiers[tier], &key)?))).collect();
    let fence = hub.pool.fence(len, cached.iter().map(|(_, buffer)| buffer))?;
    cached.retain(|(_, buffer)| fence.encloses(buffer));
    // Asked once, since the first chunk that is handed down would shut out the rest.
    let (open, mut will_clear) = (hub.state.lock().empty_queues(), true);
    for (key, buffer) in cached {
        will_clear &= relocate(hub, tier, key, &buffer, hub.pool.reserve(buffer.len()).ok(), open);
    }
    Some((fence, will_clear))
}

/// While it stays the same, the leaving segments gain no cached chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Leaving {
    capacity: u64,
    retiring: u64,
    stragglers: u64,
}

/// Moves the cached chunks out of the segments that are leaving the pool. One that is still being
/// written, or that finds no room, is left for a later call.
///
/// A search reads the whole index, so one that has found nothing is noted in `searched`, and is
/// not repeated until it could find more.
pub(super) async fn move_out(hub: &Arc<Hub>, searched: &mut Option<Leaving>) -> Result<()> {
    let (Usage { capacity, retiring, .. }, stragglers) =
        (hub.pool.usage(), hub.stragglers.load(Acquire));
    let now = Some(Leaving { capacity, retiring, stragglers });
    if mem::replace(searched, now) == now {
        return Ok(());
    }
    let pooled = hub.tiers_where(Tier::keeps_pool_buffers);
    for tier in pooled.iter() {
        let shared = hub.clone();
        let leaving = move || -> Vec<Key> {
            let is_leaving = |key: &Key| {
                peek(&shared.tiers[tier], key).is_some_and(|old| shared.pool.is_leaving(&old))
            };
            shared.chunks_in(tier).map(|(key, _)| key).filter(is_leaving).collect()
        };
        for key in blocking(leaving).await? {
            *searched = None;
            let old = peek(&hub.tiers[tier], &key).filter(|_| !is_queued(hub, &key));
            let Some(old) = old else { continue };
            let Some(new) = room::reserve(hub, old.len(), Need::Load).await else { break };
            let (hub, len) = (hub.clone(), old.len() as u64);
            let copy = move || relocate(&hub, tier, key, &old, Some(new), TierSet::NONE);
            pass_over(len, false, copy).await?;
            tokio::task::yield_now().await;
        }
    }
    hub.settle(pooled).await;
    Ok(())
}

/// Whether a write, to any tier, holds the chunk's buffer, so that a move would free nothing.
fn is_queued(hub: &Hub, key: &Key) -> bool {
    hub.state.lock().unwritten(key).is_some()
}

/// A chunk's buffer, unseen by an audit, which would get a line for every chunk of the tier.
fn peek(tier: &Tier, key: &Key) -> Option<Buffer> {
    tier.audited.as_ref().map_or(&tier.backend, |audited| &audited.inner).peek(key)
}

/// Moves a chunk, or evicts it if it has no `new` place. It is false if the chunk has to stay.
fn relocate(
    hub: &Hub,
    tier: usize,
    key: Key,
    old: &Buffer,
    new: Option<BufferMut>,
    open: TierSet,
) -> bool {
    let copy = new.and_then(|mut new| {
        new.bytes_mut().ok()?.copy_from_slice(old.bytes().ok()?);
        Some(new.seal())
    });
    let mut state = hub.state.lock();
    let unchanged = (state.index.holders(&key) & state.ready).contains(tier)
        && state.unwritten(&key).is_none()
        && peek(&hub.tiers[tier], &key).is_some_and(|now| now.placement() == old.placement());
    match copy {
        Some(copy) if unchanged => state.lanes[tier].queue.put(Chunk::moved(key, copy)),
        None if unchanged && state.index.is_protected(tier, &key) => return false,
        None if unchanged => {
            state.give_up(tier, key, open);
        }
        _ => {}
    }
    true
}
