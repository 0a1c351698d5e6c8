//! A listener that appends each event to a file, as a line of JSON.
#![forbid(unsafe_code)]

use std::{fs::File, io::Write, mem, os::unix::fs::OpenOptionsExt, path::PathBuf};

use kvrack_sdk::{
    Change, Error, Event, Listener, ListenerFactory, Result, Settings,
    serde_json::{Map, Value, json},
    tracing,
};

kvrack_sdk::export_listener!(EventsFactory);

struct EventsFactory;

impl ListenerFactory for EventsFactory {
    fn name(&self) -> &str {
        "events"
    }

    fn describe(&self, settings: &Settings) -> Result<Map<String, Value>> {
        Ok(Config::read(settings)?.shown)
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Listener>> {
        let Config { path, hits, .. } = Config::read(settings)?;
        let file = File::options().append(true).create(true).mode(0o600).open(&path);
        let file = file.map_err(|error| {
            Error::config(format!("options.path: {path:?}: {error}; name a file to append to"))
        })?;
        Ok(Box::new(Events { file, hits, is_failing: false }))
    }
}

struct Config {
    path: PathBuf,
    hits: bool,
    shown: Map<String, Value>,
}

impl Config {
    fn read(settings: &Settings) -> Result<Self> {
        let mut options = settings.options()?;
        let (path, hits) = (options.path("path")?, options.bool("hits", true)?);
        let shown = options.finish()?;
        let path = path.ok_or_else(|| options.error("path", "is missing; name a file"))?;
        Ok(Self { path, hits, shown })
    }
}

struct Events {
    file: File,
    hits: bool,
    is_failing: bool,
}

impl Events {
    /// It may block: a listener has a thread of its own.
    fn write(&mut self, line: Value) {
        let error = self.file.write_all(format!("{line}\n").as_bytes()).err();
        let was_failing = mem::replace(&mut self.is_failing, error.is_some());
        if let Some(error) = error.filter(|_| !was_failing) {
            tracing::warn!("events are lost until the file can be written again: {error}");
        }
    }
}

impl Listener for Events {
    fn on_event(&mut self, event: &Event) {
        let (change, reason) = match event.change {
            Change::Stored => ("stored", None),
            Change::Hit if self.hits => ("hit", None),
            Change::Removed(reason) => ("removed", Some(format!("{reason:?}"))),
            _ => return,
        };
        let (tier, key, len) = (&*event.tier, event.key.to_string(), event.len);
        self.write(
            json!({"change": change, "reason": reason, "tier": tier, "key": key, "len": len}),
        );
    }

    fn on_lost(&mut self, count: u64) {
        self.write(json!({"lost": count}));
    }
}
