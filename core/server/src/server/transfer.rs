//! A client's load or store, which gives out its buffers in batches.

use std::{ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Buffer, Error, Result};
use kvrack_manager::{
    Lease, Slot, Store, Wait,
    service::{self, Loading, Restart, Storing},
};

use super::{
    account::Memory,
    budget::{Budget, Charge},
    saved::{SavedTransfer, SavedWay},
};

/// Copying a batch takes several times as long as asking for the next.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_CHUNKS: usize = 256;
/// A client that stays at its cap for longer than this is not just busy with its copies.
const COPY_TIME: Duration = Duration::from_millis(250);

pub(super) struct Transfer {
    way: Way,
    /// The chunks that have not been given out or passed over.
    rest: Range<usize>,
    /// A load learns this from its first chunk.
    chunk_bytes: usize,
    /// How long it waits at the client's cap.
    max_wait: Duration,
}

enum Way {
    Load { lease: Arc<Lease>, loading: Option<Box<dyn Loading>>, was_used: bool },
    Store(Box<dyn Storing>),
    Refused(Error),
}

impl Transfer {
    pub(super) fn load(lease: Arc<Lease>, chunks: Range<usize>, max_wait: Duration) -> Self {
        let rest = chunks.start..chunks.end.min(lease.chunks());
        let way = Way::Load { lease, loading: None, was_used: true };
        Self { way, rest, chunk_bytes: 0, max_wait }
    }

    pub(super) fn store(
        store: Store,
        rest: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
        max_wait: Duration,
    ) -> Self {
        let max_wait = if wait == Wait::Never { COPY_TIME } else { max_wait };
        Self { way: Way::Store(service::storing(store)), rest, chunk_bytes, max_wait }
    }

    pub(super) fn refused(error: Error) -> Self {
        Self { way: Way::Refused(error), rest: 0..0, chunk_bytes: 0, max_wait: Duration::ZERO }
    }

    /// What a load has read ahead is left behind, and is read again.
    pub(super) fn save(&self) -> Option<SavedTransfer> {
        let way = match &self.way {
            Way::Load { lease, .. } => SavedWay::Load(service::save_lease(lease)?),
            Way::Store(storing) => SavedWay::Store(storing.save()?),
            Way::Refused(error) => SavedWay::Refused(error.clone().into()),
        };
        let Self { chunk_bytes, max_wait, .. } = *self;
        Some(SavedTransfer { way, rest: self.rest.clone(), chunk_bytes, max_wait })
    }

    pub(super) fn resume(manager: &dyn Restart, saved: SavedTransfer) -> Result<Self> {
        let SavedTransfer { way, rest, chunk_bytes, max_wait } = saved;
        let way = match way {
            SavedWay::Load(lease) => {
                let lease = service::resume_lease(manager, &lease)?.into();
                Way::Load { lease, loading: None, was_used: true }
            }
            SavedWay::Store(store) => Way::Store(manager.resume_store(&store)?),
            SavedWay::Refused(error) => Way::Refused(error.into()),
        };
        Ok(Self { way, rest, chunk_bytes, max_wait })
    }

    pub(super) fn is_over(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn abandon(&mut self) {
        self.rest.start = self.rest.end;
    }

    /// What is there once the first read has ended. Unless it is `ahead` of need, that is at least
    /// one buffer, or the end.
    pub(super) async fn batch(
        &mut self,
        budget: &Arc<Budget>,
        ahead: bool,
        in_flight: usize,
    ) -> Vec<(Memory, Charge)> {
        let mut batch = Vec::new();
        if !ahead && !self.is_over() {
            match self.next(budget).await {
                Some(first) => batch.push(first),
                None => self.abandon(),
            }
        } else if !self.is_over() {
            batch.extend(self.next_ahead(budget, in_flight).await);
        }
        while !self.is_over()
            && batch.len() < BATCH_CHUNKS
            && batch.len() * self.chunk_bytes < BATCH_BYTES
            && let Some(charge) = budget.charge_ahead(self.chunk_bytes)
            && let Some(memory) = self.try_next()
        {
            batch.push((memory, charge));
        }
        batch
    }

    pub(super) fn commit(&mut self, slot: Slot) {
        if let Way::Store(storing) = &mut self.way {
            storing.commit(slot);
        }
    }

    pub(super) async fn finish(&mut self) -> Result<usize> {
        match &mut self.way {
            Way::Store(storing) => storing.finish().await,
            Way::Refused(error) => Err(error.clone()),
            Way::Load { .. } => Err(Error::input("only a store can be finished")),
        }
    }

    /// Pauses if it has not been asked since the last call, so that a client that stalls holds no
    /// more than its grants.
    pub(super) fn pause_if_idle(&mut self) {
        if let Way::Load { was_used, .. } = &mut self.way
            && !std::mem::take(was_used)
        {
            self.pause();
        }
    }

    async fn next(&mut self, budget: &Arc<Budget>) -> Option<(Memory, Charge)> {
        if let Way::Store(storing) = &mut self.way {
            let charge = budget.charge_or_refuse(self.chunk_bytes, self.max_wait).await?;
            let slot = storing.next().await?;
            return Some((self.give_slot(slot), charge));
        }
        // A read may be slow, so it is charged only once it is done.
        let buffer = self.loading()?.next().await?;
        let len = buffer.len();
        if let Some(charge) = budget.charge(len, COPY_TIME).await {
            return Some((self.give_chunk(buffer), charge));
        }
        // Other clients need the pool while this one waits.
        drop(buffer);
        self.pause();
        let charge = budget.charge_or_refuse(len, self.max_wait).await?;
        let buffer = self.loading()?.next().await?;
        Some((self.give_chunk(buffer), charge))
    }

    /// A GPU's link stays busy only with a second chunk queued behind the one that it copies. So
    /// that one counts as needed, however large chunks are and whatever else the client holds.
    async fn next_ahead(
        &mut self,
        budget: &Arc<Budget>,
        in_flight: usize,
    ) -> Option<(Memory, Charge)> {
        let charge = match (self.chunk_bytes, in_flight) {
            (0, _) => None,
            (len, 1) => budget.try_charge(len),
            (len, _) => budget.charge_ahead(len),
        }?;
        let memory = match self.loading() {
            Some(loading) => loading.next_ahead(in_flight).await.map(|it| self.give_chunk(it)),
            None => self.try_next(),
        };
        Some((memory?, charge))
    }

    /// Gives back what a load has read ahead. It goes on from the same chunk when it is next asked.
    fn pause(&mut self) {
        if let Way::Load { loading, .. } = &mut self.way {
            *loading = None;
        }
    }

    fn try_next(&mut self) -> Option<Memory> {
        match &mut self.way {
            Way::Store(storing) => storing.try_next().map(|slot| self.give_slot(slot)),
            _ if self.chunk_bytes == 0 => None,
            _ => self.loading()?.try_next().map(|buffer| self.give_chunk(buffer)),
        }
    }

    fn loading(&mut self) -> Option<&mut Box<dyn Loading>> {
        let Way::Load { lease, loading, was_used } = &mut self.way else { return None };
        *was_used = true;
        Some(loading.get_or_insert_with(|| service::loading(lease.load(self.rest.clone()))))
    }

    fn give_slot(&mut self, slot: Slot) -> Memory {
        self.rest.start = slot.index + 1;
        Memory::Slot(slot)
    }

    fn give_chunk(&mut self, buffer: Buffer) -> Memory {
        let index = self.rest.start;
        (self.rest.start, self.chunk_bytes) = (index + 1, buffer.len());
        Memory::Chunk { index, buffer }
    }
}
