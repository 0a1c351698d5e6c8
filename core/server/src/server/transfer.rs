//! A client's load or store, which gives out its buffers in batches.

use std::{ops::Range, sync::Arc, time::Duration};

use kvrack_backend::{Buffer, Error, Result};
use kvrack_manager::{
    Lease, Slot, Store, Wait,
    service::{self, Loading, Storing},
};

use super::{
    account::Memory,
    budget::{Budget, Charge},
};

/// Copying a batch takes several times as long as asking for the next.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_CHUNKS: usize = 256;
/// How long a store that never waits for room still waits for its client's own copies to end.
const COPY_TIME: Duration = Duration::from_millis(250);

pub(super) struct Transfer {
    way: Way,
    /// The chunks that have not been given out or passed over.
    rest: Range<usize>,
    /// A load learns this from its first chunk.
    chunk_bytes: usize,
    /// How long it waits at the client's cap.
    patience: Duration,
}

enum Way {
    Load { lease: Arc<Lease>, loading: Option<Box<dyn Loading>>, was_used: bool },
    Store(Box<dyn Storing>),
    Refused(Error),
}

impl Transfer {
    pub(super) fn load(lease: Arc<Lease>, chunks: Range<usize>, patience: Duration) -> Self {
        let rest = chunks.start..chunks.end.min(lease.chunks());
        let way = Way::Load { lease, loading: None, was_used: true };
        Self { way, rest, chunk_bytes: 0, patience }
    }

    pub(super) fn store(
        store: Store,
        rest: Range<usize>,
        chunk_bytes: usize,
        wait: Wait,
        patience: Duration,
    ) -> Self {
        let patience = if wait == Wait::Never { COPY_TIME } else { patience };
        Self { way: Way::Store(service::storing(store)), rest, chunk_bytes, patience }
    }

    pub(super) fn refused(error: Error) -> Self {
        Self { way: Way::Refused(error), rest: 0..0, chunk_bytes: 0, patience: Duration::ZERO }
    }

    pub(super) fn is_over(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn abandon(&mut self) {
        self.rest.start = self.rest.end;
    }

    /// What is there now. Unless it is `ahead` of need, that is at least one buffer, or the end.
    pub(super) async fn batch(
        &mut self,
        budget: &Arc<Budget>,
        ahead: bool,
    ) -> Vec<(Memory, Charge)> {
        let mut batch = Vec::new();
        if !ahead && !self.is_over() {
            match self.next(budget).await {
                Some(first) => batch.push(first),
                None => self.abandon(),
            }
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

    /// Gives back what a load has read ahead, if it has not been used since the last call, so that
    /// a client that stalls holds no more than its grants.
    pub(super) fn rest_if_idle(&mut self) {
        if let Way::Load { loading, was_used, .. } = &mut self.way
            && !std::mem::take(was_used)
        {
            *loading = None;
        }
    }

    async fn next(&mut self, budget: &Arc<Budget>) -> Option<(Memory, Charge)> {
        let charge = budget.charge(self.chunk_bytes, self.patience).await?;
        if let Way::Store(storing) = &mut self.way {
            let slot = storing.next().await?;
            return Some((self.give_slot(slot), charge));
        }
        // A read may be slow, and the client's other transfers can use the room meanwhile.
        drop(charge);
        let buffer = self.loading()?.next().await?;
        let charge = budget.charge(buffer.len(), self.patience).await?;
        Some((self.give_chunk(buffer), charge))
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
