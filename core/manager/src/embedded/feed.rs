//! The cache's contents and then its changes, for one follower, at that follower's pace.

use std::{mem, sync::Arc, thread, time::Duration};

use kvrack_backend::Result;
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::{
    hub::Hub,
    state::{Entry, Holding, name_of},
    tier::blocking,
};

/// The most notices in one batch.
const BATCH: usize = 1024;
/// How often a feed that has caught up looks again. Waking it instead would cost every store.
const POLL: Duration = Duration::from_millis(10);

/// One step of a feed. Its JSON is both a line of `kvrack events` and a part of the protocol.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Notice {
    /// The next `chunks` notices are all that the tiers held after the change numbered `sequence`.
    Snapshot {
        sequence: u64,
        chunks: usize,
    },
    Held(Placement),
    Stored {
        sequence: u64,
        #[serde(flatten)]
        chunk: Placement,
    },
    Removed {
        sequence: u64,
        #[serde(flatten)]
        chunk: Placement,
        reason: String,
    },
    /// This many changes are left out, up to the one numbered `sequence`.
    Lost {
        sequence: u64,
        count: u64,
    },
}

/// A chunk in a tier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Placement {
    pub tier: String,
    pub key: String,
    pub bytes: u32,
}

/// A follower's place in the journal.
pub struct Feed {
    pub(super) hub: Arc<Hub>,
    /// Whether it begins with a snapshot, and has a new one after each loss.
    wants_snapshots: bool,
    /// The number of the last change that is accounted for, unless the first snapshot is yet to come.
    sequence: Option<u64>,
    /// What is left of a snapshot.
    unsent: Vec<Holding>,
}

impl Feed {
    pub(super) fn new(hub: Arc<Hub>, wants_snapshots: bool) -> Self {
        let sequence = {
            let journal = &mut hub.state.lock().journal;
            journal.join();
            (!wants_snapshots).then(|| journal.sequence())
        };
        Self { hub, wants_snapshots, sequence, unsent: Vec::new() }
    }

    /// Waits until there is something to tell. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Vec<Notice>> {
        if !self.unsent.is_empty() {
            return Ok(self.next_of_snapshot());
        }
        while let Some(last) = self.sequence
            && let Some(changes) = self.changes_after(last)
        {
            if !changes.is_empty() {
                self.sequence = Some(last + changes.len() as u64);
                return Ok((last + 1..).zip(changes).map(|it| self.describe(it)).collect());
            }
            tokio::time::sleep(POLL).await;
        }
        self.start_over().await
    }

    fn changes_after(&self, sequence: u64) -> Option<Vec<Entry>> {
        Some(self.hub.state.lock().journal.after(sequence)?.take(BATCH).collect())
    }

    /// Skips to the present.
    async fn start_over(&mut self) -> Result<Vec<Notice>> {
        let sequence = match self.wants_snapshots {
            true => self.take_snapshot().await?,
            false => self.hub.state.lock().journal.sequence(),
        };
        let last = self.sequence.replace(sequence);
        let lost = last.map(|last| Notice::Lost { sequence, count: sequence - last });
        let snapshot = Notice::Snapshot { sequence, chunks: self.unsent.len() };
        Ok(lost.into_iter().chain(self.wants_snapshots.then_some(snapshot)).collect())
    }

    async fn take_snapshot(&mut self) -> Result<u64> {
        loop {
            let hub = self.hub.clone();
            if let Some(snapshot) =
                blocking(move || Snapshot::take(&hub, thread::yield_now)).await?
            {
                self.unsent = snapshot.holdings;
                return Ok(snapshot.sequence);
            }
        }
    }

    fn next_of_snapshot(&mut self) -> Vec<Notice> {
        let batch = match self.unsent.len().saturating_sub(BATCH) {
            0 => mem::take(&mut self.unsent),
            rest => self.unsent.split_off(rest),
        };
        batch.into_iter().map(|holding| Notice::Held(self.place(holding))).collect()
    }

    fn describe(&self, (sequence, (holding, removal)): (u64, Entry)) -> Notice {
        let chunk = self.place(holding);
        match removal {
            None => Notice::Stored { sequence, chunk },
            Some(reason) => Notice::Removed { sequence, chunk, reason: name_of(reason).into() },
        }
    }

    fn place(&self, Holding { tier, key, len }: Holding) -> Placement {
        let tier = self.hub.tiers[usize::from(tier)].name.to_string();
        Placement { tier, key: key.to_string(), bytes: len }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.hub.state.lock().journal.leave();
    }
}
