//! Brings a prompt's cached chunks into the fastest tiers before a request needs them.

use std::{collections::HashSet, ops::Range, sync::Arc};

use kvrack_chunk::Chain;

use super::lookup::ChainLease;
use crate::{
    hub::Hub,
    io::SharedLookup,
    service::{Claim, Leased},
};

/// Gives the chunks that a lookup would find afterwards. It counts as no lookup and no hit.
pub(super) async fn prefetch(hub: &Arc<Hub>, chain: &Chain) -> usize {
    if let Some(shared) = SharedLookup::begin(hub, chain) {
        shared.of_prefix().await;
    }
    // All are leased first, so that no part of the prompt is evicted for another.
    let claim = Claim { is_uncounted: true, skips_shared_tiers: true, is_use: false };
    let mut leases = Vec::new();
    for (part, chunks) in needed(hub, chain) {
        leases.push((ChainLease::claim(hub, &part, chunks.clone(), claim).await, chunks));
    }
    for (lease, chunks) in &leases {
        let mut load = lease.prefetch(chunks.start..lease.chunks());
        while load.next().await.is_some() {
            tokio::task::consume_budget().await;
        }
    }
    let state = hub.state.lock();
    state.index.peek(chain, state.responsive()).0
}

/// The runs of chunks that the longest hit needs, of each layer group and rank.
fn needed(hub: &Hub, chain: &Chain) -> Vec<(Chain, Range<usize>)> {
    let parts = match chain.check_part(&(0..0)) {
        Ok(()) => vec![chain.clone()],
        Err(_) => (chain.groups().iter().enumerate())
            .flat_map(|(number, group)| (0..group.ranks.into()).map(move |rank| (number, rank)))
            .filter_map(|(group, rank)| chain.part(group, rank).ok())
            .collect(),
    };
    let ids = {
        let state = hub.state.lock();
        state.index.peek(chain, state.responsive()).1
    };
    let (ids, mut runs): (HashSet<_>, _) = (ids.into_iter().collect(), Vec::new());
    for part in parts {
        let state = hub.state.lock();
        let is_needed = |at: &usize| {
            state.index.entries().find(&part.keys()[*at]).is_some_and(|id| ids.contains(&id.chunk))
        };
        let positions: Vec<_> = (0..part.len()).filter(is_needed).collect();
        for run in positions.chunk_by(|one, next| one + 1 == *next) {
            runs.push((part.clone(), run[0]..run[0] + run.len()));
        }
    }
    runs
}
