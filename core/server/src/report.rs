//! What a server tells of itself and of its clients.

use std::{collections::BTreeMap, net::SocketAddr};

use kvrack_manager::Status;
use serde::{Deserialize, Serialize};

/// How many namespaces are remembered for each client.
pub(crate) const MAX_NAMESPACES: usize = 16;
const MAX_FIELDS: usize = 64;
const MAX_FIELD_CHARS: usize = 512;

pub(crate) type Fields = BTreeMap<String, String>;

/// A server at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Which server it is.
    pub server: About,
    /// Its manager's counters.
    #[serde(flatten)]
    pub status: Status,
    /// Its clients, but for the one that asks.
    pub clients: Vec<ClientStatus>,
    /// The names of the models in [`Status::by_model`].
    pub models: Vec<String>,
}

impl Report {
    /// Whether a connected client has used the namespace with these fields lately.
    pub fn is_in_use(&self, fields: &BTreeMap<String, String>) -> bool {
        let fields = abridge(fields);
        self.clients.iter().any(|client| client.connected && client.namespaces.contains(&fields))
    }
}

/// What stays the same for as long as a server runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct About {
    /// Its version of kvrack.
    pub version: String,
    /// Its process, in its own PID namespace.
    pub pid: u32,
    /// Where it listens, as it sees the path.
    pub socket: String,
    /// Where it answers HTTP, if anywhere.
    pub http: Option<SocketAddr>,
    /// Its config's file, and the variables that changed it.
    pub config: String,
    /// Whether an engine has started it. If so, it gives way to a `kvrack serve` on its socket.
    pub started_by_engine: bool,
    /// The bytes of grants at which a client has to wait for more.
    pub grant_cap_bytes: u64,
}

/// One connection, or a process that has lost its connection and still holds grants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClientStatus {
    /// Its process, if the server's PID namespace shows it.
    pub pid: Option<u32>,
    /// The number of its user.
    pub uid: u32,
    /// The name of its user, or else the number.
    pub user: String,
    /// Whether its socket is open.
    pub connected: bool,
    /// The leases that it holds.
    pub leases: u64,
    /// The pool buffers that it may touch.
    pub grants: u64,
    /// Their length.
    pub granted_bytes: u64,
    /// Loads and stores that ended early because it stayed at its cap.
    pub capped_transfers: u64,
    /// The fields of the namespaces that it has begun to use most recently.
    pub namespaces: Vec<BTreeMap<String, String>>,
}

/// Cuts fields to what a report has room for. Doing it twice changes nothing.
pub(crate) fn abridge(fields: &Fields) -> Fields {
    let cut = |text: &String| text.chars().take(MAX_FIELD_CHARS).collect();
    fields.iter().take(MAX_FIELDS).map(|(name, value)| (cut(name), cut(value))).collect()
}
