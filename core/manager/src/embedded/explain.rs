//! Says how far a prompt is cached, and what has become of the chunk after that.

use std::sync::Arc;

use kvrack_backend::{Key, Result};
use kvrack_chunk::{Chain, offset};
use kvrack_index::TierSet;

use super::lookup::ChainLease;
use crate::{
    departures::Departure,
    explanation::{Explanation, Miss, MissCause},
    hub::Hub,
    service::Leased,
    state::State,
};

/// It counts as no lookup and no use.
pub(super) async fn explain(hub: &Arc<Hub>, chain: &Chain) -> Result<Explanation> {
    hub.state.lock().check_open()?;
    let (found, each) = (ChainLease::peek(hub, chain).await, chain.namespace().chunk_tokens());
    let hit = found.chunks();
    Ok(Explanation {
        tokens: chain.len() * each,
        hit_tokens: hit * each,
        sources: found.sources(),
        miss: (hit < chain.len()).then(|| miss(hub, chain, &chain.keys()[hit..])),
    })
}

/// `rest` has the keys after the hit. A window or a state is kept only at some of them.
fn miss(hub: &Hub, chain: &Chain, rest: &[Key]) -> Miss {
    let (state, name) = (hub.state.lock(), |tier: usize| hub.tiers[tier].name.to_string());
    let (obstacle, is_begun) = inspect(&state, chain, &rest[0]);
    if let Some((cause, tier)) = obstacle {
        return Miss { cause, tier: Some(name(tier)), seconds_ago: None };
    }
    // The search would take too long under the lock.
    let (departures, now) = (state.departures.clone(), state.index.now().real.as_secs());
    let ram = state.ram();
    drop(state);
    let ago = |second: u32| Some(now.saturating_sub(second.into()));
    let latest = departures.latest_of(&rest[..1]).or_else(|| departures.latest_of(rest));
    match latest.map(|latest| departures.behind(latest, ram)) {
        Some(Departure { cause, tier, second, .. }) => {
            Miss { cause, tier: tier.map(|tier| name(tier.into())), seconds_ago: ago(second) }
        }
        None if is_begun => Miss { cause: MissCause::Incomplete, ..Miss::default() },
        None => Miss { seconds_ago: ago(departures.complete_since()), ..Miss::default() },
    }
}

/// Why a tier that holds a part of the chunk does not serve it, and whether any part is served.
fn inspect(state: &State, chain: &Chain, key: &Key) -> (Option<(MissCause, usize)>, bool) {
    let (entries, mut is_begun) = (state.index.entries(), false);
    let groups =
        (0..chain.groups().len()).filter_map(|it| entries.find(&offset(*key, it as u8, 0)));
    for id in groups.flat_map(|id| entries.rank_ids(id.chunk)) {
        let (holders, overdue) = (entries.rank(id).confirmed(), state.index.overdue_in(id.chunk));
        let because = |cause, tiers: TierSet| tiers.fastest().map(|tier| (cause, tier));
        if (holders - overdue).meets(state.responsive()) {
            is_begun = true;
        } else if !holders.is_empty() {
            let obstacle = because(MissCause::Unreachable, holders - overdue);
            return (obstacle.or(because(MissCause::Expired, holders)), is_begun);
        }
    }
    (None, is_begun)
}
