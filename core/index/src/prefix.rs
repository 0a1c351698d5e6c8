//! The longest prefix that every layer group can serve on all its ranks.

use kvrack_backend::{ChunkId, Key};
use kvrack_chunk::{Chain, Group, offset};
use kvrack_primitives::{Bitmap, fold, unfold};

/// Its length, and the chunks that it needs, from the head on. `find` gives a chunk's id if so
/// many ranks can be served, from the one with this key on.
pub(crate) fn longest_prefix(
    chain: &Chain,
    mut find: impl FnMut(&Key, u16) -> Option<ChunkId>,
) -> (usize, Vec<ChunkId>) {
    let (groups, mut chunks) = (chain.groups(), chain.len());
    if let [Group { window: None, ranks, .. }] = *groups {
        let ids: Vec<_> = chain.keys().iter().map_while(|key| find(key, ranks)).collect();
        return (ids.len(), ids);
    }
    // Full attention comes first, since nothing past its first gap needs asking for.
    let mut order: Vec<_> = (0..groups.len()).collect();
    order.sort_by_key(|group| groups[*group].window.is_some());
    let mut held = Vec::new();
    for group in order {
        for (chunk, key) in chain.keys()[..chunks].iter().enumerate() {
            match find(&offset(*key, group as u8, 0), groups[group].ranks) {
                Some(id) => held.push((chunk, group, id)),
                None if groups[group].window.is_some() => {}
                None => {
                    chunks = chunk;
                    break;
                }
            }
        }
    }
    held.retain(|(chunk, ..)| *chunk < chunks);

    let mut found = Bitmap::new(groups.len() * chunks);
    held.iter().for_each(|(chunk, group, _)| found.set(group * chunks + chunk));
    // A local group needs a chunk only for the lengths before the next multiple of its window.
    let period = |group: usize| groups[group].window.filter(|_| groups[group].is_local);
    let is_needed = |chunk: usize, group, length: usize| {
        period(group).is_none_or(|period| chunk / period == length / period)
    };
    // So it counts as one with a window of 1, in which a chunk is found if that length is served.
    for group in (0..groups.len()).filter(|group| period(*group).is_some()) {
        let mut has_gap = false;
        for chunk in 0..chunks {
            let bit = group * chunks + chunk;
            has_gap = (has_gap || !found.test(bit)) && is_needed(chunk, group, chunk + 1);
            if has_gap { found.clear(bit) } else { found.set(bit) }
        }
    }
    let window = |group: &Group| if group.is_local { Some(1) } else { group.window };
    let windows: Vec<_> = groups.iter().map(window).collect();
    let servable = fold(&found, chunks, 1, &windows).ok();
    let hit = servable.and_then(|lengths| lengths.highest_set_bit()).unwrap_or(0);
    // The limits of a chain keep it far below those of a bitmap.
    let Ok(needed) = unfold(hit, chunks, 1, &windows) else { return (0, Vec::new()) };
    held.retain(|&(chunk, group, _)| match period(group) {
        _ if chunk >= hit => false,
        Some(_) => is_needed(chunk, group, hit),
        None => needed.test(group * chunks + chunk),
    });
    held.sort();
    (hit, held.into_iter().map(|(.., id)| id).collect())
}
