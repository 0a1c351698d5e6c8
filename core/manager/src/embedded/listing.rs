//! Shows how the records of a namespace begin, in the tiers that lend.

use std::collections::HashSet;

use kvrack_backend::{Buffer, ErrorKind, Key, Reason, Record, Result};

use crate::{
    Namespace,
    chunk::Meta,
    hub::Hub,
    service::Glimpse,
    state::STRIDE,
    tier::{Tier, blocking, is_lost},
};

pub(super) struct Listing<'a> {
    pub(super) hub: &'a Hub,
    pub(super) namespace: &'a Namespace,
    pub(super) bytes: usize,
    pub(super) seen: &'a mut HashSet<Key>,
    /// It is called outside the lock.
    pub(super) found: &'a mut (dyn FnMut(Glimpse) + Send),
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
                if state.closed || !state.ready.contains(tier) {
                    return false;
                }
                let mut keys = state.index.keys_of(self.namespace.owner, tier, first);
                let stride = keys.by_ref().take(STRIDE.min(hub.tiers[tier].max_batch()));
                for (_, key) in stride.filter(|(_, key)| !self.seen.contains(key)) {
                    match state.unwritten(&key) {
                        Some(chunk) => queued.push(chunk.clone()),
                        None => written.push(key),
                    }
                }
                next = keys.next().map(|(id, _)| id);
            }
            for chunk in queued {
                let glimpse = of(&chunk.meta, &chunk.payload, self.namespace.root, self.bytes);
                self.see(chunk.meta.key, glimpse);
            }
            if !written.is_empty() {
                is_complete &= self.read(tier, written).await;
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
        hub.state.lock().judge(tier, &call.result, call.overdue.is_some());
        let mut is_complete = true;
        for (key, result) in keys.into_iter().zip(call.result) {
            match result {
                Ok(glimpse) => self.see(key, glimpse),
                Err(error) if error.kind() == ErrorKind::Damaged => self.see(key, None),
                Err(error) => {
                    is_complete = false;
                    let mut state = hub.state.lock();
                    if state.index.holders(&key).contains(tier)
                        && is_lost(&mut state, tier, key, &error)
                    {
                        state.discard(tier, key, Reason::Damaged);
                    }
                }
            }
        }
        is_complete
    }

    fn see(&mut self, key: Key, glimpse: Option<Glimpse>) {
        self.seen.insert(key);
        if let Some(glimpse) = glimpse {
            (self.found)(glimpse);
        }
    }
}

fn of(meta: &Meta, payload: &Buffer, namespace: Key, bytes: usize) -> Option<Glimpse> {
    let start = payload.bytes().ok().filter(|_| meta.namespace == namespace)?.get(..bytes)?.into();
    Some(Glimpse { key: meta.key, parent: meta.parent.unwrap_or(namespace), len: meta.len, start })
}
