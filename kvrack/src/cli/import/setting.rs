//! LMCache's settings, and their values as the types that it gives them.

use std::{collections::BTreeMap, fmt::Display};

use kvrack_backend::{Error, Result};
use serde_json::Value;

use crate::cli::output;

pub(super) const PREFIX: &str = "LMCACHE_";
/// What LMCache's keys start with in vLLM's flag.
pub(super) const FLAG_PREFIX: &str = "lmcache.";
/// The only key of a value that Kubernetes takes from a place that is not in the files.
pub(super) const ELSEWHERE: &str = "valueFrom";
/// The characters, other than control characters, that a YAML file cannot hold.
const NOT_IN_YAML: [char; 2] = ['\u{fffe}', '\u{ffff}'];

/// The settings that nothing has used yet, by their keys in YAML: `local_cpu`, `extra_config.x`.
pub(super) struct Settings(pub(super) BTreeMap<String, Setting>);

impl Settings {
    pub(super) fn take(&mut self, key: &str) -> Option<Setting> {
        self.0.remove(key)
    }

    pub(super) fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.take(key).as_ref().map(Setting::flag).transpose()
    }

    pub(super) fn number(&mut self, key: &str) -> Result<Option<f64>> {
        self.take(key).as_ref().map(Setting::number).transpose()
    }

    pub(super) fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.take(key).as_ref().map(Setting::text).transpose()
    }
}

pub(super) struct Setting {
    /// Its key or variable, as written.
    pub(super) name: String,
    /// Its file, or the environment.
    pub(super) origin: String,
    pub(super) value: Value,
}

impl Setting {
    pub(super) fn key(&self) -> String {
        let name = self.name.to_lowercase();
        name.strip_prefix("lmcache_").or(name.strip_prefix(FLAG_PREFIX)).unwrap_or(&name).to_owned()
    }

    /// LMCache converts a value in vLLM's flag as it does a variable.
    pub(super) fn is_variable(&self) -> bool {
        self.name.starts_with(PREFIX) || self.name.starts_with(FLAG_PREFIX)
    }

    pub(super) fn is_from_yaml(&self) -> bool {
        !self.is_variable() && !self.name.starts_with("--")
    }

    pub(super) fn note(&self, text: impl Display) {
        note(format_args!("{}: {text}", self.name));
    }

    pub(super) fn mistake(&self, problem: impl Display) -> Error {
        Error::config(format!("{}: {}: {problem}", self.origin, self.name))
    }

    /// Charts and templates spell a missing value in these ways, but LMCache logs in with any word.
    pub(super) fn is_unset(&self) -> bool {
        let key = self.key();
        let is_login = key.ends_with("password") || key.ends_with("username");
        self.text().is_ok_and(|text| match &*text.to_lowercase() {
            "null" | "none" => self.value.is_null() || !is_login,
            text => text.is_empty(),
        })
    }

    pub(super) fn text(&self) -> Result<String> {
        match &self.value {
            Value::String(text) => Ok(unquoted(text.trim()).to_owned()),
            Value::Array(_) | Value::Object(_) => Err(self.mistake("expected a single value")),
            other => Ok(other.to_string()),
        }
    }

    /// The items of a list, or of text with commas.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let joined = match &self.value {
            Value::Array(items) => Option::<Vec<_>>::from_iter(items.iter().map(Value::as_str))
                .ok_or_else(|| self.mistake("expected a list of text"))?
                .join(","),
            _ => self.text()?,
        };
        Ok(items(&joined).map(str::to_owned).collect())
    }

    /// What it means as a boolean to a person, if anything.
    pub(super) fn switch(&self) -> Option<bool> {
        match self.text().ok()?.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }

    /// What it means as a boolean to LMCache, with a note where a person may have meant otherwise.
    pub(super) fn flag(&self) -> Result<bool> {
        let is_word = matches!(&*self.text()?.to_lowercase(), "yes" | "on");
        if self.is_unset() || (is_word && self.is_variable()) {
            self.note("counts as false, as it does in LMCache; write true to turn it on");
            return Ok(false);
        }
        let flag =
            self.switch().ok_or_else(|| self.mistake("is not a boolean; write true or false"))?;
        // LMCache takes a quoted "yes" for false and, for some keys, a quoted "false" for true.
        if self.value.is_string() && !self.is_variable() {
            self.note(format_args!(
                "counts as {flag}, but in quotes LMCache may take it for {}",
                !flag
            ));
        }
        Ok(flag)
    }

    pub(super) fn number(&self) -> Result<f64> {
        amount(self.literal(&self.text()?)?).ok_or_else(|| {
            self.mistake("write a number from 0 to a billion with no unit, such as 5 or 0.5")
        })
    }

    /// A part of the value that goes into the config, where it must mean what it meant here.
    pub(super) fn literal<'a>(&self, part: &'a str) -> Result<&'a str> {
        if part.contains('$') {
            let fix = "write it out, import `docker compose config`, or export the variables and give no file";
            Err(self.mistake(format_args!("has a $, which only a shell expands; {fix}")))
        } else if output::plain(part) != part || part.contains(NOT_IN_YAML) {
            Err(self.mistake("has a line break or another control character; check its quotes"))
        } else {
            Ok(part)
        }
    }
}

pub(super) fn note(text: impl Display) {
    output::note(format_args!("note: {text}"));
}

pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub(super) fn amount(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number| (0.0..=1e9).contains(number))
}

/// Docker leaves the quotes of an env file in the value, and LMCache takes them off.
fn unquoted(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}
