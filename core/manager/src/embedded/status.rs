//! Reads the manager's counters, at one moment.

use std::{collections::BTreeMap, mem};

use crate::{
    PoolStatus, Status, TierState, TierStatus,
    hub::Hub,
    state::{State, TierSet},
    tier::Tier,
};

impl Status {
    pub(super) fn of(hub: &Hub) -> Self {
        let notices: Vec<_> = hub.tiers.iter().map(|tier| tier.backend.info().notices).collect();
        let mut metrics: Vec<_> = hub.tiers.iter().map(metrics_of).collect();
        let mut state = hub.state.lock();
        let leases = state.index.live_leases() as u64;
        state.expire_all();
        let tiers =
            hub.tiers.iter().zip(notices).enumerate().map(|(number, (tier, mut notices))| {
                let direct = tier.info.takes_device_buffers.then(|| {
                    let detour = detour(hub, &state, number);
                    notices.extend(detour.clone());
                    detour.is_none()
                });
                let (lane, shelf) = (&state.lanes[number], &state.index.shelves[number]);
                TierStatus {
                    name: tier.name.to_string(),
                    backend: tier.type_name.clone(),
                    state: match (state.ready.contains(number), &lane.totals.last_error) {
                        (true, _) => TierState::Ready,
                        (false, None) => TierState::Recovering,
                        (false, Some(_)) => TierState::Bypassed,
                    },
                    capacity_bytes: (!tier.is_shared()).then_some(tier.capacity()),
                    shared: tier.is_shared(),
                    read_only: tier.read_only,
                    used_bytes: shelf.used,
                    chunks: shelf.chunks,
                    removed: lane.removals.status(),
                    queued_chunks: lane.queue.chunks(),
                    queued_bytes: lane.queue.bytes(),
                    read_latency: lane.reads.status(),
                    write_latency: lane.writes.status(),
                    direct,
                    notices,
                    metrics: mem::take(&mut metrics[number]),
                    audit: tier.audited.as_ref().map(|audited| audited.status()),
                    ..lane.totals.clone()
                }
            });
        let usage = hub.pool.usage();
        let pool = PoolStatus {
            capacity_bytes: usage.capacity,
            mapped_bytes: usage.mapped,
            used_bytes: usage.used,
            retiring_bytes: usage.retiring,
        };
        Self {
            leases,
            lost_events: state.events.lost,
            uptime_seconds: hub.opened.elapsed().as_secs_f64(),
            recent_errors: state.errors.status(),
            pool,
            tiers: tiers.collect(),
            ..state.totals
        }
    }
}

/// Why chunks go through the pool on their way between a device and a tier that takes its memory.
fn detour(hub: &Hub, state: &State, tier: usize) -> Option<String> {
    let takers = hub.tiers_where(|tier| !tier.read_only) & state.ready;
    let of_stores = takers & state.offered(takers, |_| false);
    let on_host = of_stores & hub.tiers_where(|tier| !tier.info.takes_device_buffers);
    let in_stores_way = on_host.fastest().filter(|_| !hub.tiers[tier].read_only);
    let in_loads_way = (takers & (TierSet::above(tier) | state.reusers_below(tier))).fastest();
    let ways = match (in_stores_way, in_loads_way) {
        (Some(_), Some(_)) => "stores and loads",
        (Some(_), None) => "stores",
        (None, _) => "loads",
    };
    let name = &hub.tiers[in_stores_way.or(in_loads_way)?].name;
    Some(format!("a GPU's {ways} go through the pool, since tier {name:?} takes its chunks there"))
}

/// Leaves out what neither JSON nor a metrics system could carry.
fn metrics_of(tier: &Tier) -> BTreeMap<String, f64> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let metrics = tier.backend.metrics().into_iter();
    metrics.filter(|(name, value)| is_name(name) && value.is_finite()).collect()
}
