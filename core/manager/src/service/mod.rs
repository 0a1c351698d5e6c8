//! What stands behind a [`Manager`]. It is for kvrack's own crates, and may change.
#![allow(missing_docs)]

mod traits;

use std::{ops::Range, sync::Arc};

use kvrack_audit::Audit;
use kvrack_backend::{Backend, BufferMut, Key, Result};
use kvrack_chunk::{Chain, Namespace};
pub use kvrack_chunk::{Owner, Staging, chain_after, decode, encode, key_after, with_tail};
use kvrack_config::TierConfig;
pub use kvrack_index::LEASE_TIME;
pub use kvrack_policy::{Simulation, TOKEN_TIME, policies};

pub use self::traits::{
    Claim, Cleared, Generation, Leased, Loading, RecordHead, Restart, Service, Storing,
};
pub use crate::saved::{Checkpoint, SavedCache, SavedLease, SavedStore};
use crate::{
    api::{Lease, Load, Manager, Store},
    params::Slot,
};
pub use crate::{
    catalog::{Fields, MAX_FIELDS_BYTES, fields_bytes},
    embedded::{Feed, Notice, Placement, tenant_name},
    explanation::Source,
    pins::pin_id,
};

pub fn manager(service: impl Service) -> Manager {
    Manager(Arc::new(service))
}

/// `backend` under the audit of `tier`, if that has one.
pub fn audited(backend: Arc<dyn Backend>, tier: &TierConfig) -> Result<Arc<dyn Backend>> {
    let Some(config) = &tier.audit else { return Ok(backend) };
    Ok(Audit::open(&tier.name, config, tier.timeout)?.around(backend))
}

pub fn of(manager: &Manager) -> &dyn Service {
    &*manager.0
}

/// What stands before the first key of a chain.
pub fn root(namespace: &Namespace) -> Key {
    namespace.root
}

/// A [`Manager::claim`] that eviction counts as a use, of chunks that a lookup could not name.
pub async fn claim_as_use(manager: &Manager, part: &Chain, range: Range<usize>) -> Lease {
    claim(manager, part, range, Claim { is_use: true, ..Claim::default() }).await
}

/// A [`Manager::claim`] whose loads the caller [counts](Service::count_loaded).
pub async fn claim_uncounted(manager: &Manager, part: &Chain, range: Range<usize>) -> Lease {
    claim(manager, part, range, Claim { is_uncounted: true, ..Claim::default() }).await
}

pub async fn claim(manager: &Manager, part: &Chain, range: Range<usize>, claim: Claim) -> Lease {
    manager.claim_with(part, range, claim).await
}

pub fn sources(lease: &Lease) -> Vec<Source> {
    lease.held.sources()
}

pub fn loading(load: Load) -> Box<dyn Loading> {
    load.0
}

pub fn storing(store: Store) -> Box<dyn Storing> {
    store.0
}

pub fn save_lease(lease: &Lease) -> Option<SavedLease> {
    lease.held.save()
}

/// A lease that keeps what a `saved` one kept, as far as RAM has it. It counts as no lookup.
pub fn resume_lease(manager: &dyn Restart, saved: &SavedLease) -> Result<Lease> {
    let chain = decode(&saved.chain)?;
    Ok(Lease::new(&chain, manager.resume_lease(&chain, saved)))
}

/// The number of a slot's store.
pub fn store_of(slot: &Slot) -> u64 {
    slot.store
}

/// A slot of the store with this number.
pub fn slot(index: usize, buffer: BufferMut, store: u64) -> Slot {
    Slot { index, buffer, store }
}
