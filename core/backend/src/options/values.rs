//! Single values, as people type them.

use std::{
    fmt::Display,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use bytesize::ByteSize;
use serde_json::Value;

use crate::{Error, Result};

/// Bytes from text with a unit. `4GiB` is binary; `4 GB` and `4g` are decimal.
pub fn parse_size(text: &str) -> Result<u64> {
    let text = text.trim();
    if text.parse::<f64>().is_ok_and(f64::is_finite) {
        return Err(Error::config(format!(
            "{text} has no unit; write {text}GiB, {text}MiB or {text}B"
        )));
    }
    match text.parse::<ByteSize>() {
        // The parser saturates.
        Ok(ByteSize(bytes)) if bytes < 1 << 62 => Ok(bytes),
        Ok(_) => Err(Error::config(format!("{text:?} is too large for a size"))),
        Err(_) => {
            Err(Error::config(format!("{text:?} is not a size; write one like 4GiB or 1.5 TB")))
        }
    }
}

/// A size for people to read, such as `1.5 GiB`.
pub fn show_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string().replace(".0 ", " ")
}

/// An absolute path from one that may be relative to `base_dir` or start with `~`. `$$` is one `$`.
pub fn resolve_path(text: &str, base_dir: &Path) -> Result<PathBuf> {
    if text.is_empty() || text.contains('\0') {
        return Err(Error::config(format!("{text:?} is not a path")));
    }
    if let Some(fix) = slip_in_path(text) {
        return Err(Error::config(format!("{text:?} {fix}")));
    }
    let text = text.replace("$$", "$");
    let path = match Path::new(&text).strip_prefix("~") {
        Ok(rest) => std::env::home_dir()
            .ok_or_else(|| Error::config("there is no home folder for ~; write the full path"))?
            .join(rest),
        Err(_) => base_dir.join(text),
    };
    let absolute = std::path::absolute(&path)
        .map_err(|error| Error::config(format!("{}: {error}", path.display())))?;
    Ok(absolute.components().collect())
}

/// Almost any text is a path to Linux, so these would quietly become a folder beside the config.
fn slip_in_path(text: &str) -> Option<&'static str> {
    const WORDS: [&str; 8] = ["none", "null", "true", "false", "yes", "no", "on", "off"];
    let first = text.split('/').next()?;
    let unescaped = text.replace("$$", "_");
    if unescaped.split('/').any(|part| part.starts_with('$')) || unescaped.contains("${") {
        Some("has a variable, which is not expanded; write it out, or $$ for a $ in a name")
    } else if first.starts_with('~') && first != "~" {
        Some("starts with a ~ that is not expanded; write ~/ or the full path")
    } else if first.starts_with(['"', '\'', '“', '‘', '„', '[', '\u{200b}', '\u{feff}']) {
        Some("starts with a quote, a bracket or a hidden character; remove it, or start with ./")
    } else if first.eq_ignore_ascii_case("file:") {
        Some("is a URL; write the path alone")
    } else if WORDS.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        Some("is not a path; write one, or start with ./ if that is its name")
    } else {
        None
    }
}

/// The fix for a word that is not among the `known` ones: the closest, or else all of them.
pub fn did_you_mean(word: &str, known: &[&str]) -> String {
    // Likeness takes quadratic time, and nothing much longer than a known word is a slip.
    let word: String = word.trim().chars().take(64).collect::<String>().to_lowercase();
    let likeness = |other: &str| {
        let edits = strsim::normalized_damerau_levenshtein(&word, other);
        let overlaps = word.len() >= 3 && (other.contains(&word) || word.starts_with(other));
        if overlaps { edits.max(0.6) } else { edits }
    };
    let closest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match closest {
        None => "none is expected here".to_owned(),
        Some(closest) if likeness(closest) >= 0.6 => format!("did you mean {closest:?}?"),
        Some(_) => format!("use one of: {}", known.join(", ")),
    }
}

pub(super) fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "nothing",
        Value::Array(_) => "a list",
        Value::Object(_) => "keys with values",
        _ => "a single value",
    }
}

pub(super) fn scalar(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err(Error::config(format!("expected a single value, found {}", kind_of(value)))),
    }
}

pub(super) fn parse_bool(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err(Error::config(format!("{text:?} is not a boolean; write true or false"))),
    }
}

pub(super) fn parse_within<T>(text: &str, range: &RangeInclusive<T>, what: &str) -> Result<T>
where
    T: FromStr + PartialOrd + Display,
{
    let (low, high) = (range.start(), range.end());
    let value = plain_decimal(text).and_then(|plain| plain.parse().ok());
    (value.filter(|value| range.contains(value)))
        .ok_or_else(|| Error::config(format!("{text:?} is not {what} from {low} to {high}")))
}

/// Respells `1_000`, `0x40`, `0o17` and `0b11`. YAML hands them over as text, and so does a variable.
fn plain_decimal(text: &str) -> Option<String> {
    let text = text.to_ascii_lowercase();
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0o", digits)) => (digits, 8),
        Some(("0b", digits)) => (digits, 2),
        _ => (&*text, 10),
    };
    if digits.split('_').any(str::is_empty) {
        return None;
    }
    match (digits.replace('_', ""), radix) {
        (digits, 10) => Some(digits),
        (digits, _) => Some(u64::from_str_radix(&digits, radix).ok()?.to_string()),
    }
}

pub(super) fn parse_duration(text: &str) -> Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    let problem = match humantime::parse_duration(&text.to_lowercase()) {
        // Longer spans would overflow the deadlines made from them.
        Ok(duration) if duration <= YEAR => return Ok(duration),
        Ok(_) => format!("{text:?} is over the limit of a year"),
        Err(_) if text.parse::<f64>().is_ok_and(|number| number >= 0.0) => {
            format!("{text} has no unit; write {text}s or {text}ms")
        }
        Err(_) => format!("{text:?} is not a duration; write one like 2s or 500ms"),
    };
    Err(Error::config(problem))
}

pub(super) fn parse_choice(text: &str, words: &[&str]) -> Result<usize> {
    let find = |text: &str| words.iter().position(|word| word.eq_ignore_ascii_case(text));
    find(text).or_else(|| find(&parse_bool(text).ok()?.to_string())).ok_or_else(|| {
        Error::config(format!("unknown value {text:?}; {}", did_you_mean(text, words)))
    })
}
