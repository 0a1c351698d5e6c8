//! Gets a pool buffer, making room for it if need be.
//!
//! Tiers keep to their capacity by themselves, so the pool runs short only when much is in flight,
//! when a chunk is larger than the staging area, or when free space lies scattered.

use std::sync::Arc;

use kvrack_backend::{ALIGNMENT, BufferMut};
use kvrack_memory::Shortage;

use super::moves::compact;
use crate::{
    hub::Hub,
    params::Wait,
    tier::{Tier, blocking},
};

/// Each round evicts about one buffer's worth, so this bounds what a buffer can cost the cache,
/// except where it takes [more](evict_until_room).
const ROUNDS: u8 = 4;

/// What a buffer is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Store(Wait),
    Load,
}

pub(crate) async fn reserve(hub: &Arc<Hub>, len: usize, need: Need) -> Option<BufferMut> {
    reserve_near(hub, len, need, None).await
}

/// Prefers the memory of a NUMA `node`.
pub(crate) async fn reserve_near(
    hub: &Arc<Hub>,
    len: usize,
    need: Need,
    node: Option<u32>,
) -> Option<BufferMut> {
    if let Ok(buffer) = hub.pool.reserve_near(len, node) {
        return Some(buffer);
    }
    let mut rounds = 0;
    let attempts = async {
        loop {
            let changed = hub.pool.changed();
            let (progress, released) = (hub.progress.notified(), hub.released.notified());
            match hub.pool.reserve_near(len, node) {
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
                () = released => {}
                _ = hub.closing.wait() => return None,
            }
        }
    };
    tokio::time::timeout(hub.longest_timeout(), attempts).await.ok().flatten()
}

/// Whether writes are under way that will give buffers back by themselves.
fn is_writing(hub: &Hub) -> bool {
    let state = hub.state.lock();
    state.writable().iter().any(|tier| !state.traffic[tier].queue.is_idle())
}

/// Whether it has done anything that can help.
async fn make_room(hub: &Arc<Hub>, len: usize) -> bool {
    let _alone = hub.making_room.lock().await;
    let Some(tier) = hub.tiers_where(Tier::is_ram).iter().last() else { return false };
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
    if lacking == 0 && compaction.is_none() && can_spare_one_as_long(hub, tier, len).await {
        return evict_until_room(hub, tier, len).await;
    }
    let wanted = if lacking > 0 { lacking } else { len };
    // A protected chunk that found no gap may fit one that an eviction leaves.
    let is_clear = compaction.as_ref().is_some_and(|(_, is_clear)| *is_clear);
    is_clear || hub.state.lock().evict_bytes(tier, wanted, None) || compaction.is_some()
}

async fn can_spare_one_as_long(hub: &Arc<Hub>, tier: usize, len: usize) -> bool {
    let hub = hub.clone();
    let search = move || {
        let spare = hub.walk(|state, id| {
            let (entries, key) = (state.index.entries(), state.index.entries().key(id)?);
            let is_as_long =
                entries.rank(id).holders().contains(tier) && entries.rank(id).bytes() >= len;
            (is_as_long
                && state.unwritten(&key).is_none()
                && !state.index.is_protected(tier, id.chunk))
            .then_some(())
        });
        spare.flatten().next().is_some()
    };
    blocking(search).await.unwrap_or(false)
}

/// For when chunks as long as `len`, which cannot be moved, break up every run. One of them has to
/// go, so this evicts in the policy's order until it has reached one. Giving up sooner would cost
/// the same chunks, a few for each store that is then dropped.
async fn evict_until_room(hub: &Arc<Hub>, tier: usize, len: usize) -> bool {
    while matches!(hub.pool.reserve(len), Err(Shortage::Full)) {
        if !hub.state.lock().evict_bytes(tier, len, None) {
            return false;
        }
        tokio::task::yield_now().await;
    }
    true
}
