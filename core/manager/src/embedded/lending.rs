//! What only the tiers that lend can do: take hints, and show how the records of a namespace begin.

use std::collections::HashSet;

use kvrack_backend::{Buffer, ErrorKind, Hint, Key, Reason, Record, Result};
use kvrack_chunk::{Meta, Namespace, Stored};

use crate::{
    hub::Hub,
    io::is_lost,
    outage,
    service::RecordHead,
    state::BATCH,
    tier::{Access, Tier, blocking},
};

/// Passes a hint to each lending tier, for those of `keys` that it holds.
pub(super) async fn hint(hub: &Hub, keys: &[Key], hint: Hint) {
    for tier in hub.tiers_where(|tier| tier.info.lends_records).iter() {
        for batch in keys.chunks(hub.tiers[tier].max_batch()) {
            let records: Vec<_> = {
                let state = hub.state.lock();
                let is_held = |key: &&Key| {
                    !state.is_closed && (state.holders(key) & state.readable()).contains(tier)
                };
                batch.iter().filter(is_held).map(|key| state.record_key(tier, *key)).collect()
            };
            if records.is_empty() {
                continue;
            }
            let call = hub.tiers[tier].call(|it| async move { it.hint(records, hint).await }).await;
            // Advice may be refused, but a tier that hangs is not waited for again.
            if call.overdue.is_some() {
                outage::judge(&mut hub.state.lock(), tier, Access::Read, &[call.result], true);
            }
        }
    }
}

pub(super) struct Listing<'a> {
    pub(super) hub: &'a Hub,
    pub(super) namespace: &'a Namespace,
    pub(super) bytes: usize,
    pub(super) seen: &'a mut HashSet<Key>,
    /// It is called outside the lock.
    pub(super) found: &'a mut (dyn FnMut(RecordHead) + Send),
}

impl Listing<'_> {
    /// Says whether every record has now been seen.
    pub(super) async fn run(mut self) -> bool {
        let mut is_complete = true;
        for tier in self.hub.tiers_where(Tier::can_be_listed).iter() {
            is_complete &= self.list(tier).await;
        }
        is_complete
    }

    async fn list(&mut self, tier: usize) -> bool {
        let (hub, mut next, mut is_complete) = (self.hub, Some(0), true);
        while let Some(first) = next {
            let (mut queued, mut written) = (Vec::new(), Vec::new());
            {
                let state = hub.state.lock();
                if state.is_closed || !state.readable().contains(tier) {
                    return false;
                }
                let (entries, mut chunks) = (
                    state.index.entries(),
                    state.index.owned_by(self.namespace.owner, tier, first),
                );
                let ranks = chunks.by_ref().take(BATCH).flat_map(|chunk| entries.rank_ids(chunk));
                let held = ranks.filter(|id| {
                    // The first bytes of a compressed record are not its chunk's.
                    entries.rank(*id).holders().contains(tier)
                        && state.index.space(tier).stored(*id) == Stored::default()
                });
                for key in
                    held.filter_map(|id| entries.key(id)).filter(|key| !self.seen.contains(key))
                {
                    match state.unwritten(&key) {
                        Some(chunk) => queued.push(chunk.clone()),
                        None => written.push(key),
                    }
                }
                next = chunks.next().map(|chunk| chunk.0);
            }
            for chunk in queued {
                let head = of(&chunk.meta, &chunk.payload, self.namespace.root, self.bytes);
                self.see(chunk.meta.key, head);
            }
            for batch in written.chunks(hub.tiers[tier].max_batch()) {
                is_complete &= self.read(tier, batch.to_vec()).await;
            }
        }
        is_complete
    }

    /// Says whether none of `keys` is worth another try.
    async fn read(&mut self, tier: usize, keys: Vec<Key>) -> bool {
        let (hub, root, bytes, asked) = (self.hub, self.namespace.root, self.bytes, keys.clone());
        let look = move |lent: Result<Option<Record>>| {
            Ok(lent?.and_then(|Record { key, header, payload }| {
                of(&Meta::decode(key, &header, payload.len()).ok()?.0, &payload, root, bytes)
            }))
        };
        let call = hub.tiers[tier].batch(keys.len(), |backend| async move {
            let lent = backend.borrow(asked).await;
            blocking(move || lent.into_iter().map(look).collect()).await
        });
        let call = call.await;
        outage::judge(
            &mut hub.state.lock(),
            tier,
            Access::Read,
            &call.result,
            call.overdue.is_some(),
        );
        let mut is_complete = true;
        for (key, result) in keys.into_iter().zip(call.result) {
            match result {
                Ok(head) => self.see(key, head),
                Err(error) if error.kind() == ErrorKind::Damaged => self.see(key, None),
                Err(error) => {
                    is_complete = false;
                    let mut state = hub.state.lock();
                    if state.holders(&key).contains(tier) && is_lost(&mut state, tier, key, &error)
                    {
                        state.discard(tier, &key, Reason::Damaged);
                    }
                }
            }
        }
        is_complete
    }

    fn see(&mut self, key: Key, head: Option<RecordHead>) {
        self.seen.insert(key);
        if let Some(head) = head {
            (self.found)(head);
        }
    }
}

fn of(meta: &Meta, payload: &Buffer, namespace: Key, bytes: usize) -> Option<RecordHead> {
    let start = payload.bytes().ok().filter(|_| meta.namespace == namespace)?.get(..bytes)?.into();
    Some(RecordHead {
        key: meta.key,
        parent: meta.parent.unwrap_or(namespace),
        len: meta.len,
        start,
    })
}
