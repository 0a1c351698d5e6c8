//! All that the command prints: results on standard output, notes and logs on standard error.
//!
//! Names, paths and messages come from files and plugins, so they go through [`plain`].

use std::{
    env,
    fmt::Display,
    io::{self, Write},
};

use kvrack_backend::{Error, ErrorKind, Result};
use serde::Serialize;
use tracing_subscriber::filter::LevelFilter;

use super::progress;

/// Prints a command's result as JSON, or else as the text that it displays as.
pub(super) fn report(result: &(impl Serialize + Display), json: bool) -> Result<()> {
    if !json {
        return print(&result.to_string());
    }
    let text = serde_json::to_string_pretty(result).map_err(|error| {
        Error::new(ErrorKind::Unsupported, format!("no JSON for this: {error}; leave out --json"))
    })?;
    print(&(text + "\n"))
}

/// Writes to standard output. A reader that has left, as `head` does, is no failure.
pub(super) fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::from(error).context("standard output"))
        }
        _ => Ok(()),
    }
}

/// Writes one line to standard error, above any progress bar.
pub(super) fn note(line: impl Display) {
    let line = plain(line) + "\n";
    // There is nowhere left to report that standard error is closed.
    let _ = progress::hidden(|| io::stderr().write_all(line.as_bytes()));
}

/// Text with everything escaped that a terminal would obey instead of showing.
pub(super) fn plain(text: impl Display) -> String {
    let mut shown = String::new();
    for c in text.to_string().chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// `276,491`.
pub(super) fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Sends the library's logs to standard error, from the level in `KVRACK_LOG`.
pub(super) fn start_logging() -> Result<()> {
    let level = match env::var_os("KVRACK_LOG").filter(|level| !level.is_empty()) {
        None => LevelFilter::WARN,
        Some(level) => level.to_string_lossy().parse().map_err(|_| {
            Error::config(format!(
                "KVRACK_LOG: unknown level {level:?}; use off, error, warn, info, debug or trace"
            ))
        })?,
    };
    let logs = tracing_subscriber::fmt().with_max_level(level).without_time().with_target(false);
    // A host program that already has a subscriber keeps it.
    let _ = logs.with_ansi(false).with_writer(|| Log).try_init();
    Ok(())
}

/// The subscriber writes each event in one call.
struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(event).trim());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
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
