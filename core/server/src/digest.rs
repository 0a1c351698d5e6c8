//! Tells whether two configs make the same cache.
//!
//! A digest covers resolved values, defaults included, so it means nothing to another version.

use kvrack_backend::Secret;
use kvrack_manager::Config;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// Covers tiers, pool, listeners and the number of keys. Where the file lies counts only if there may be a path that
/// starts there, so that containers can mount one config in different places.
pub(crate) fn digest(config: &Config) -> String {
    // Their `Debug` has every key but the options.
    let encryption = config.encryption.key_files.len();
    let keys = format!("{:?}", (&config.tiers, &config.pool, &config.listeners, encryption));
    let of_tiers = || config.tiers.iter().map(|tier| &tier.options);
    let options = of_tiers().chain(config.listeners.iter().map(|listener| &listener.options));
    let base = of_tiers().any(may_be_relative).then(|| config.base_dir.to_string_lossy());
    let mut all = json!([keys, Value::from_iter(options.map(without_secrets)), base]);
    all.sort_all_objects();
    Sha256::digest(all.to_string()).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// Every client is told the digest, against which a password could otherwise be guessed.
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
