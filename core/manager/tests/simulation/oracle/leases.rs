//! A leased chunk loads for a minute, unless a fault or a clear touches it or a tier is out.

use crate::{
    catalog::{CATALOG, RecordId},
    world::Millis,
};

const LEASE_TIME: Millis = 60_000;

pub(crate) struct Leases {
    /// By record: when it was last cleared, or a call last failed for it or found it spoiled.
    disturbed_at: Vec<Millis>,
    /// When the status last showed any tier that was not ready.
    outage_at: Millis,
    disk_outage_at: Millis,
}

impl Leases {
    pub(crate) fn new() -> Self {
        Self { disturbed_at: vec![0; CATALOG.records.len()], outage_at: 0, disk_outage_at: 0 }
    }

    pub(super) fn disturb(&mut self, record: RecordId, now: Millis) {
        self.disturbed_at[record] = now;
    }

    pub(super) fn saw_outage(&mut self, is_disk: bool, now: Millis) {
        self.outage_at = now;
        if is_disk {
            self.disk_outage_at = now;
        }
    }

    pub(crate) fn has_outage_since(&self, time: Millis) -> bool {
        self.outage_at >= time
    }

    pub(super) fn disk_was_ready_since(&self, time: Millis) -> bool {
        self.disk_outage_at < time
    }

    pub(super) fn is_undisturbed(&self, record: RecordId, since: Millis, now: Millis) -> bool {
        now < since + LEASE_TIME
            && self.disturbed_at[record] < since
            && !self.has_outage_since(since)
    }
}
