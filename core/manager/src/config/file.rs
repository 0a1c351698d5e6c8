//! From a YAML or TOML file to a tree of values.
//!
//! A syntax error gives its line and never quotes it, since the line may hold a secret.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use figment::{Figment, providers::Format};
use kvrack_backend::{Error, Result};
use serde::de::{DeserializeOwned, Error as _, value::Error as SyntaxError};
use serde_json::{Map, Value};
use serde_saphyr::{Error as YamlError, NonFiniteFloatPolicy, budget::BudgetBreach};

use super::limits::{MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE};

/// The file's values, and the folder that its relative paths start at.
pub(super) fn read(path: &Path) -> Result<(Value, PathBuf)> {
    let text = read_text(path)?;
    super::lmcache::refuse(&text)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let value = match extension.to_str() {
        Some("toml") => parse::<Toml>(&text),
        Some("yaml" | "yml" | "json") => parse::<Yaml>(&text),
        _ => parse::<Toml>(&text).or_else(|_| parse::<Yaml>(&text)),
    };
    let value = value.map_err(|error| with_invisible_cause(error, &text))?;

    // A pipe has no folder to speak of.
    let is_file = path.is_file() && !path.starts_with("/dev");
    let absolute = std::path::absolute(path).map_err(unreadable)?;
    match absolute.parent() {
        Some(folder) if is_file => Ok((value, folder.to_owned())),
        _ => Ok((value, super::working_dir()?)),
    }
}

/// The text of a file that is within the limit for a config.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(unreadable)?;
    file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > MAX_BYTES {
        return Err(Error::config(TOO_LARGE));
    }
    decode(&bytes)
}

fn unreadable(error: io::Error) -> Error {
    Error::config(format!("cannot be read: {error}; give the path of a config file"))
}

/// UTF-8, or the UTF-16 that Windows tools write, without its byte-order mark.
fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = bytes.as_chunks().0.iter().copied().map(unit);
        char::decode_utf16(units)
            .collect::<Result<String, _>>()
            .map_err(|_| Error::config("is not valid text; save the file as UTF-8"))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).map_err(|error| {
            let line = line_at(rest, error.utf8_error().valid_up_to());
            Error::config(format!("line {line}: not UTF-8; save the file as UTF-8"))
        }),
    }
}

/// Text pasted from a web page has no-break spaces, which no parser's message would reveal.
fn with_invisible_cause(error: Error, text: &str) -> Error {
    let Some(offset) = text.find('\u{a0}') else { return error };
    let line = line_at(text.as_bytes(), offset);
    Error::config(format!("{error} (line {line} has a no-break space; retype it as a plain one)"))
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}

fn parse<F: Format>(text: &str) -> Result<Value> {
    Figment::from(F::string(text)).extract().map_err(|error| Error::config(error.kind.to_string()))
}

struct Toml;

impl Format for Toml {
    type Error = SyntaxError;
    const NAME: &'static str = "TOML";

    fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, SyntaxError> {
        toml::from_str(text).map_err(|error| {
            let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
            let problem = match error.message() {
                "duplicate key" => "a key is given twice; keep one".to_owned(),
                message if message.contains("recurs") => TOO_DEEP.to_owned(),
                message => format!("{message}; correct the TOML there"),
            };
            SyntaxError::custom(format!("line {line}: {problem}"))
        })
    }
}

struct Yaml;

impl Format for Yaml {
    type Error = SyntaxError;
    const NAME: &'static str = "YAML";

    fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, SyntaxError> {
        let map = match yaml(text).map_err(SyntaxError::custom)? {
            Value::Null => Map::new(),
            Value::Object(map) => map,
            _ => return Err(SyntaxError::custom("expected keys with values; start with `tiers:`")),
        };
        T::deserialize(Value::Object(map)).map_err(SyntaxError::custom)
    }
}

/// Any YAML value.
pub fn yaml(text: &str) -> Result<Value> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        // Whoever reads a key knows its type. Until then `no`, `007` and `.inf` are text.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let problem = Error::config(yaml_problem(&error));
        match error.location() {
            Some(at) => problem.context(format_args!("line {}", at.line())),
            None => problem,
        }
    })
}

fn yaml_problem(error: &YamlError) -> String {
    match error {
        YamlError::AliasError { error, .. } => yaml_problem(error),
        YamlError::Budget { breach: BudgetBreach::Depth { .. }, .. }
        | YamlError::AliasReplayStackDepthExceeded { .. } => TOO_DEEP.into(),
        YamlError::Budget { .. } | YamlError::AliasReplayLimitExceeded { .. } => TOO_LARGE.into(),
        YamlError::DuplicateMappingKey { key, .. } => {
            format!("the key {:?} is given twice; keep one", key.as_deref().unwrap_or_default())
        }
        YamlError::MultipleDocuments { .. } => "a second document starts; keep one".into(),
        YamlError::UnknownAnchor { .. } => {
            "an alias has no anchor; quote a value that starts with *".into()
        }
        YamlError::UnsupportedTag { .. } => {
            "a tag is unknown; quote a value that starts with !".into()
        }
        YamlError::ExternalMessage { msg, .. } if msg.contains("recursion") => TOO_DEEP.into(),
        YamlError::ExternalMessage { msg, .. } => {
            format!("{msg}; check the indentation (spaces only), brackets and quotes")
        }
        _ => "this is not plain YAML; write keys with text, numbers and lists".into(),
    }
}
