//! The longest prefix that every layer group can serve on all its ranks.

use kvrack_backend::{ChunkId, Key};
use kvrack_primitives::{Bitmap, fold, unfold};

use crate::{Chain, identity::offset};

/// Its length, and the chunks that it needs, from the head on.
pub(super) fn longest_prefix(
    chain: &Chain,
    find: impl Fn(&Key) -> Option<ChunkId>,
) -> (usize, Vec<ChunkId>) {
    let (groups, mut chunks) = (chain.groups(), chain.len());
    // For each group, the chunks that are whole, and the ids of all their ranks.
    let mut whole = vec![(Vec::new(), Vec::new()); groups.len()];
    // Full attention comes first, since nothing past its first gap needs asking for.
    let (full, windowed): (Vec<_>, Vec<_>) =
        (0..groups.len()).partition(|at| groups[*at].window.is_none());
    for number in full.into_iter().chain(windowed) {
        let (group, (positions, ids)) = (groups[number], &mut whole[number]);
        for (chunk, key) in chain.keys()[..chunks].iter().enumerate() {
            let before = ids.len();
            ids.extend((0..group.ranks).map_while(|rank| find(&offset(*key, number as u8, rank))));
            if ids.len() - before == usize::from(group.ranks) {
                positions.push(chunk);
                continue;
            }
            ids.truncate(before);
            if group.window.is_none() {
                chunks = chunk;
                break;
            }
        }
    }

    let mut found = Bitmap::new(groups.len() * chunks);
    for (number, (positions, _)) in whole.iter().enumerate() {
        let within = positions.iter().filter(|chunk| **chunk < chunks);
        within.for_each(|chunk| found.set(number * chunks + chunk));
    }
    let windows: Vec<_> = groups.iter().map(|group| group.window).collect();
    let servable = fold(&found, chunks, 1, &windows).ok();
    let hit = servable.and_then(|lengths| lengths.highest_set_bit()).unwrap_or(0);
    // The limits of a chain keep it far below those of a bitmap.
    let Ok(needed) = unfold(hit, chunks, 1, &windows) else { return (0, Vec::new()) };

    let mut leased = Vec::new();
    for (number, (positions, ids)) in whole.iter().enumerate() {
        let each = positions.iter().zip(ids.chunks(groups[number].ranks.into()));
        leased.extend(
            each.filter(|(chunk, _)| **chunk < hit && needed.test(number * chunks + *chunk)),
        );
    }
    leased.sort_by_key(|(chunk, _)| **chunk);
    (hit, leased.into_iter().flat_map(|(_, ids)| ids).copied().collect())
}
