//! Gets a pool buffer, making room for it if need be.
//!
//! Tiers keep to their capacity by themselves, so the pool runs short only when much is in flight,
//! when a chunk is larger than the staging area, or when free space lies scattered.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Acquire},
};

use kvrack_backend::{ALIGNMENT, Buffer, BufferMut, Key, Result};
use kvrack_memory::{Fence, Shortage, Usage};

use crate::{
    Wait,
    chunk::Chunk,
    hub::Hub,
    state::TierSet,
    tier::{Tier, blocking, pass_over},
};

/// Each round evicts about one buffer's worth, so this bounds what a buffer can cost the cache.
const ROUNDS: u8 = 4;

/// What a buffer is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    Store(Wait),
    Load,
}

pub(super) async fn reserve(hub: &Arc<Hub>, len: usize, need: Need) -> Option<BufferMut> {
    if let Ok(buffer) = hub.pool.reserve(len) {
        return Some(buffer);
    }
    let mut rounds = 0;
    let attempts = async {
        loop {
            let (changed, progress) = (hub.pool.changed(), hub.progress.notified());
            match hub.pool.reserve(len) {
                Ok(buffer) => return Some(buffer),
                Err(Shortage::Growing) => {}
                Err(Shortage::Full) if need == Need::Store(Wait::ForRoom) && is_writing(hub) => {}
                Err(Shortage::Full) if rounds < ROUNDS && make_room(hub, len).await => {
                    rounds += 1;
                    continue;
                }
                Err(Shortage::Full) if need == Need::Store(Wait::Never) => return None,
                Err(Shortage::Full) => {}
            }
            tokio::select! {
                () = changed => {}
                () = progress => {}
                _ = hub.closing.wait() => return None,
            }
        }
    };
    tokio::time::timeout(hub.patience(), attempts).await.ok().flatten()
}

/// Whether writes are under way that will give buffers back by themselves.
fn is_writing(hub: &Hub) -> bool {
    let state = hub.state.lock();
    state.ready.iter().any(|tier| !state.lanes[tier].queue.is_idle())
}

/// Whether it has done anything that can help.
async fn make_room(hub: &Arc<Hub>, len: usize) -> bool {
    let _alone = hub.making_room.lock().await;
    let pooled = hub.tiers_where(Tier::keeps_pool_buffers);
    let Some(tier) = pooled.iter().last() else { return false };
    // Chunks that have been evicted free their buffers only as the queue is worked off.
    let unsettled = pooled.iter().filter(|tier| !hub.state.lock().lanes[*tier].queue.is_idle());
    hub.settle(unsettled.collect()).await;
    if !matches!(hub.pool.reserve(len), Err(Shortage::Full)) {
        return true;
    }
    let lacking = len.next_multiple_of(ALIGNMENT).saturating_sub(hub.pool.usage().spare as usize);
    let compaction = match lacking {
        0 => {
            let hub = hub.clone();
            blocking(move || compact(&hub, tier, len)).await.ok().flatten()
        }
        _ => None,
    };
    let wanted = if lacking > 0 { lacking } else { len };
    // A protected chunk that found no gap may fit one that an eviction leaves.
    let will_clear = compaction.as_ref().is_some_and(|(_, will_clear)| *will_clear);
    let helped = will_clear || hub.state.lock().evict(tier, wanted, None) || compaction.is_some();
    if helped {
        hub.settle(pooled).await;
    }
    helped
}

/// Queues the moves that clear a run of `len` bytes, and says whether all in it may go. The fence
/// must stand until they are done.
fn compact(hub: &Hub, tier: usize, len: usize) -> Option<(Fence, bool)> {
    let mut cached: Vec<_> = movable(hub, tier).collect();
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
/// A search reads the whole index under the lock, so one that has found nothing is noted in
/// `searched`, and is not repeated until it could find more.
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
            let leaving = movable(&shared, tier).filter(|(_, old)| shared.pool.is_leaving(old));
            leaving.map(|(key, _)| key).collect()
        };
        for key in blocking(leaving).await? {
            *searched = None;
            let Some(old) = peek(&hub.tiers[tier], &key) else { continue };
            let Some(new) = reserve(hub, old.len(), Need::Load).await else { break };
            let (hub, len) = (hub.clone(), old.len() as u64);
            let copy = move || relocate(&hub, tier, key, &old, Some(new), TierSet::NONE);
            pass_over(len, false, copy).await?;
            tokio::task::yield_now().await;
        }
    }
    hub.settle(pooled).await;
    Ok(())
}

/// A tier's chunks that no queue holds, with their buffers.
fn movable(hub: &Hub, tier: usize) -> impl Iterator<Item = (Key, Buffer)> {
    let keys = {
        let state = hub.state.lock();
        let mut keys = state.index.keys_in(tier);
        keys.retain(|key| state.unwritten(key).is_none());
        keys
    };
    keys.into_iter().filter_map(move |key| Some((key, peek(&hub.tiers[tier], &key)?)))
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
