//! Lets a lookup of a long prompt on many ranks ask a shared store for one rank of each chunk.
//!
//! The ranks take turns. Each rank stores a prompt from its head on, so a chunk is taken to be whole
//! if its own sample was found, and every other rank's sample in the chunks after it. The last chunks
//! of a hit are left over, and are asked for in full. A rank that is missing all the same ends the
//! load there, as any record does that a shared store loses after the lookup.

use std::ops::Range;

use kvrack_chunk::{Chain, Meta, Stored, offset};

use crate::{hub::Hub, state::State, tier::Tier};

/// The rank that is asked for in this chunk.
pub(super) fn rank_of(chunk: usize, ranks: u16) -> u16 {
    (chunk % usize::from(ranks)) as u16
}

/// Enters the ranks that follow from the samples, now that those of the chunks in `found` are known.
pub(super) fn infer(hub: &Hub, chain: &Chain, groups: &[(u8, u16)], found: Range<usize>) {
    for &(group, ranks) in groups {
        let turn = usize::from(ranks);
        for chunk in found.start.saturating_sub(turn)..found.end.saturating_sub(turn) {
            for tier in hub.tiers_where(Tier::is_shared).iter() {
                complete(&mut hub.state.lock(), tier, chain, (group, ranks), chunk);
            }
        }
    }
}

fn complete(
    state: &mut State,
    tier: usize,
    chain: &Chain,
    (group, ranks): (u8, u16),
    chunk: usize,
) -> Option<()> {
    let sample = |at: usize| {
        let key = offset(chain.keys()[at], group, rank_of(at, ranks));
        let rank = state.index.entries().get(&key);
        rank.confirmed().contains(tier).then(|| (at, rank.bytes(), state.stored(tier, &key)))
    };
    let samples: Vec<_> =
        (chunk..=chunk + usize::from(ranks)).map(sample).collect::<Option<_>>()?;
    // A rank's length is that of its sample, if chunks are as long as one another.
    let [(_, first_len, stored), others @ .., (_, last_len, _)] = &samples[..] else { return None };
    if first_len != last_len || state.is_being_cleared(chain.namespace().owner) {
        return None;
    }
    for &(at, len, _) in others {
        let meta = Meta { len, ..Meta::of_rank(chain, chunk, group, rank_of(at, ranks)) };
        // One that is stale or damaged has been found wanting, so the store is asked for it.
        let is_known = state.holders(&meta.key).contains(tier)
            || state.traffic[tier].shared.was_damaged(&meta.key);
        if !is_known {
            let saved = if len == *first_len { stored.saved } else { 0 };
            state.enter(tier, &meta, Stored { saved, ..*stored }, None);
        }
    }
    Some(())
}
