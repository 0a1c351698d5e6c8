//! A listener that writes what it hears to the file `path`, and panics in the function `panic_in`.
#![forbid(unsafe_code)]

use std::{fs::File, io::Write};

use kvrack_sdk::{
    Event, Listener, ListenerFactory, Result, Settings,
    serde_json::{Map, Value},
};

kvrack_sdk::export_listener!({
    // The plugin has its own standard library, whose output the test harness cannot capture.
    std::panic::set_hook(Box::new(|_| ()));
    UnrulyFactory
});

struct UnrulyFactory;

impl ListenerFactory for UnrulyFactory {
    fn name(&self) -> &str {
        "unruly"
    }

    fn describe(&self, settings: &Settings) -> Result<Map<String, Value>> {
        assert_ne!(settings.options["panic_in"], "describe", "as ordered");
        Ok(Map::new())
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Listener>> {
        assert_ne!(settings.options["panic_in"], "open", "as ordered");
        let file = File::create(settings.options["path"].as_str().unwrap_or_default())?;
        Ok(Box::new(Unruly { file, panic_in: settings.options["panic_in"].clone() }))
    }
}

struct Unruly {
    file: File,
    panic_in: Value,
}

impl Unruly {
    fn hear(&mut self, function: &str, what: String) {
        assert!(writeln!(self.file, "{what}").is_ok());
        assert_ne!(self.panic_in, function, "as ordered");
    }
}

impl Listener for Unruly {
    fn on_event(&mut self, event: &Event) {
        self.hear("on_event", format!("{event:?}"));
    }

    fn on_lost(&mut self, count: u64) {
        self.hear("on_lost", format!("lost {count}"));
    }
}

impl Drop for Unruly {
    fn drop(&mut self) {
        self.hear("drop", "dropped".into());
    }
}
