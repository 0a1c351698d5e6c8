//! Writes log records to the pipe that `_logs.py` reads. It takes no lock and never waits, so it is
//! safe on any thread, with or without the GIL, and across a fork.

use std::{
    fs::File,
    io::Write,
    mem::ManuallyDrop,
    sync::atomic::{AtomicU64, Ordering},
};

use pyo3::prelude::*;
use tracing::{Event, Level, Metadata, Subscriber, level_filters::LevelFilter, span};
use tracing_subscriber::fmt::{
    FormatFields,
    format::{DefaultFields, Writer},
};

/// A write of up to this many bytes goes into a pipe whole or not at all.
const PIPE_BUF: usize = 4096;
/// JSON takes at most six bytes for a character.
const CHARACTERS_THAT_FIT: usize = (PIPE_BUF - 16) / 6;
const WARNING: u8 = 30;

/// One process's pipe.
pub(crate) struct Logs {
    /// `_logs.py` writes to it at exit, also if another thread's pipe has taken this one's place.
    pipe: ManuallyDrop<File>,
    dropped: AtomicU64,
}

impl Logs {
    /// `current` finds the logs of the process that calls it, which may be a forked child.
    pub(crate) fn start(py: Python<'_>, current: Current) -> PyResult<Self> {
        let descriptor = py.import("kvrack._logs")?.call_method0("start")?.extract()?;
        #[allow(unsafe_code)]
        // SAFETY: `start` has just opened it, and never closes it.
        let pipe = unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) };
        // A forked child has its parent's, which serves it as well.
        let _ = tracing::subscriber::set_global_default(ToPython(current));
        Ok(Self { pipe: ManuallyDrop::new(pipe), dropped: AtomicU64::new(0) })
    }

    fn send(&self, level: u8, message: &str) {
        let mut dropped = self.dropped.swap(0, Ordering::Relaxed);
        if dropped > 0 && self.write(WARNING, &format!("{dropped} log records were dropped")) {
            dropped = 0;
        }
        dropped += u64::from(!self.write(level, message));
        self.dropped.fetch_add(dropped, Ordering::Relaxed);
    }

    fn write(&self, level: u8, message: &str) -> bool {
        let encode = |message: &str| format!("{}\n", serde_json::json!([level, message]));
        let mut line = encode(message);
        if line.len() > PIPE_BUF {
            line = encode(&format!("{message:.CHARACTERS_THAT_FIT$}..."));
        }
        (&*self.pipe).write(line.as_bytes()).is_ok()
    }
}

type Current = fn() -> Option<&'static Logs>;

struct ToPython(Current);

impl Subscriber for ToPython {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event<'_>) {
        let Some(logs) = (self.0)() else { return };
        let mut message = String::new();
        // What was written before a field failed is still worth reading.
        let _ = DefaultFields::new().format_fields(Writer::new(&mut message), event);
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => WARNING,
            _ => 20,
        };
        logs.send(level, &message);
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
