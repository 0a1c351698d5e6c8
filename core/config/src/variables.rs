//! `KVRACK_*` variables: which key each one sets, and which are not meant for the config.

use std::{env, ffi::OsString, path::PathBuf};

use kvrack_backend::{Error, Result, did_you_mean, resolve_path};
use serde_json::{Map, Value, json};

use super::{limits::MAX_TIERS, machine::working_dir, tier, yaml};

const PREFIX: &str = "KVRACK_";
const SECTIONS: &[&str] = &[
    "config",
    "log",
    "log_format",
    "plugin_dirs",
    "state_dir",
    "server",
    "pool",
    "encryption",
    "tiers",
    "listeners",
];

/// What the environment says about the config.
#[derive(Default)]
pub(super) struct Variables {
    pub(super) config: Option<PathBuf>,
    pub(super) plugin_dirs: Vec<PathBuf>,
    /// In the order to apply them: a section before its keys, and tiers by rising position.
    pub(super) overrides: Vec<Override>,
}

/// One variable that sets one key.
pub(super) struct Override {
    pub(super) variable: String,
    /// The name in lower case, without the prefix.
    key: String,
    text: String,
}

impl Variables {
    pub(super) fn new(
        all: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self> {
        let mut found = Self::default();
        for (name, value) in all {
            let (variable, value) = (name.into().to_string_lossy().into_owned(), value.into());
            let Some(key) = variable.strip_prefix(PREFIX) else { continue };
            let key = key.to_lowercase().replace("__", "_");
            found.add(&variable, key, value).map_err(|error| error.context(&variable))?;
        }
        found.overrides.sort_by_cached_key(Override::order);
        Ok(found)
    }

    fn add(&mut self, variable: &str, key: String, value: OsString) -> Result<()> {
        let text = value.into_string().map_err(|_| Error::config("is not UTF-8; retype it"))?;
        // An env file with CRLF leaves the CR in each value.
        let text = text.trim().to_owned();
        match key.as_str() {
            // Templates leave a variable empty to mean that it is not set.
            _ if text.is_empty() => {}
            // The command's own, and those of a test harness.
            "log" | "log_format" => {}
            _ if key.starts_with("test_") || is_from_kubernetes(&key, &text) => {}
            "config" => self.config = Some(resolve_path(&text, &working_dir()?)?),
            "plugin_dirs" => {
                for dir in env::split_paths(&text).filter(|dir| !dir.as_os_str().is_empty()) {
                    self.plugin_dirs.push(resolve_path(&dir.to_string_lossy(), &working_dir()?)?);
                }
            }
            _ => {
                if let Some(Override { variable, .. }) =
                    self.overrides.iter().find(|other| other.key == key)
                {
                    return Err(Error::config(format!("{variable} sets the same key; unset one")));
                }
                self.overrides.push(Override { variable: variable.to_owned(), key, text });
            }
        }
        Ok(())
    }
}

/// Whether Kubernetes made it for a service named `kvrack`, or `kvrack-` and anything.
fn is_from_kubernetes(key: &str, text: &str) -> bool {
    if key.starts_with("port") || key.starts_with("service_") {
        return true;
    }
    let is_link = ["tcp://", "udp://", "sctp://"].iter().any(|scheme| text.starts_with(scheme));
    let is_of_port = ["_tcp", "_udp", "_sctp"].iter().any(|protocol| key.contains(protocol));
    let is_of_service = key.ends_with("_service_host") || key.contains("_service_port");
    !key.starts_with("tiers_")
        && (is_of_service
            || (key.ends_with("_port") && is_link)
            || (key.contains("_port_") && is_of_port))
}

impl Override {
    fn order(&self) -> (usize, String) {
        let position = match self.key.strip_prefix("tiers_") {
            None => 0,
            Some(rest) => position(rest).map_or(usize::MAX, |(index, _)| index.saturating_add(1)),
        };
        (position, self.key.clone())
    }

    pub(super) fn apply(&self, config: &mut Value) -> Result<()> {
        match (self.key.as_str(), self.key.split_once('_')) {
            ("state_dir", _) => *entry(config, "state_dir")? = self.text.as_str().into(),
            (section @ ("server" | "pool" | "encryption" | "tiers" | "listeners"), _) => {
                *entry(config, section)? = yaml::parse(&self.text)?;
            }
            (_, Some((section @ ("server" | "pool" | "encryption"), key))) => {
                *entry(entry(config, section)?, key)? = self.value();
            }
            (_, Some(("tiers", rest))) => self.apply_to_tier(entry(config, "tiers")?, rest)?,
            (key, _) => {
                let fix = did_you_mean(key, SECTIONS);
                return Err(Error::config(format!("unknown variable; after {PREFIX}, {fix}")));
            }
        }
        Ok(())
    }

    fn apply_to_tier(&self, tiers: &mut Value, rest: &str) -> Result<()> {
        if tiers.is_null() {
            *tiers = Value::Array(Vec::new());
        }
        let tiers = tiers.as_array_mut().ok_or_else(|| wrong_shape("a list"))?;
        let (index, key) = position(rest).map_or_else(|| by_name(tiers, rest), Ok)?;
        if index == tiers.len() && index < MAX_TIERS {
            tiers.push(Value::Null);
        }
        let count = tiers.len();
        let tier = tiers.get_mut(index).ok_or_else(|| {
            Error::config(format!("there are {count} tiers; count positions from 0, with no gap"))
        })?;
        match (key, key.strip_prefix("options_")) {
            (_, Some(option)) => *entry(entry(tier, "options")?, option)? = self.value(),
            ("audit", _) => *entry(tier, key)? = self.value(),
            _ if let Some(key) = key.strip_prefix("audit_") => {
                let audit = entry(tier, "audit")?;
                match audit {
                    Value::Bool(_) => *audit = Value::Null,
                    Value::String(path) => *audit = json!({"path": path}),
                    _ => {}
                }
                *entry(audit, key)? = self.value();
            }
            ("options" | "quotas", _) => *entry(tier, key)? = yaml::parse(&self.text)?,
            _ => *entry(tier, key)? = self.text.as_str().into(),
        }
        // A variable replaces the file's choice of backend, whichever way that was made.
        match key {
            "type" => *entry(tier, "library")? = Value::Null,
            "library" => *entry(tier, "type")? = Value::Null,
            _ => {}
        }
        Ok(())
    }

    /// A list or a section if it is written as one, and otherwise the very text.
    fn value(&self) -> Value {
        let structured = self.text.starts_with(['[', '{']).then(|| yaml::parse(&self.text).ok());
        structured.flatten().unwrap_or_else(|| self.text.as_str().into())
    }
}

/// Splits `1_capacity`.
fn position(rest: &str) -> Option<(usize, &str)> {
    let (index, key) = rest.split_once('_')?;
    Some((index.parse().ok()?, key))
}

/// Splits `nvme_capacity`. Names may hold underscores, so one that leaves a known key is preferred.
fn by_name<'a>(tiers: &[Value], rest: &'a str) -> Result<(usize, &'a str)> {
    let names: Vec<String> = tier::names(tiers)
        .iter()
        .map(|name| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_"))
        .collect();
    let is_known = |key: &str| {
        tier::KEYS.contains(&key) || key.starts_with("options_") || key.starts_with("audit_")
    };
    let splits = names.iter().enumerate().filter_map(|(index, name)| {
        Some((index, rest.strip_prefix(name.as_str())?.strip_prefix('_')?))
    });
    let (index, key) =
        splits.min_by_key(|(_, key)| (!is_known(key), key.len())).ok_or_else(|| {
            let names = names.join(", ").to_uppercase();
            Error::config(format!(
                "names no tier and key; write {PREFIX}TIERS_<tier>_<key>, \
             where <tier> is a position from 0 or one of: {names}"
            ))
        })?;
    if names.iter().filter(|name| Some(*name) == names.get(index)).count() > 1 {
        return Err(Error::config("fits more than one tier; give the position, from 0"));
    }
    Ok((index, key))
}

/// The value of `key` in `section`, in whatever case the file spells it. It is added if absent.
fn entry<'a>(section: &'a mut Value, key: &str) -> Result<&'a mut Value> {
    if section.is_null() {
        *section = Value::Object(Map::new());
    }
    let map = section.as_object_mut().ok_or_else(|| wrong_shape("keys with values"))?;
    let written = map.keys().find(|written| written.trim().eq_ignore_ascii_case(key)).cloned();
    Ok(map.entry(written.as_deref().unwrap_or(key)).or_insert(Value::Null))
}

fn wrong_shape(expected: &str) -> Error {
    Error::config(format!("the section that it changes is not {expected}; correct that first"))
}
