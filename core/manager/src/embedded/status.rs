//! Reads the manager's counters, at one moment.

use std::collections::BTreeMap;

use kvrack_backend::Result;
use kvrack_index::TierSet;

use super::usage;
use crate::{
    catalog::Catalog,
    expiry,
    hub::Hub,
    placement::{Cause, place},
    state::State,
    status::{PoolStatus, Status, TierState, TierStatus},
    tier::Tier,
};

pub(super) fn status(hub: &Hub, catalog: &Catalog) -> Result<Status> {
    let mut status = counters(hub)?;
    usage::add_to(&mut status, hub, catalog);
    Ok(status)
}

fn counters(hub: &Hub) -> Result<Status> {
    let own: Vec<_> =
        hub.tiers.iter().map(|tier| (tier.backend.info().notices, metrics_of(tier))).collect();
    let mut state = hub.state.lock();
    state.check_sound()?;
    expiry::expire_all(&mut state);
    let tiers = own.into_iter().enumerate().map(|(number, (notices, metrics))| {
        let status = tier_status(hub, &mut state, number);
        TierStatus { notices: [notices, status.notices].concat(), metrics, ..status }
    });
    let (tiers, usage) = (tiers.collect(), hub.pool.usage());
    let pool = PoolStatus {
        capacity_bytes: usage.capacity,
        mapped_bytes: usage.mapped,
        used_bytes: usage.used,
        retiring_bytes: usage.retiring,
    };
    Ok(Status {
        leases: state.index.live_leases() as u64,
        lost_events: state.events.lost(),
        uptime_seconds: state.index.now().real.as_secs_f64(),
        lock_holds: state.lock_holds.status(),
        recent_errors: state.errors.status(),
        pool,
        tiers,
        ..state.totals.clone()
    })
}

fn tier_status(hub: &Hub, state: &mut State, number: usize) -> TierStatus {
    let (tier, used_bytes) = (&hub.tiers[number], state.index.space(number).used());
    // A tier that has since grown well past that point has been given room.
    let full_early = &mut state.traffic[number].counters.full_early;
    full_early.take_if(|(then, _)| {
        used_bytes > *then + tier.capacity() / 10 || *then > tier.capacity() - tier.capacity() / 10
    });
    let full_early = full_early.clone().map(|(_, notice)| notice);
    let detour = tier.info.takes_device_buffers.then(|| detour(hub, state, number));
    let budget = tier.write_budget.and_then(|it| state.budgets.status(&state.index, number, it));
    let (write_budget, too_small) = budget.unzip();
    let traffic = &state.traffic[number];
    TierStatus {
        name: tier.name.to_string(),
        backend: tier.type_name.clone(),
        state: match (state.writable().contains(number), &traffic.counters.totals.last_error) {
            (true, _) => TierState::Ready,
            (false, None) => TierState::Recovering,
            (false, Some(_)) => TierState::Bypassed,
        },
        readable: state.readable().contains(number),
        capacity_bytes: (!tier.is_shared()).then_some(tier.capacity()),
        shared: tier.is_shared(),
        read_only: tier.read_only && !tier.is_peers,
        used_bytes,
        chunks: state.index.space(number).records(),
        pinned_bytes: state.index.space(number).pinned().bytes(),
        pin_limit_bytes: state.index.space(number).pinned().limit(),
        queued_chunks: traffic.queue.chunks() + traffic.debts.ranks,
        queued_bytes: traffic.queue.bytes() + traffic.debts.bytes,
        direct: detour.as_ref().map(Option::is_none),
        notices: detour
            .into_iter()
            .flatten()
            .chain(full_early)
            .chain(too_small.flatten())
            .collect(),
        write_budget,
        audit: tier.audited.as_ref().map(|audited| audited.status()),
        ..traffic.counters.status()
    }
}

/// Why chunks go through the pool on their way between a device and a tier that takes its memory.
fn detour(hub: &Hub, state: &State, tier: usize) -> Option<String> {
    let wanted =
        |cause, holders| place(&hub.tiers, cause, 1, holders, state.readable()) & state.writable();
    let on_host = hub.tiers_where(|tier| !tier.info.takes_device_buffers);
    let of_stores = wanted(Cause::Store { seen: TierSet::NONE }, TierSet::NONE) & on_host;
    let in_stores_way = of_stores.fastest().filter(|_| !hub.tiers[tier].read_only);
    let held = TierSet::only(tier);
    let in_loads_way =
        (wanted(Cause::Load { from: tier }, held) - wanted(Cause::Hit, held)).fastest();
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
