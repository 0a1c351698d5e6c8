//! The cache's contents and then its changes, for one follower, at that follower's pace.

use std::{mem, sync::Arc, thread, time::Duration};

use kvrack_backend::{Change, Result};
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::{
    events::{Events, Holding, Position},
    hub::Hub,
    tier::{blocking, name_of},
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

/// A follower's place among the events.
pub struct Feed {
    pub(super) hub: Arc<Hub>,
    events: Events,
    /// Whether it begins with a snapshot, and has a new one after each loss.
    wants_snapshots: bool,
    /// How far all is accounted for, unless the first snapshot is yet to come.
    position: Option<Position>,
    /// What is left of a snapshot.
    unsent: Vec<Holding>,
}

impl Feed {
    pub(super) fn new(hub: Arc<Hub>, wants_snapshots: bool) -> Self {
        let events = hub.state.lock().events.clone();
        events.join();
        let position = (!wants_snapshots).then(|| events.end());
        Self { hub, events, wants_snapshots, position, unsent: Vec::new() }
    }

    /// Waits until there is something to tell. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Vec<Notice>> {
        if !self.unsent.is_empty() {
            return Ok(self.next_of_snapshot());
        }
        while let Some(position) = &mut self.position
            && let first = position.changes + 1
            && let Some(changes) = self.events.changes(position)
        {
            if !changes.is_empty() {
                return Ok((first..).zip(changes).map(|it| self.describe(it)).collect());
            }
            tokio::time::sleep(POLL).await;
        }
        self.start_over().await
    }

    /// Skips to the present.
    async fn start_over(&mut self) -> Result<Vec<Notice>> {
        let now =
            if self.wants_snapshots { self.take_snapshot().await? } else { self.events.end() };
        let (sequence, last) = (now.changes, self.position.replace(now));
        let lost = last.map(|last| Notice::Lost { sequence, count: sequence - last.changes });
        let snapshot = Notice::Snapshot { sequence, chunks: self.unsent.len() };
        Ok(lost.into_iter().chain(self.wants_snapshots.then_some(snapshot)).collect())
    }

    async fn take_snapshot(&mut self) -> Result<Position> {
        loop {
            let hub = self.hub.clone();
            if let Some(snapshot) =
                blocking(move || Snapshot::take(&hub, thread::yield_now)).await?
            {
                self.unsent = snapshot.holdings;
                return Ok(snapshot.position);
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

    fn describe(&self, (sequence, (change, holding)): (u64, (Change, Holding))) -> Notice {
        let chunk = self.place(holding);
        match change {
            Change::Removed(reason) => {
                Notice::Removed { sequence, chunk, reason: name_of(reason).into() }
            }
            _ => Notice::Stored { sequence, chunk },
        }
    }

    fn place(&self, Holding { tier, key, len }: Holding) -> Placement {
        let tier = self.hub.tiers[usize::from(tier)].name.to_string();
        Placement { tier, key: key.to_string(), bytes: len }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.events.leave();
    }
}
