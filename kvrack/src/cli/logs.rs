//! What goes to standard error, as text or as JSON: the library's logs, and the command's notes.

use std::{
    env,
    io::{self, Write},
    sync::{LazyLock, OnceLock},
    time::{Duration, SystemTime},
};

use indicatif::MultiProgress;
use kvrack_backend::{Error, Result};
use kvrack_log::{Log, Sink};
use serde_json::json;
use tracing_subscriber::filter::LevelFilter;

use super::escape::{plain, plain_json};

/// What a server has yet to write. Any other command waits for standard error.
static QUEUE: OnceLock<Log<Format>> = OnceLock::new();
/// The progress bars, which share standard error with the logs.
pub(super) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
}

/// Sends the library's logs to standard error. As text they have the time only in a server.
pub(super) fn start(is_server: bool) -> Result<()> {
    let format = Format::chosen()?;
    if is_server && QUEUE.get().is_none() {
        let _ = QUEUE.set(Log::start("standard error".into(), format)?);
    }
    let logs = tracing_subscriber::fmt().with_max_level(level()?).with_ansi(false);
    let logs = logs.with_target(false).with_writer(move || format);
    // A host program that already has a subscriber keeps it.
    let _ = match format {
        Format::Json => {
            let flat = logs.json().flatten_event(true);
            flat.with_current_span(false).with_span_list(false).try_init()
        }
        Format::Text if is_server => logs.try_init(),
        Format::Text => logs.without_time().try_init(),
    };
    Ok(())
}

/// Writes a line of the command's own, whatever the level. In JSON it looks like any other log.
pub(super) fn note(line: &str) {
    send(Format::chosen().unwrap_or(Format::Text).note(line));
}

/// Waits a little for a server's lines to be written.
pub(super) fn flush() {
    QUEUE.get().inspect(|queue| queue.flush(Duration::from_secs(3)));
}

fn send(line: String) {
    match QUEUE.get() {
        Some(queue) => _ = queue.push([line]),
        None => write_now(&line),
    }
}

/// Above any progress bar.
fn write_now(line: &str) {
    // There is nowhere left to report that standard error is closed.
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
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

    fn line(self, text: &str) -> String {
        match self {
            Self::Text => plain(text) + "\n",
            Self::Json => plain_json(text) + "\n",
        }
    }

    fn note(self, text: &str) -> String {
        let Self::Json = self else { return self.line(text) };
        let (level, message) = match text.split_once(": ") {
            Some(("error", message)) => ("ERROR", message),
            Some(("warning", message)) => ("WARN", message),
            _ => ("INFO", text),
        };
        let timestamp = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        self.line(&json!({"timestamp": timestamp, "level": level, "message": message}).to_string())
    }
}

impl Sink for Format {
    type Line = String;
    const MAX_LINES: usize = 1 << 14;

    fn bytes(line: &String) -> usize {
        line.len()
    }

    fn write(&mut self, lines: &[String]) -> io::Result<usize> {
        lines.iter().for_each(|line| write_now(line));
        Ok(lines.len())
    }

    fn report_loss(&mut self, count: u64) -> io::Result<()> {
        write_now(
            &self.note(&format!("warning: {count} log lines were dropped for a slow reader")),
        );
        Ok(())
    }
}

/// The subscriber writes each event in one call.
impl Write for Format {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        send(self.line(String::from_utf8_lossy(event).trim()));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
