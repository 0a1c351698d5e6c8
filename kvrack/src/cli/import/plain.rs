//! The settings in a file that is no deployment: LMCache's YAML, variables, a script or vLLM's flag.

use std::path::Path;

use kvrack_backend::{Error, Result};
use kvrack_manager::config::read_text;
use serde_json::Value;

use super::{
    flags, left_out,
    setting::{PREFIX, Setting},
    variables, yaml,
};

pub(super) fn read(file: &Path) -> Result<String> {
    let text = read_text(file).map_err(|error| error.context(file.display()))?;
    // Text pasted from a web page has no-break spaces.
    Ok(text.replace('\u{a0}', " "))
}

pub(super) fn settings(text: &str, origin: &str) -> Result<Vec<Setting>> {
    let parsed = yaml::parse(text);
    let mut found = parsed.as_ref().map(|it| in_transfer_config(it, origin)).unwrap_or_default();
    let in_yaml = parsed.and_then(|value| entries(value, "", origin));
    // A value in LMCache's own YAML may look like an assignment.
    let is_yaml = in_yaml.iter().flatten().any(|setting| left_out::is_storage(&setting.name));
    if found.is_empty() && !is_yaml {
        found = variables::find(text, origin)?;
        found.extend(flags::find(text, origin)?);
    }
    if found.is_empty() {
        found = in_yaml.map_err(|error| error.context(origin))?;
    }
    if !found.iter().any(|setting| left_out::is_lmcaches(&setting.key())) {
        return Err(has_no_settings(origin));
    }
    Ok(found)
}

/// Whether a text that could be any program's has a line that sets LMCache's storage.
pub(super) fn has_storage(text: &str) -> bool {
    let starts = text.split(['\n', '{', ',']).filter_map(|line| line.split_once(':'));
    let mut keys = starts.map(|(key, _)| key.trim().trim_matches('"'));
    text.contains(PREFIX) || text.contains("\"LMCache") || keys.any(left_out::is_storage)
}

pub(super) fn has_no_settings(origin: &str) -> Error {
    Error::config(format!(
        "{origin}: has none of LMCache's settings; give a file with keys such as local_cpu at its \
         top, with LMCACHE_* variables, or with vLLM's --kv-transfer-config"
    ))
}

/// The file may be the value of vLLM's flag, or a file of flags for `vllm serve --config`.
fn in_transfer_config(document: &Value, origin: &str) -> Vec<Setting> {
    let given = ["kv-transfer-config", "kv_transfer_config"].iter().find_map(|it| document.get(it));
    match given {
        Some(Value::String(text)) => {
            flags::of_transfer(&serde_json::from_str(text).unwrap_or_default(), origin)
        }
        _ => flags::of_transfer(given.unwrap_or(document), origin),
    }
}

pub(super) fn entries(value: Value, section: &str, origin: &str) -> Result<Vec<Setting>> {
    let map = match value {
        Value::Object(map) => map,
        Value::Null => return Ok(Vec::new()),
        _ => return Err(Error::config("expected keys with values; write `key: value`")),
    };
    let entry = |(key, value): (String, Value)| Setting {
        name: section.to_owned() + key.trim(),
        origin: origin.to_owned(),
        value,
    };
    Ok(map.into_iter().map(entry).collect())
}
