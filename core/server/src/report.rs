//! What a server tells of itself and of its clients.

use std::{collections::BTreeMap, net::SocketAddr};

use kvrack_backend::Secret;
use kvrack_manager::{Config, Status, config::Source};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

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
    /// The same for configs that make the same cache.
    pub config_digest: String,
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

/// Covers tiers, pool and listeners. Where the file lies counts only if there may be a path that
/// starts there, so that containers can mount one config in different places.
pub(crate) fn digest(config: &Config) -> String {
    let tiers = config.tiers.iter().map(|tier| {
        let source = match &tier.source {
            Source::Type(name) => name.clone(),
            other => format!("{other:?}"),
        };
        let base = may_be_relative(&tier.options).then(|| config.base_dir.to_string_lossy());
        let times = (tier.timeout, tier.lookup_timeout);
        json!([
            tier.name,
            source,
            tier.capacity,
            tier.eviction,
            format!("{:?}", tier.quotas),
            (tier.write, tier.ttl),
            times,
            tier.read_only,
            without_secrets(&tier.options),
            base
        ])
    });
    let pool = &config.pool;
    let pool = json!([pool.staging, pool.preallocate, pool.hugepages, format!("{:?}", pool.numa)]);
    // Only where there are any, so that a client of an earlier version still agrees.
    let audits = config.tiers.iter().filter_map(|it| Some(json!([it.name, it.audit.as_ref()?])));
    let listeners = (config.listeners.iter())
        .map(|it| json!([format!("{:?}", it.source), without_secrets(&it.options)]));
    let mut all = Value::Array(tiers.chain([pool]).chain(audits).chain(listeners).collect());
    all.sort_all_objects();
    Sha256::digest(all.to_string()).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// The status shows the digest, against which a password could otherwise be guessed.
fn without_secrets(option: &Value) -> Value {
    let is_secret = |key: &str| {
        ["password", "secret", "token"].iter().any(|word| key.to_lowercase().contains(word))
    };
    match option {
        Value::String(text) if text.contains("://") => Secret::hide_in_url(text).into(),
        Value::Array(items) => items.iter().map(without_secrets).collect(),
        Value::Object(map) => {
            let open = map.iter().filter(|(key, _)| !is_secret(key));
            open.map(|(key, value)| (key.clone(), without_secrets(value))).collect()
        }
        other => other.clone(),
    }
}

fn may_be_relative(option: &Value) -> bool {
    match option {
        Value::String(text) => !text.starts_with('/'),
        Value::Array(items) => items.iter().any(may_be_relative),
        Value::Object(keys) => keys.values().any(may_be_relative),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_follows_the_options_but_not_their_secrets() {
        let of = |host: &str, secret: &str| {
            let options = json!({"url": [format!("redis://:{secret}@{host}")], "Password": secret});
            let tiers = [json!({"type": "valkey", "options": options})];
            digest(&Config::from_value(json!({"state_dir": "/state", "tiers": tiers})).unwrap())
        };
        assert_eq!(of("a", "one"), of("a", "other"));
        assert_ne!(of("a", "one"), of("b", "one"));
    }

    #[test]
    fn a_digest_follows_the_audit() {
        let of = |audit: Value| {
            let tiers = [json!({"type": "cpu", "audit": audit})];
            digest(&Config::from_value(json!({"state_dir": "/state", "tiers": tiers})).unwrap())
        };
        assert_eq!(of(json!("/log")), of(json!({"path": "/log"})));
        assert_ne!(of(json!("/log")), of(json!({"path": "/log", "read_back": true})));
        assert_ne!(of(json!("/log")), of(Value::Null));
    }
}
