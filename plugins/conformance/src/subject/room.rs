//! How much the suite may write beside the records of others.

use std::collections::HashSet;

use kvrack_backend::{Cursor, Page, Storage};

use super::Subject;
use crate::report::{Outcome, require};

/// A shared store may evict to make room, and does not say how much it has left.
const SHARED_BUDGET: u64 = 4 << 20;

impl Subject<'_> {
    /// Whether records last, so that others' may be there.
    pub(crate) fn outlasts_close(&self) -> bool {
        matches!(self.info.storage, Storage::Persistent | Storage::Shared)
    }

    /// One step of a scan that has been `asked` from these cursors so far.
    pub(crate) async fn page(&self, cursor: Cursor, asked: &mut HashSet<Vec<u8>>) -> Outcome<Page> {
        require!(asked.insert(cursor.0.clone()), "a cursor is empty, or was given before");
        Ok(self.backend().scan(cursor).await.map_err(|error| error.context("scan"))?)
    }

    pub(crate) fn trust_scan(&self) {
        self.learnt.lock().is_scan_sound = true;
    }

    /// Whether a store that listed nothing is really empty.
    pub(crate) fn is_scan_sound(&self) -> bool {
        self.learnt.lock().is_scan_sound
    }

    /// Learns how much room others' records take, so that the suite's own push out none of them.
    pub(crate) async fn survey(&self) -> Outcome {
        let (mut next, mut asked, mut used) = (Some(Cursor::default()), HashSet::new(), 0_u64);
        while let Some(cursor) = next.filter(|_| used == 0 || !self.is_shared()) {
            let page = self.page(cursor, &mut asked).await?;
            let sizes = page.listings.iter().map(|it| self.info.footprint.of(it.len).max(1));
            (used, next) = (sizes.fold(used, u64::saturating_add), page.next);
            tokio::task::yield_now().await;
        }
        self.learnt.lock().used = used;
        if used > 0 {
            self.note(format!(
                "the store holds other records, so each check keeps under {} bytes; for all of \
                 the suite, give the tier an empty place",
                self.budget()
            ));
        }
        Ok(())
    }

    /// The bytes that one check may take.
    fn budget(&self) -> u64 {
        let used = self.learnt.lock().used;
        let budget = self.capacity.saturating_sub(used) / 4;
        if used > 0 && self.is_shared() { budget.min(SHARED_BUDGET) } else { budget }
    }

    pub(crate) fn is_in_use(&self) -> bool {
        self.learnt.lock().used > 0
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.info.storage == Storage::Shared
    }

    /// How many records of `len` bytes a check may hold at once.
    pub(crate) fn room_for(&self, len: usize) -> usize {
        let count = self.budget() / self.info.footprint.of(len).max(1);
        if len > self.info.max_payload { 0 } else { count.try_into().unwrap_or(usize::MAX) }
    }
}
