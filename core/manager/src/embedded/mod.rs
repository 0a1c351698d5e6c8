//! The manager in this process.

mod clear;
pub(crate) mod feed;
mod hand_down;
mod lease;
mod lenders;
mod listing;
mod load;
mod resize;
mod room;
mod snapshot;
mod store;
mod survey;
mod verify;

use std::{collections::HashSet, ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Error, ErrorKind, Hint, Key, Result, Storage, async_trait};
use kvrack_memory::Pool;
use tokio::sync::OnceCell;

use self::{feed::Feed, lease::Lease, listing::Listing, store::Store, survey::Survey};
use crate::{
    Chain, Namespace, Resized, Scope, Status, Verified, Wait,
    hub::{Hub, closed},
    service::{Generation, Glimpse, Leased, Service, Storing},
    state::State,
    tier::Tier,
};

pub(crate) struct Embedded {
    hub: Arc<Hub>,
    closed: OnceCell<Result<()>>,
}

impl Embedded {
    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        Self { hub, closed: OnceCell::new() }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.hub.begin_closing(&mut self.hub.state.lock());
    }
}

#[async_trait]
impl Service for Embedded {
    async fn lookup(&self, chain: &Chain) -> Box<dyn Leased> {
        if let Some(survey) = Survey::begin(&self.hub, chain) {
            survey.of_prefix().await;
        }
        Box::new(Lease::look_up(&self.hub, chain))
    }

    async fn claim(&self, part: &Chain, range: Range<usize>, is_use: bool) -> Box<dyn Leased> {
        if let Some(survey) = Survey::begin(&self.hub, part) {
            survey.of_part(range.clone()).await;
        }
        Box::new(Lease::claim(&self.hub, part, range, is_use))
    }

    fn store(
        &self,
        part: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Box<dyn Storing>> {
        Ok(Box::new(Store::begin(&self.hub, part, range, chunk_bytes, wait)?))
    }

    async fn flush(&self) -> Result<()> {
        let flushed = flush(&self.hub, &mut self.hub.state.lock());
        flushed.await
    }

    async fn clear(&self, scope: Scope, shared: bool) -> Result<()> {
        clear::clear(&self.hub, &scope, shared).await
    }

    async fn resize(&self, tier: &str, capacity: u64, patience: Duration) -> Result<Resized> {
        resize::resize(&self.hub, tier, capacity, patience).await
    }

    async fn verify(&self, progress: &mut (dyn FnMut(u64, u64) + Send)) -> Result<Vec<Verified>> {
        verify::verify(&self.hub, progress).await
    }

    async fn status(&self) -> Result<Status> {
        Ok(Status::of(&self.hub))
    }

    async fn close(&self) -> Result<()> {
        let close = || async {
            self.hub.runtime.spawn(close(self.hub.clone())).await.map_err(|_| closed())?
        };
        self.closed.get_or_init(close).await.clone()
    }

    async fn generation(&self, chain: &Chain) -> Option<Generation> {
        let cleared = self.hub.state.lock().marks.of(chain.namespace.owner);
        Some(Generation { epoch: self.hub.pool.epoch(), cleared })
    }

    async fn hint(&self, keys: &[Key], hint: Hint) {
        lenders::hint(&self.hub, keys, hint).await;
    }

    async fn glimpse(
        &self,
        namespace: &Namespace,
        bytes: usize,
        seen: &mut HashSet<Key>,
        found: &mut (dyn FnMut(Glimpse) + Send),
    ) -> bool {
        Listing { hub: &self.hub, namespace, bytes, seen, found }.run().await
    }

    fn holds(&self, key: &Key) -> bool {
        self.hub.state.lock().index.find(key).is_some()
    }

    fn follow(&self, snapshots: bool) -> Option<Feed> {
        Some(Feed::new(self.hub.clone(), snapshots))
    }

    fn pool(&self) -> Option<&Pool> {
        Some(&self.hub.pool)
    }

    fn wants_staging(&self) -> bool {
        self.hub.tiers.iter().any(|tier| tier.info.takes_device_buffers)
    }
}

fn flush<'a>(hub: &'a Hub, state: &mut State) -> impl Future<Output = Result<()>> + use<'a> {
    // Taken now, so that two flushes at once both hear of a loss, and a later drop is left to a
    // later flush.
    let before: Vec<_> =
        state.lanes.iter().map(|lane| (lane.reported_losses, lane.totals.dropped_writes)).collect();
    let (flushes, was_closed) = (hub.queue_flushes(state, hub.all_tiers()), state.closed);
    async move {
        let mut outcome = if was_closed { Err(closed()) } else { Ok(()) };
        for (number, result) in flushes.await {
            let (tier, lane) = (&hub.tiers[number], &mut hub.state.lock().lanes[number]);
            let (reported, dropped) = before[number];
            let losses = dropped + lane.totals.failed_writes;
            lane.reported_losses = lane.reported_losses.max(losses);
            let complete = match losses - reported {
                0 => Ok(()),
                lost => {
                    let why =
                        lane.totals.last_error.as_deref().unwrap_or("it had no room for them");
                    Err(Error::new(ErrorKind::Io, format!("{lost} chunks were not written: {why}")))
                }
            };
            if tier.info.storage == Storage::Persistent {
                outcome = outcome.and(result.and(complete).map_err(|error| tier.blame(error)));
            }
        }
        outcome
    }
}

async fn close(hub: Arc<Hub>) -> Result<()> {
    hand_down::before_closing(&hub).await;
    let flushed = {
        let mut state = hub.state.lock();
        let flushed = flush(&hub, &mut state);
        hub.begin_closing(&mut state);
        flushed
    };
    let outcome = flushed.await.and(close_backends(&hub.tiers).await);
    let listeners = hub.state.lock().events.close();
    let _ = tokio::time::timeout(hub.patience(), listeners).await;
    outcome
}

/// Closes all of them, and gives the first error.
pub(crate) async fn close_backends(tiers: &[Tier]) -> Result<()> {
    let close = async |tier: &Tier| {
        let closed = tier.call(|backend| async move { backend.close().await }).await;
        closed.result.map_err(|error| tier.blame(error))
    };
    let mut outcome = Ok(());
    for tier in tiers {
        outcome = outcome.and(close(tier).await);
    }
    outcome
}
