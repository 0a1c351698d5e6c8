//! What tiers that lend do besides a load: they take hints, and show how their records begin.

use kvrack_backend::{Buffer, Hint, Key, Record, Result};

use crate::{Namespace, chunk::Meta, hub::Hub, service::Glimpse, tier::blocking};

/// Passes a hint to each lending tier, for those of `keys` that it holds.
pub(super) async fn hint(hub: &Hub, keys: &[Key], hint: Hint) {
    for tier in hub.tiers_where(|tier| tier.info.lends_records).iter() {
        for batch in keys.chunks(hub.tiers[tier].max_batch()) {
            let records: Vec<_> = {
                let state = hub.state.lock();
                let is_held = |key: &&Key| {
                    !state.closed && (state.index.holders(key) & state.ready).contains(tier)
                };
                batch.iter().filter(is_held).map(|key| state.record_key(tier, *key)).collect()
            };
            if records.is_empty() {
                continue;
            }
            let call = hub.tiers[tier].call(|it| async move { it.hint(records, hint).await }).await;
            // Advice may be refused, but a tier that hangs is not waited for again.
            if call.overdue.is_some() {
                hub.state.lock().judge(tier, &[call.result], true);
            }
        }
    }
}

/// The first `bytes` of each record of `namespace` in the owned tiers that lend. It fails if one of
/// those cannot answer.
pub(super) async fn glimpse(
    hub: &Hub,
    namespace: &Namespace,
    bytes: usize,
) -> Result<Vec<Glimpse>> {
    let (mut glimpses, root) = (Vec::new(), namespace.root);
    for tier in hub.tiers_where(|tier| tier.info.lends_records && !tier.is_shared()).iter() {
        let mut written = Vec::new();
        {
            let state = hub.state.lock();
            if state.closed || !state.ready.contains(tier) {
                return Err(hub.tiers[tier].blame(state.unavailable(tier)));
            }
            for key in state.index.keys_of(namespace.owner, tier) {
                match state.unwritten(&key) {
                    Some(it) => glimpses.extend(of(&it.meta, &it.payload, root, bytes)),
                    None => written.push(key),
                }
            }
        }
        for keys in written.chunks(hub.tiers[tier].max_batch()).map(<[_]>::to_vec) {
            let look = move |lent: Result<Option<Record>>| {
                Ok(lent?.and_then(|Record { key, header, payload }| {
                    of(&Meta::decode(key, &header, payload.len()).ok()?.0, &payload, root, bytes)
                }))
            };
            let call = hub.tiers[tier].batch(keys.len(), |backend| async move {
                let lent = backend.borrow(keys).await;
                blocking(move || lent.into_iter().map(look).collect()).await
            });
            let call = call.await;
            let mut state = hub.state.lock();
            state.judge(tier, &call.result, call.overdue.is_some());
            if !state.ready.contains(tier) {
                return Err(hub.tiers[tier].blame(state.unavailable(tier)));
            }
            glimpses.extend(call.result.into_iter().flatten().flatten());
        }
    }
    Ok(glimpses)
}

fn of(meta: &Meta, payload: &Buffer, namespace: Key, bytes: usize) -> Option<Glimpse> {
    let start = payload.bytes().ok().filter(|_| meta.namespace == namespace)?.get(..bytes)?.into();
    Some(Glimpse { key: meta.key, parent: meta.parent.unwrap_or(namespace), len: meta.len, start })
}
