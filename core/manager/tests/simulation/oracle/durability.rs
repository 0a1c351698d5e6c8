//! What a successful flush covered stays on the disk, for as long as nothing excuses its loss.
//!
//! A record is *accepted* by a store, *covered* by the next flush, and *owed* once that succeeds.

use crate::{
    catalog::{CATALOG, RecordId},
    clients::ClientId,
    setup::{Ending, Setup, holds_everything},
    world::Millis,
};

#[derive(Clone, Copy, Default)]
struct Standing {
    is_owed: bool,
    /// How the last life ended, if the record has been owed since before that.
    survived: Option<Ending>,
    /// When the latest store that accepted it began, if no flush has covered that yet.
    accepted: Option<Millis>,
    /// When the manager last had a reason to drop it.
    excused_at: Millis,
    has_failed_a_read: bool,
}

struct Flush {
    client: ClientId,
    /// The accepted records, each with the time when its store began.
    covers: Vec<(RecordId, Millis)>,
}

#[derive(Default)]
pub(crate) struct Durability {
    records: Vec<Standing>,
    /// Those that are running, the oldest first.
    flushes: Vec<Flush>,
    /// A loss is reported once. So no flush answers for a store that began before one failed.
    flush_failed_at: Millis,
    writes_always: bool,
    /// Whether the disk has no `ttl`, and has never answered `Full`.
    keeps_what_fits: bool,
    /// Since when its capacity has held every record.
    has_room_since: Option<Millis>,
}

impl Durability {
    pub(crate) fn new() -> Self {
        Self { records: vec![Standing::default(); CATALOG.records.len()], ..Self::default() }
    }

    pub(crate) fn survive(&mut self, ending: Ending) {
        for record in &mut self.records {
            let is_owed = record.is_owed;
            *record =
                Standing { is_owed, survived: is_owed.then_some(ending), ..Standing::default() };
        }
    }

    pub(crate) fn reopen(&mut self, setup: &Setup) {
        self.flushes.clear();
        self.flush_failed_at = 0;
        self.writes_always = setup.disk_write == "always";
        self.keeps_what_fits = setup.disk_ttl.is_none();
        self.has_room_since = holds_everything(setup.disk).then_some(0);
        if !self.keeps_what_fits || self.has_room_since.is_none() {
            self.owe_nothing();
        }
    }

    pub(crate) fn is_owed(&self, record: RecordId) -> bool {
        self.records[record].is_owed
    }

    pub(super) fn survived(&self, record: RecordId) -> Option<Ending> {
        self.records[record].survived
    }

    /// A store that `began` then has counted the record as taken, or as cached already.
    pub(crate) fn accept(&mut self, record: RecordId, began: Millis) {
        let accepted = &mut self.records[record].accepted;
        *accepted = Some(began).max(*accepted);
    }

    pub(crate) fn begin_flush(&mut self, client: ClientId) {
        let records = self.records.iter().enumerate();
        let covers = records.filter_map(|(record, it)| Some((record, it.accepted?))).collect();
        self.flushes.push(Flush { client, covers });
    }

    /// Gives the records that the client's flush answers for, if it had one running.
    pub(super) fn end_flush(
        &mut self,
        client: ClientId,
        succeeded: bool,
        now: Millis,
    ) -> Vec<RecordId> {
        let Some(position) = self.flushes.iter().position(|flush| flush.client == client) else {
            return Vec::new();
        };
        let Flush { covers, .. } = self.flushes.remove(position);
        if !succeeded {
            self.flush_failed_at = now;
        }
        // An earlier flush that is still running may be the one that reports a loss.
        let is_binding = succeeded && position == 0 && self.writes_always && self.keeps_what_fits;
        let Some(since) = self.has_room_since.filter(|_| is_binding) else { return Vec::new() };
        let since = since.max(self.flush_failed_at);
        let is_due = |(record, began): &(RecordId, Millis)| {
            *began > since.max(self.records[*record].excused_at)
        };
        covers.into_iter().filter(is_due).map(|(record, _)| record).collect()
    }

    pub(super) fn owe(&mut self, record: RecordId) {
        let record = &mut self.records[record];
        (record.is_owed, record.accepted) = (true, None);
    }

    /// The record was cleared, or the simulation has spoiled it.
    pub(crate) fn excuse(&mut self, record: RecordId, now: Millis) {
        let record = &mut self.records[record];
        (record.is_owed, record.survived, record.excused_at) = (false, None, now);
    }

    /// A record that keeps failing may be given up as a bad sector. One failure is not enough.
    pub(super) fn read_failed(&mut self, record: RecordId, now: Millis) {
        if std::mem::replace(&mut self.records[record].has_failed_a_read, true) {
            self.excuse(record, now);
        }
    }

    pub(super) fn disk_is_full(&mut self) {
        self.keeps_what_fits = false;
        self.owe_nothing();
    }

    pub(crate) fn begin_resize(&mut self, capacity: u64) {
        if !holds_everything(capacity) {
            self.has_room_since = None;
            self.owe_nothing();
        }
    }

    pub(crate) fn complete_resize(&mut self, capacity: u64, now: Millis) {
        if holds_everything(capacity) {
            self.has_room_since.get_or_insert(now);
        }
    }

    fn owe_nothing(&mut self) {
        self.records
            .iter_mut()
            .for_each(|record| (record.is_owed, record.survived) = (false, None));
    }
}
