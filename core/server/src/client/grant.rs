//! Buffers in the server's pool. A grant ends when its buffer drops, and not a moment before.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock, Weak},
};

use kvrack_backend::Placement;
use kvrack_memory::{Loan, View};

use crate::protocol::{Grant, NO_EXCHANGE, Outbox, Request};

/// The end of a smaller grant is not worth a system call of its own.
const LARGE: usize = 1 << 20;

/// Shared by a connection and its grants, so that the goodbye comes after the last of them.
pub(super) struct Holder {
    pub(super) outbox: Arc<Outbox>,
    epoch: u64,
    _lifeline: Option<OwnedFd>,
}

impl Holder {
    pub(super) fn new(outbox: Arc<Outbox>, epoch: u64, lifeline: Option<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { outbox, epoch, _lifeline: lifeline })
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.outbox.send(NO_EXCHANGE, &Request::Goodbye {});
    }
}

/// Ends one grant when it drops.
pub(super) struct Ticket {
    holder: Arc<Holder>,
    grant: u64,
    len: usize,
    /// The store to commit it to. Without one it is released.
    store: OnceLock<u64>,
}

impl Ticket {
    pub(super) fn commit_to(&self, store: u64) {
        let _ = self.store.set(store);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (id, request) = match self.store.get() {
            Some(store) => (*store, Request::Commit { grant: self.grant }),
            None => (NO_EXCHANGE, Request::Release { grant: self.grant }),
        };
        match self.len {
            LARGE.. => self.holder.outbox.send(id, &request),
            _ => self.holder.outbox.send_soon(id, &request),
        }
    }
}

pub(super) struct Granted {
    pub(super) index: usize,
    pub(super) memory: Loan<Arc<Ticket>>,
    pub(super) ticket: Weak<Ticket>,
}

impl Granted {
    /// Releases a grant that lies outside what is mapped.
    pub(super) fn new(
        holder: &Arc<Holder>,
        segments: &HashMap<u64, View>,
        &Grant { id, index, segment, offset, len }: &Grant,
    ) -> Option<Self> {
        let guard =
            Arc::new(Ticket { holder: holder.clone(), grant: id, len, store: OnceLock::new() });
        let ticket = Arc::downgrade(&guard);
        let at = Placement { epoch: holder.epoch, segment, offset };
        // SAFETY: the server lets no one write a granted chunk, or touch a granted slot, until it
        // hears from the ticket or the holder, or this process has exited.
        let memory = unsafe { segments.get(&segment)?.lend(at, len, guard)? };
        Some(Self { index, memory, ticket })
    }
}
