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
use serde_json::Value;
use toml_parser::{Source, lexer::TokenKind};

use super::{
    limits::{MAX_BYTES, MAX_VALUES, TOO_DEEP, TOO_LARGE, TOO_MANY},
    yaml::Yaml,
};

/// The file's values, and the folder that its relative paths start at.
pub(super) fn read(path: &Path) -> Result<(Value, PathBuf)> {
    let text = read_text(path)?;
    super::lmcache::refuse(&text)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_toml = match extension.to_str() {
        Some("toml") => true,
        Some("yaml" | "yml" | "json") => false,
        _ => looks_like_toml(&text),
    };
    let value = if is_toml { parse::<Toml>(&text) } else { parse::<Yaml>(&text) };
    let value = value.map_err(|error| with_cause(error, &text, is_toml))?;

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
    match decode(&bytes)? {
        text if text.contains('\0') => Err(Error::config(
            "has NUL bytes, as UTF-32 does and UTF-16 with no byte-order mark; save the file as UTF-8",
        )),
        text => Ok(text),
    }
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

/// Goes by the first line that says anything: `[table]` or `key = value`.
fn looks_like_toml(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| matches!(line.matches(['[', '=', ':']).next(), Some("[" | "=")))
}

/// Adds a cause that no parser's message would reveal.
fn with_cause(error: Error, text: &str, is_toml: bool) -> Error {
    let cause = if let Some(offset) = text.find('\u{a0}') {
        let line = line_at(text.as_bytes(), offset);
        format!("line {line} has a no-break space; retype it as a plain one")
    } else if is_toml && !looks_like_toml(text) && parse::<Yaml>(text).is_ok() {
        "this is YAML; end the file's name in .yaml".to_owned()
    } else if !is_toml && looks_like_toml(text) && parse::<Toml>(text).is_ok() {
        "this is TOML; end the file's name in .toml".to_owned()
    } else {
        return error;
    };
    Error::config(format!("{error} ({cause})"))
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
        if toml_values(text) > MAX_VALUES {
            return Err(SyntaxError::custom(TOO_MANY));
        }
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
