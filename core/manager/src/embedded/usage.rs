//! The parts of the status that go by model, by tenant and by pin.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    ops::Bound::{Excluded, Unbounded},
};

use kvrack_chunk::Owner;
use kvrack_index::{Holding, Holdings};

use crate::{
    activity::Counts,
    catalog::Catalog,
    hub::Hub,
    pins::Pin,
    status::{PinStatus, Status, Usage},
};

/// So many models and so many tenants get a row of their own.
const MAX_ROWS: usize = 64;
/// The holdings that are read in one hold of the lock.
const BATCH: usize = 1024;

type ModelNames = HashMap<u64, String>;

pub(super) fn add_to(status: &mut Status, hub: &Hub, catalog: &Catalog) {
    let names = catalog.model_names();
    let (activity, pins) = {
        let state = hub.state.lock();
        (state.activity.clone(), Vec::from_iter(state.pins.iter().map(|(pin, _)| pin.clone())))
    };
    let models = rows(hub, |it| &it.models, activity.models, |id| model_name(id, &names));
    status.by_model = with_rest(models, status);
    status.by_tenant =
        with_rest(rows(hub, |it| &it.tenants, activity.tenants, tenant_name), status);
    status.pins = pins.iter().map(|pin| pin_status(hub, pin, &names)).collect();
}

pub(super) fn pin_status(hub: &Hub, pin: &Pin, names: &ModelNames) -> PinStatus {
    let (namespace, state) = (pin.chain.namespace(), hub.state.lock());
    let (hit, ids) = state.index.peek(&pin.chain, state.pinning());
    let is_pinned =
        |id: &&_| state.pinning().iter().any(|it| state.index.space(it).pinned().contains(**id));
    let held = match ids.iter().take_while(is_pinned).count() {
        all if all == ids.len() => hit,
        some if ids.len() == hit => some,
        _ => 0,
    };
    PinStatus {
        id: pin.id.clone(),
        model: model_name(namespace.owner.model, names),
        tenant: tenant_name(namespace.owner.tenant),
        tokens: (pin.chain.len() * namespace.chunk_tokens()) as u64,
        held_tokens: (held * namespace.chunk_tokens()) as u64,
        expires: pin.expires.map(|time| time.as_secs()),
    }
}

fn model_name(id: u64, names: &ModelNames) -> String {
    names.get(&id).cloned().unwrap_or_else(|| format!("(unnamed {:08x})", id >> 32))
}

/// What the status calls the tenant with this id. A salt is a secret, and is not kept.
pub fn tenant_name(id: u64) -> String {
    if id == Owner::tenant_id(b"") { "(no salt)".into() } else { format!("{:08x}", id >> 32) }
}

/// The rows of those who hold the most, and the holdings of all others together.
fn rows(
    hub: &Hub,
    of: fn(&Holdings) -> &BTreeMap<u64, Holding>,
    mut counts: Counts,
    name: impl Fn(u64) -> String,
) -> (Vec<Usage>, Option<Holding>) {
    let (mut largest, mut rest, mut after) = (Vec::new(), None::<Holding>, Unbounded);
    let mut keep_largest = |rows: &mut Vec<(u64, Usage)>| {
        rows.sort_by_key(|(id, it)| (Reverse((it.bytes, it.looked_up_tokens)), *id));
        for (_, row) in rows.drain(MAX_ROWS.min(rows.len())..) {
            let rest = rest.get_or_insert_default();
            (rest.bytes, rest.records) = (rest.bytes + row.bytes, rest.records + row.chunks);
        }
    };
    let row = |id, Holding { bytes, records }, counts: &mut Counts| {
        let (_, tokens) = counts.remove(&id).unwrap_or_default();
        let (looked_up_tokens, hit_tokens, loaded_tokens) =
            (tokens.looked_up, tokens.hit, tokens.loaded);
        let name = String::new();
        (id, Usage { name, bytes, chunks: records, looked_up_tokens, hit_tokens, loaded_tokens })
    };
    loop {
        let batch: Vec<_> = {
            let state = hub.state.lock();
            let next = of(state.index.holdings()).range((after, Unbounded));
            next.take(BATCH).map(|(id, holding)| (*id, *holding)).collect()
        };
        let Some(&(last, _)) = batch.last() else { break };
        largest.extend(batch.into_iter().map(|(id, holding)| row(id, holding, &mut counts)));
        keep_largest(&mut largest);
        after = Excluded(last);
    }
    let without_chunks: Vec<_> = counts.keys().copied().collect();
    largest.extend(without_chunks.into_iter().map(|id| row(id, Holding::default(), &mut counts)));
    keep_largest(&mut largest);
    (largest.into_iter().map(|(id, row)| Usage { name: name(id), ..row }).collect(), rest)
}

/// Adds a row for those who have none, so that the rows add up to the `totals`.
fn with_rest((mut rows, rest): (Vec<Usage>, Option<Holding>), totals: &Status) -> Vec<Usage> {
    if let Some(Holding { bytes, records }) = rest {
        let left = |total: u64, of: fn(&Usage) -> u64| {
            rows.iter().map(of).fold(total, u64::saturating_sub)
        };
        rows.push(Usage {
            name: Usage::OTHERS.into(),
            bytes,
            chunks: records,
            looked_up_tokens: left(totals.looked_up_tokens, |it| it.looked_up_tokens),
            hit_tokens: left(totals.hit_tokens, |it| it.hit_tokens),
            loaded_tokens: left(totals.loaded_tokens, |it| it.loaded_tokens),
        });
    }
    rows
}
