//! What goes to standard error, as text or as JSON: the library's logs, and the command's notes.

use std::{
    env,
    io::{self, Write},
    time::SystemTime,
};

use kvrack_backend::{Error, Result};
use serde_json::json;
use tracing_subscriber::filter::LevelFilter;

use super::{
    output::{plain, plain_json},
    progress,
};

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
}

/// Sends the library's logs to standard error. As text they have the time only if `timed`.
pub(super) fn start(timed: bool) -> Result<()> {
    let format = Format::chosen()?;
    let logs = tracing_subscriber::fmt().with_max_level(level()?).with_ansi(false);
    let logs = logs.with_target(false).with_writer(move || format);
    // A host program that already has a subscriber keeps it.
    let _ = match format {
        Format::Json => {
            let flat = logs.json().flatten_event(true);
            flat.with_current_span(false).with_span_list(false).try_init()
        }
        Format::Text if timed => logs.try_init(),
        Format::Text => logs.without_time().try_init(),
    };
    Ok(())
}

/// Writes a line of the command's own, whatever the level. In JSON it looks like any other log.
pub(super) fn note(line: &str) {
    let Ok(Format::Json) = Format::chosen() else { return Format::Text.write_line(line) };
    let (level, message) = match line.split_once(": ") {
        Some(("error", message)) => ("ERROR", message),
        Some(("warning", message)) => ("WARN", message),
        _ => ("INFO", line),
    };
    let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let log = json!({"timestamp": timestamp, "level": level, "message": message});
    Format::Json.write_line(&log.to_string());
}

fn level() -> Result<LevelFilter> {
    let Some(level) = variable("KVRACK_LOG") else { return Ok(LevelFilter::WARN) };
    level.parse().map_err(|_| {
        Error::config(format!(
            "KVRACK_LOG: unknown level {level:?}; use off, error, warn, info, debug or trace"
        ))
    })
}

fn variable(name: &str) -> Option<String> {
    Some(env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

impl Format {
    fn chosen() -> Result<Self> {
        match variable("KVRACK_LOG_FORMAT") {
            None => Ok(Self::Text),
            Some(name) if name.eq_ignore_ascii_case("text") => Ok(Self::Text),
            Some(name) if name.eq_ignore_ascii_case("json") => Ok(Self::Json),
            Some(name) => Err(Error::config(format!(
                "KVRACK_LOG_FORMAT: unknown format {name:?}; use text or json"
            ))),
        }
    }

    /// Above any progress bar.
    fn write_line(self, line: &str) {
        let line = match self {
            Self::Text => plain(line),
            Self::Json => plain_json(line),
        } + "\n";
        // There is nowhere left to report that standard error is closed.
        let _ = progress::hidden(|| io::stderr().write_all(line.as_bytes()));
    }
}

/// The subscriber writes each event in one call.
impl Write for Format {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        self.write_line(String::from_utf8_lossy(event).trim());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
