//! All that the command prints: results on standard output, notes and logs on standard error.
//!
//! Names, paths and messages come from files and plugins, so they go through [`plain`].

use std::{
    fmt::Display,
    io::{self, Write},
};

use kvrack_backend::{Error, ErrorKind, Result};
use serde::Serialize;

pub(super) use super::escape::plain;
use super::{escape::plain_json, logs};

/// Prints a command's result as JSON, or else as the text that it displays as.
pub(super) fn report(result: &(impl Serialize + Display), json: bool) -> Result<()> {
    if !json {
        return print(&result.to_string());
    }
    let text = serde_json::to_string_pretty(result).map_err(no_json)?;
    print(&text.lines().map(|line| plain_json(line) + "\n").collect::<String>())
}

/// One item of a stream of JSON.
pub(super) fn json_line(item: &impl Serialize) -> Result<String> {
    Ok(plain_json(&serde_json::to_string(item).map_err(no_json)?))
}

fn no_json(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::Unsupported, format!("no JSON for this: {error}; leave out --json"))
}

/// Writes to standard output. A reader that has left, as `head` does, is no failure.
pub(super) fn print(text: &str) -> Result<()> {
    offer(text).map(drop)
}

/// As [`print()`], and says whether the reader is still there.
pub(super) fn offer(text: &str) -> Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::from(error).context("standard output")),
    }
}

/// Writes one line to standard error.
pub(super) fn note(line: impl Display) {
    logs::note(&line.to_string());
}

/// `77.7%`.
pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", part as f64 / whole.max(1) as f64 * 100.0)
}

/// `276,491`.
pub(super) fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// What a table has in a tier's column `capacity`.
pub(super) fn capacity(bytes: Option<u64>, shared: bool, read_only: bool) -> String {
    let word = match (shared, read_only) {
        (_, true) => "read-only",
        (true, _) => "shared",
        _ => "-",
    };
    bytes.map_or(word.to_owned(), kvrack_backend::show_size)
}

/// `2.5 h` or `140 µs`, as the status page has it.
pub(super) fn roughly(seconds: f64) -> String {
    let units = [("d", 86_400.0), ("h", 3600.0), ("min", 60.0), ("s", 1.0), ("ms", 1e-3)];
    let (unit, length) = units.into_iter().find(|unit| seconds >= unit.1).unwrap_or(("µs", 1e-6));
    format!("{} {unit}", (seconds / length * 10.0).round() / 10.0)
}
