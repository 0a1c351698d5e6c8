//! How large a config may be.

use kvrack_backend::{Error, Result};
use serde_json::Value;

pub(super) const MAX_BYTES: usize = 1 << 20;
pub(super) const MAX_VALUES: usize = 250_000;
pub(super) const MAX_DEPTH: usize = 32;
pub(super) const MAX_TIERS: usize = 16;

pub(super) const TOO_LARGE: &str =
    "over the limit of 1 MiB for a config, with aliases expanded; make it smaller";
pub(super) const TOO_MANY: &str =
    "over the limit of 1 MiB or 250,000 values, with aliases expanded; make it smaller";
pub(super) const TOO_DEEP: &str = "nested past the limit of 32 levels; flatten it";

/// Refuses a value that is too large or too deep, whichever way it arrived.
pub(super) fn check(value: &Value) -> Result<()> {
    if weigh(value, 0)? > MAX_BYTES { Err(Error::config(TOO_LARGE)) } else { Ok(()) }
}

/// The least number of bytes that could spell `value` without aliases.
fn weigh(value: &Value, depth: usize) -> Result<usize> {
    match value {
        Value::Array(_) | Value::Object(_) if depth == MAX_DEPTH => Err(Error::config(TOO_DEEP)),
        Value::Array(items) => items.iter().map(|item| Ok(1 + weigh(item, depth + 1)?)).sum(),
        Value::Object(map) => {
            map.iter().map(|(key, item)| Ok(key.len() + 1 + weigh(item, depth + 1)?)).sum()
        }
        Value::String(text) => Ok(text.len()),
        _ => Ok(1),
    }
}
