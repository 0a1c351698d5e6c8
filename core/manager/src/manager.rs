//! The handle through which everything is done.

use std::{fmt, ops::Range, sync::Arc};

use kvrack_backend::{Error, ErrorKind, Result, Storage};
use tokio::sync::OnceCell;

use crate::{
    Builder, Chain, Config, Lease, Status, Store, Verified, Wait,
    hub::{Hub, closed},
    identity::Owner,
    marks::Target,
    state::State,
    store::check_len,
    tier::{Tier, blocking, within},
    verify::verify,
};

/// What a [`clear`](Manager::clear) takes.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// Everything.
    All,
    /// The chunks of the model with this name.
    Model(String),
    /// The chunks that were stored with this salt.
    Tenant(Vec<u8>),
}

/// A cache of chunks over some tiers. A clone is another handle to the same cache.
///
/// It needs a tokio runtime with timers. [`close`](Self::close) it to know that all is written;
/// when the last handle drops, queued writes go on for as long as the runtime does.
#[derive(Clone)]
pub struct Manager(Arc<Handle>);

struct Handle {
    hub: Arc<Hub>,
    closed: OnceCell<Result<()>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.hub.begin_closing(&mut self.hub.state.lock());
    }
}

impl Manager {
    /// Starts to put a manager together. It knows no backend until it is given some.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    pub(crate) fn new(hub: Arc<Hub>) -> Self {
        Self(Arc::new(Handle { hub, closed: OnceCell::new() }))
    }

    /// Leases the longest prefix of `chain` that the tiers hold between them. It does no I/O.
    pub async fn lookup(&self, chain: &Chain) -> Lease {
        Lease::take(&self.0.hub, chain)
    }

    /// Begins to store the chunks of `range`, of `chunk_bytes` each, straight into the pool.
    pub fn store(
        &self,
        chain: &Chain,
        range: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
    ) -> Result<Store> {
        Store::begin(&self.0.hub, chain, range, chunk_bytes, wait)
    }

    /// Stores a copy of each chunk of `chain`, and says how many were accepted or cached already.
    pub async fn put(
        &self,
        chain: &Chain,
        chunks: &[impl AsRef<[u8]>],
        wait: Wait,
    ) -> Result<usize> {
        if chunks.len() != chain.len() {
            let (given, needed) = (chunks.len(), chain.len());
            return Err(Error::input(format!("{given} buffers were given for {needed} chunks")));
        }
        let lens: Vec<_> = chunks.iter().map(|chunk| chunk.as_ref().len()).collect();
        let runs: Vec<_> = lens.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())).collect();
        runs.iter().try_for_each(|(len, _)| check_len(&self.0.hub, *len))?;
        let first_len = lens.first().copied().unwrap_or(1);
        let (mut store, mut start) = (self.store(chain, 0..chain.len(), first_len, wait)?, 0);
        for (len, count) in runs {
            store.go_on(start..start + count, len);
            while let Some(mut slot) = store.next().await {
                slot.buffer.bytes_mut()?.copy_from_slice(chunks[slot.index].as_ref());
                store.commit(slot);
            }
            start += count;
        }
        Ok(store.accepted())
    }

    /// Waits until all that was committed before is written, and durable on persistent tiers.
    ///
    /// It fails if a persistent tier is bypassed, or has missed a chunk since the last flush.
    /// Storing such a chunk again writes it.
    pub async fn flush(&self) -> Result<()> {
        let flushed = flush(&self.0.hub, &mut self.0.hub.state.lock());
        flushed.await
    }

    /// Drops chunks for good: they do not return with a store that is under way, a late write, a
    /// tier that is bypassed now, or a restart.
    pub async fn clear(&self, scope: Scope) -> Result<()> {
        let target = match &scope {
            Scope::All => Target::All,
            Scope::Model(model) => Target::Model(Owner::model_id(model.as_bytes())),
            Scope::Tenant(salt) => Target::Tenant(Owner::tenant_id(salt)),
        };
        let hub = &self.0.hub;
        hub.state.lock().clear(target)?;
        let saved = within(hub.patience(), save_marks(hub.clone())).await.result;
        hub.settle(hub.all_tiers()).await;
        saved.map_err(|error| error.context("recording the clear in state_dir"))
    }

    /// Reads every record, and drops those that fail the check. `progress` hears how many chunks
    /// are done, and of how many.
    pub async fn verify(&self, progress: impl FnMut(u64, u64)) -> Result<Vec<Verified>> {
        verify(&self.0.hub, progress).await
    }

    /// The counters now.
    pub fn status(&self) -> Status {
        Status::of(&self.0.hub)
    }

    /// Flushes, closes the backends, and lets listeners hear the last events. From then on lookups
    /// miss and stores fail, through every handle.
    pub async fn close(&self) -> Result<()> {
        let close = async || {
            self.0.hub.runtime.spawn(close(self.0.hub.clone())).await.map_err(|_| closed())?
        };
        self.0.closed.get_or_init(close).await.clone()
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tiers: Vec<_> = self.0.hub.tiers.iter().map(|tier| &tier.name).collect();
        write!(f, "Manager({tiers:?})")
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

async fn save_marks(hub: Arc<Hub>) -> Result<()> {
    let files = hub.mark_files.lock().await;
    let (marks, paths) = (hub.state.lock().marks.clone(), files.clone());
    blocking(move || marks.save(&paths)).await?
}

async fn close(hub: Arc<Hub>) -> Result<()> {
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
