//! Moves cached chunks within the pool: to clear a run for a large one, or to empty a segment.

use kvrack_backend::{Buffer, BufferMut, Key};
use kvrack_index::TierSet;
use kvrack_memory::Fence;

use crate::hub::Hub;

/// Moves or evicts the chunks in a run of `len` bytes, and says whether all of them could go. The
/// fence keeps others out of the run until it drops.
pub(super) fn compact(hub: &Hub, tier: usize, len: usize) -> Option<(Fence, bool)> {
    // Moving a chunk that is as long would need the very room that is being made.
    let shorter = hub.records_in(tier).filter(|meta| meta.len < len);
    let mut cached: Vec<_> =
        shorter.filter_map(|meta| Some((meta.key, movable(hub, tier, &meta.key)?))).collect();
    let fence = hub.pool.fence(len, cached.iter().map(|(_, buffer)| buffer))?;
    cached.retain(|(_, buffer)| fence.encloses(buffer));
    // Asked once, since the first chunk that is demoted would shut out the rest.
    let (open, mut is_clear) = (hub.state.lock().empty_queues(), true);
    for (key, buffer) in cached {
        is_clear &= relocate(hub, tier, key, &buffer, hub.pool.reserve(buffer.len()).ok(), open);
    }
    Some((fence, is_clear))
}

/// A chunk's buffer, unless a write holds that too, so that a move would free nothing.
pub(crate) fn movable(hub: &Hub, tier: usize, key: &Key) -> Option<Buffer> {
    hub.tiers[tier].peek_unaudited(key).filter(|_| hub.state.lock().unwritten(key).is_none())
}

/// Moves a chunk, or evicts it if it has no `new` place. It is false if the chunk has to stay.
pub(crate) fn relocate(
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
    let is_unmoved = |now: Buffer| now.placement() == old.placement();
    let id = state.index.entries().find(&key).filter(|_| {
        !state.is_closed && hub.tiers[tier].peek_unaudited(&key).is_some_and(is_unmoved)
    });
    match (id, copy) {
        (Some(_), Some(copy)) => hub.tiers[tier].keep(key, copy),
        (Some(id), None) if state.index.is_protected(tier, id.chunk) => return false,
        (Some(id), None) => _ = state.evict(tier, id.chunk, open),
        (None, _) => {}
    }
    true
}
