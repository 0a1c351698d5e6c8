//! From a YAML or TOML file to a tree of values.
//!
//! A syntax error gives its line and never quotes it, since the line may hold a secret.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use figment::{Figment, providers::Serialized};
use kvrack_backend::{Error, Result};
use serde_json::Value;
use toml_parser::{Source, lexer::TokenKind};

use super::{
    limits::{MAX_BYTES, MAX_VALUES, TOO_DEEP, TOO_LARGE, TOO_MANY},
    lmcache, machine, yaml,
};

/// The file's values, and the folder that its relative paths start at.
pub(super) fn read(path: &Path) -> Result<(Value, PathBuf)> {
    let text = read_text(path)?;
    lmcache::refuse(&text)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_toml = match extension.to_str() {
        Some("toml") => true,
        Some("yaml" | "yml" | "json") => false,
        _ => starts_as_toml(&text),
    };
    let value = if is_toml { parse_toml(&text) } else { parse_yaml(&text) };
    let value = value.map_err(|error| with_hint(error, &text, is_toml))?;
    // This sorts the keys, whose order in the file must not show in an error or in a backend's options.
    let value = Figment::from(Serialized::defaults(value)).extract();
    let value = value.map_err(|error| Error::config(error.kind.to_string()))?;

    // A pipe has no folder to speak of.
    let is_file = path.is_file() && !path.starts_with("/dev");
    let absolute = std::path::absolute(path).map_err(unreadable)?;
    match absolute.parent() {
        Some(folder) if is_file => Ok((value, folder.to_owned())),
        _ => Ok((value, machine::working_dir()?)),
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
    // A byte-order mark overrides the encoding, and is left out.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let problem = if text.contains('\0') {
        "has NUL bytes, as UTF-32 does and UTF-16 with no byte-order mark".to_owned()
    } else if is_malformed {
        let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        format!("line {}: not UTF-8", line_at(&text, offset))
    } else {
        return Ok(text.into_owned());
    };
    Err(Error::config(format!("{problem}; save the file as UTF-8")))
}

fn unreadable(error: io::Error) -> Error {
    Error::config(format!("cannot be read: {error}; give the path of a config file"))
}

/// Whether the first line that says anything is `[table]` or `key = value`.
fn starts_as_toml(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| matches!(line.matches(['[', '=', ':']).next(), Some("[" | "=")))
}

/// Adds a likely cause that no parser's message would reveal.
fn with_hint(error: Error, text: &str, is_toml: bool) -> Error {
    let hint = match (text.find('\u{a0}'), is_toml, starts_as_toml(text)) {
        (Some(offset), ..) => {
            format!("line {} has a no-break space; retype it as a plain one", line_at(text, offset))
        }
        (None, true, false) => "if this is YAML, end the file's name in .yaml".to_owned(),
        (None, false, true) => "if this is TOML, end the file's name in .toml".to_owned(),
        _ => return error,
    };
    Error::config(format!("{error} ({hint})"))
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

fn parse_yaml(text: &str) -> Result<Value> {
    match yaml::parse(text)? {
        Value::Null => Ok(Value::Object(Default::default())),
        keys @ Value::Object(_) => Ok(keys),
        _ => Err(Error::config("expected keys with values; start with `tiers:`")),
    }
}

fn parse_toml(text: &str) -> Result<Value> {
    if toml_values(text) > MAX_VALUES {
        return Err(Error::config(TOO_MANY));
    }
    toml::from_str(text).map_err(|error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let problem = match error.message() {
            "duplicate key" => "a key is given twice; keep one".to_owned(),
            message if message.contains("recurs") => TOO_DEEP.to_owned(),
            message => format!("{message}; correct the TOML there"),
        };
        Error::config(format!("line {line}: {problem}"))
    })
}

/// An upper bound on the keys and values that parsing would build. Each dot of `a.a.a` makes a
/// table, which takes about a KiB.
fn toml_values(text: &str) -> usize {
    let is_value = |kind| {
        use TokenKind::*;
        let is_text = matches!(kind, BasicString | MlBasicString | LiteralString | MlLiteralString);
        is_text || matches!(kind, Atom | Dot | LeftCurlyBracket | LeftSquareBracket)
    };
    Source::new(text).lex().filter(|token| is_value(token.kind())).count()
}
