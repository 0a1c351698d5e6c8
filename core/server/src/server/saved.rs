//! A session while it is paused, as plain data.
//!
//! A later kvrack reads these types from an earlier one, field by field. So a change to any of them
//! needs a new [`TAKE_OVER_VERSION`](crate::protocol::TAKE_OVER_VERSION). What is kept as JSON may
//! change as the protocol does.

use std::{ops::Range, time::Duration};

use kvrack_backend::Error;
use kvrack_manager::service::{SavedLease, SavedStore};
use serde::{Deserialize, Serialize};

use crate::protocol::Failure;

#[derive(Serialize, Deserialize)]
pub(super) struct SavedSession {
    pub(super) number: u64,
    /// A client that has not been welcomed yet has none.
    pub(super) account: Option<SavedAccount>,
    /// A client that has lost its socket, and still has grants, has none.
    pub(super) connection: Option<SavedConnection>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedAccount {
    /// A `ClientStatus` as JSON.
    pub(super) status: String,
    pub(super) grants: Vec<SavedGrant>,
    pub(super) granted: u64,
    pub(super) segments: Vec<u64>,
    pub(super) pool_bytes: u64,
    pub(super) loss: Option<SavedError>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedGrant {
    pub(super) id: u64,
    pub(super) index: usize,
    /// The number of its store, if it is a slot.
    pub(super) store: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedConnection {
    /// The requests that have had no answer, and then the bytes that have not been read as requests.
    pub(super) unread: Vec<u8>,
    /// Each part with whether a descriptor goes with it.
    pub(super) unsent: Vec<(Vec<u8>, bool)>,
    pub(super) leases: Vec<(u64, SavedLease)>,
    pub(super) transfers: Vec<(u64, SavedTransfer)>,
    /// The exchanges that followed the events.
    pub(super) feeds: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedTransfer {
    pub(super) way: SavedWay,
    pub(super) rest: Range<usize>,
    pub(super) chunk_bytes: usize,
    pub(super) max_wait: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum SavedWay {
    Load(SavedLease),
    Store(SavedStore),
    Refused(SavedError),
}

/// A [`Failure`] as JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedError(String);

impl From<Error> for SavedError {
    fn from(error: Error) -> Self {
        Self(serde_json::to_string(&Failure::from(error)).unwrap_or_default())
    }
}

impl From<SavedError> for Error {
    fn from(SavedError(json): SavedError) -> Self {
        serde_json::from_str::<Failure>(&json).map_or_else(|_| Self::input(json), Self::from)
    }
}
