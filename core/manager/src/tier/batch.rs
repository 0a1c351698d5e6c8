//! Gathers a load's neighbouring reads or loans from one tier into calls.

use std::{mem, sync::Arc};

use kvrack_backend::{Key, Read};

use super::{CALL_BYTES, Flight, fly, loans::borrow};
use crate::{hub::Hub, service::Staging, state::State};

/// Its call starts when it is full, and when it drops.
pub(crate) struct Batch<'a> {
    hub: &'a Arc<Hub>,
    tier: usize,
    reads: Vec<(Read, Arc<Flight>)>,
    loans: Vec<(Key, Arc<Flight>)>,
    bytes: usize,
}

impl<'a> Batch<'a> {
    pub(crate) fn new(hub: &'a Arc<Hub>) -> Self {
        Self { hub, tier: 0, reads: Vec::new(), loans: Vec::new(), bytes: 0 }
    }

    pub(crate) fn read(
        &mut self,
        state: &mut State,
        tier: usize,
        read: Read,
        staging: Option<Arc<dyn Staging>>,
    ) -> Arc<Flight> {
        self.make_room(tier, read.into.len());
        let (read, flight) = Flight::book(state, tier, read, staging);
        self.reads.push((read, flight.clone()));
        flight
    }

    pub(crate) fn borrow(
        &mut self,
        state: &mut State,
        tier: usize,
        key: Key,
        len: usize,
    ) -> Arc<Flight> {
        self.make_room(tier, len);
        let flight = Flight::book_loan(state, tier, key);
        self.loans.push((key, flight.clone()));
        flight
    }

    /// Prepares for one more chunk, of `len` bytes from `tier`.
    fn make_room(&mut self, tier: usize, len: usize) {
        if self.tier != tier
            || self.bytes >= CALL_BYTES
            || self.reads.len() + self.loans.len() >= self.hub.tiers[tier].max_batch()
        {
            self.start();
        }
        self.tier = tier;
        self.bytes += len;
    }

    fn start(&mut self) {
        let Self { hub, tier, .. } = *self;
        self.bytes = 0;
        if !self.reads.is_empty() {
            hub.runtime.spawn(fly(hub.clone(), tier, mem::take(&mut self.reads)));
        }
        if !self.loans.is_empty() {
            hub.runtime.spawn(borrow(hub.clone(), tier, mem::take(&mut self.loans)));
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.start();
    }
}
