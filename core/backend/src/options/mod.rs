//! Reads a section of a config into typed values, with errors that name the key and the fix.

mod secret;
mod values;

use std::{
    fmt::Display,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    time::Duration,
};

pub use secret::Secret;
use secret::Source::{File, Text};
use serde_json::{Map, Value};
pub use values::{did_you_mean, parse_size, resolve_path, show_size};

use crate::{Error, Result};

/// A reader over one section of a config.
///
/// Ask for every key, present or not, and then [`finish`](Self::finish): that refuses the keys
/// that nobody asked for. Keys and words ignore case, numbers may be quoted, and a key with no
/// value counts as absent.
///
/// ```
/// # fn main() -> kvrack_backend::Result<()> {
/// use kvrack_backend::Settings;
///
/// let settings = Settings::new("acme", None, serde_json::json!({"Fast": "yes", "token": "t0p"}));
/// let mut options = settings.options()?;
/// assert!(options.bool("fast", false)?);
/// assert_eq!(options.integer("lanes", 4, 1..=64)?, 4);
/// assert_eq!(options.secret("token")?.unwrap().reveal()?, "t0p");
/// assert_eq!(options.finish()?["token"], "<hidden>");
/// # Ok(()) }
/// ```
pub struct Options<'a> {
    section: String,
    base_dir: &'a Path,
    unread: Vec<(&'a str, &'a Value)>,
    shown: Map<String, Value>,
}

impl<'a> Options<'a> {
    /// A reader over `value`. Errors call it `section`, and relative paths start at `base_dir`.
    pub fn new(section: &str, value: &'a Value, base_dir: &'a Path) -> Result<Self> {
        let unread = match value {
            Value::Null => Vec::new(),
            Value::Object(map) => map.iter().map(|(key, value)| (key.as_str(), value)).collect(),
            other => {
                let found = values::kind_of(other);
                let error = Error::config(format!("expected keys with values, found {found}"));
                return Err(if section.is_empty() { error } else { error.context(section) });
            }
        };
        Ok(Self { section: section.to_owned(), base_dir, unread, shown: Map::new() })
    }

    /// An error about `key` in this section.
    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        Error::config(format!("{}: {problem}", self.name_of(key)))
    }

    /// The value as written, for a list or a section. It is left out of what `finish` shows.
    pub fn raw(&mut self, key: &str) -> Result<Option<&'a Value>> {
        self.shown.insert(key.to_owned(), Value::Null);
        let same = |(written, _): &mut (&str, _)| written.trim().eq_ignore_ascii_case(key);
        match self.unread.extract_if(.., same).collect::<Vec<_>>()[..] {
            [] | [(_, Value::Null)] => Ok(None),
            [(_, value)] => Ok(Some(value)),
            [(first, _), (second, _), ..] => {
                Err(self.error(key, format!("given twice, as {first:?} and {second:?}; keep one")))
            }
        }
    }

    /// Text.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        let text = self.parse(key, |text| Ok(text.to_owned()))?;
        self.show(key, text.clone());
        Ok(text)
    }

    /// Text that is never shown: the value of `key`, or what is in the file that `{key}_file` names.
    pub fn secret(&mut self, key: &str) -> Result<Option<Secret>> {
        let (text, file_key) = (self.text(key)?, format!("{key}_file"));
        self.show(key, text.as_ref().map(|_| secret::HIDDEN));
        match (text, self.path(&file_key)?) {
            (Some(_), Some(_)) => {
                Err(self.error(key, format!("is given with {file_key}; keep one")))
            }
            (None, Some(path)) => Ok(Some(Secret(File { option: self.name_of(&file_key), path }))),
            (text, None) => Ok(text.map(|text| Secret(Text(text)))),
        }
    }

    /// A URL or a list of them, shown as [`Secret::hide_in_url`] gives them.
    pub fn urls(&mut self, key: &str) -> Result<Vec<String>> {
        self.list(key, |text| Ok(text.trim().to_owned()), |url| Secret::hide_in_url(url))
    }

    /// `true`, `yes`, `on` or `1`; `false`, `no`, `off` or `0`.
    pub fn bool(&mut self, key: &str, default: bool) -> Result<bool> {
        let value = self.parse(key, values::parse_bool)?.unwrap_or(default);
        self.show(key, value);
        Ok(value)
    }

    /// A whole number within `range`.
    pub fn integer(&mut self, key: &str, default: u64, range: RangeInclusive<u64>) -> Result<u64> {
        let parse = |text: &str| values::parse_within(text, &range, "a whole number");
        let value = self.parse(key, parse)?.unwrap_or(default);
        self.show(key, value);
        Ok(value)
    }

    /// A number within `range`.
    pub fn number(&mut self, key: &str, default: f64, range: RangeInclusive<f64>) -> Result<f64> {
        let parse = |text: &str| values::parse_within(text, &range, "a number");
        let value = self.parse(key, parse)?.unwrap_or(default);
        self.show(key, value);
        Ok(value)
    }

    /// Bytes, written with a unit: `4GiB`, `4 GB`, `1.5t`.
    pub fn size(&mut self, key: &str) -> Result<Option<u64>> {
        let size = self.parse(key, parse_size)?;
        self.show(key, size.map(show_size));
        Ok(size)
    }

    /// A span of time, written with a unit: `2s`, `500 ms`.
    pub fn duration(&mut self, key: &str, default: Duration) -> Result<Duration> {
        let value = self.parse(key, values::parse_duration)?.unwrap_or(default);
        self.show(key, humantime::format_duration(value).to_string());
        Ok(value)
    }

    /// One of the words in `choices`, as its value. The first is the default.
    ///
    /// Where `true` and `false` are among the words, every spelling of a boolean names them.
    pub fn choice<T: Clone>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let words: Vec<&str> = choices.iter().map(|(word, _)| *word).collect();
        let index = self.parse(key, |text| values::parse_choice(text, &words))?.unwrap_or(0);
        let (word, value) = choices.get(index).ok_or_else(|| self.error(key, "has no choices"))?;
        self.show(key, *word);
        Ok(value.clone())
    }

    /// An absolute path, with `~` expanded.
    pub fn path(&mut self, key: &str) -> Result<Option<PathBuf>> {
        let base_dir = self.base_dir;
        let path = self.parse(key, |text| resolve_path(text, base_dir))?;
        self.show(key, path.as_ref().map(|path| path.to_string_lossy()));
        Ok(path)
    }

    /// One [`path`](Self::path), or a list of them.
    pub fn paths(&mut self, key: &str) -> Result<Vec<PathBuf>> {
        let base_dir = self.base_dir;
        self.list(key, |text| resolve_path(text, base_dir), |path| path.to_string_lossy().into())
    }

    /// Refuses any key that was not asked for, and gives the values in effect, fit to be shown.
    ///
    /// Call it before complaining of a missing key: a misspelt one is the better message.
    pub fn finish(&self) -> Result<Map<String, Value>> {
        if let Some((unknown, _)) = self.unread.first() {
            let known: Vec<&str> = self.shown.keys().map(String::as_str).collect();
            return Err(
                self.error(unknown, format!("unknown key; {}", did_you_mean(unknown, &known)))
            );
        }
        let mut shown = self.shown.clone();
        shown.retain(|_, value| !value.is_null());
        Ok(shown)
    }

    fn name_of(&self, key: &str) -> String {
        let dot = if self.section.is_empty() { "" } else { "." };
        format!("{}{dot}{}", self.section, key.escape_debug())
    }

    fn list<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> Result<T>,
        show: impl Fn(&T) -> String,
    ) -> Result<Vec<T>> {
        let (written, is_list) = match self.raw(key)? {
            None => return Ok(Vec::new()),
            Some(Value::Array(items)) => (items.as_slice(), true),
            Some(one) => (std::slice::from_ref(one), false),
        };
        let items = (written.iter().map(|value| parse(&values::scalar(value)?)))
            .collect::<Result<Vec<_>>>()
            .map_err(|error| self.error(key, error))?;
        let mut shown = items.iter().map(show);
        self.show(key, if is_list { Value::from_iter(shown) } else { shown.next().into() });
        Ok(items)
    }

    fn parse<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let parsed = self.raw(key)?.map(|value| parse(&values::scalar(value)?));
        parsed.transpose().map_err(|error| self.error(key, error))
    }

    fn show(&mut self, key: &str, value: impl Into<Value>) {
        self.shown.insert(key.to_owned(), value.into());
    }
}
