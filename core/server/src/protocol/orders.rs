//! The messages of a reload and of a take-over. Their connection begins with an [`Order`] in place
//! of a hello, and is no session, so it is not among those that move.

use std::{net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::Failure;

/// Covers the [`Step`]s and all that is saved for a take-over. A server gives way only to a process
/// that asks for its own version, so a later kvrack has to go on reading the earlier ones.
pub(crate) const TAKE_OVER_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    /// Has the server read its config again.
    Reload {},
    /// Has the server start its own command again, to take over from it.
    Upgrade {},
    /// The sender is to replace the server.
    TakeOver { version: u32 },
}

/// What follows an order. In a take-over, the old and the new process take turns, in this order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    Offer(Offer),
    /// The new process has opened all that it can while the old one has its stores.
    Prepared {},
    /// The old process has closed its stores. The listener of its peers comes with it, if it has one.
    Released {},
    /// The new process has opened all its tiers.
    Opened {},
    /// The old process has paused. The image and its files come with it.
    Paused {},
    /// The new process is the server from the moment that it has written this.
    Serving {},
    /// Brings one descriptor for the next other step.
    File {},
    /// The answer to a reload.
    Reloaded(Reloaded),
    /// The answer to an upgrade.
    Upgraded {
        pid: u32,
    },
    /// Ends the exchange. It is also how a kvrack that knows no orders answers.
    Error(Failure),
}

/// What a new process has to know of the server before it opens anything.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) pid: u32,
    /// The folders that its tiers have locked.
    pub(crate) folders: Vec<PathBuf>,
    /// The device and the inode of its `state_dir`, if that exists.
    pub(crate) state_dir: Option<(u64, u64)>,
    pub(crate) socket_group: Option<u32>,
    pub(crate) http: Option<SocketAddr>,
    /// The same of its network namespace. In any other, its TCP listeners are of no use.
    pub(crate) network: Option<(u64, u64)>,
    pub(crate) has_huge_pages: bool,
}

/// What a reload has done.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reloaded {
    /// The config that the server has read.
    pub config: String,
    /// The names of the tiers that are new.
    pub added: Vec<String>,
    /// Those of the tiers that are gone.
    pub removed: Vec<String>,
    /// Those of the tiers whose keys or options differ.
    pub changed: Vec<String>,
    /// The chunks that have stayed in RAM.
    pub kept_chunks: u64,
    /// How long no client was served.
    pub pause_seconds: f64,
}
