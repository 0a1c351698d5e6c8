//! Sends the plugin's `tracing` events to the host. Spans stay behind.
#![allow(unsafe_code)]

use std::{
    fmt::{self, Write},
    sync::Once,
};

use kvrack_abi::{self as abi, Bytes, Host};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
    subscriber::Interest,
};

/// A plugin has its own copy of `tracing`, so this leaves the host's subscriber alone.
pub(crate) fn forward_to(host: &'static Host) {
    static INSTALL: Once = Once::new();
    // It fails if the plugin has set a subscriber of its own, which then stays.
    INSTALL.call_once(|| drop(tracing::subscriber::set_global_default(Forward(host))));
}

struct Forward(&'static Host);

impl Subscriber for Forward {
    /// The host may change its level at any time, so no answer is cached.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if metadata.is_span() { Interest::never() } else { Interest::sometimes() }
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // SAFETY: it takes any number, on any thread.
        !metadata.is_span() && unsafe { (self.0.log_enabled)(level(metadata)) } != 0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            // Only a value's own `Debug` can fail, and the rest of the line is still of use.
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let source = Bytes::new(event.metadata().target().as_bytes());
        let message = Bytes::new(line.trim_start().as_bytes());
        // SAFETY: both texts outlive the function.
        unsafe { (self.0.log)(level(event.metadata()), source, message) }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

fn level(metadata: &Metadata<'_>) -> u32 {
    match *metadata.level() {
        Level::ERROR => abi::LOG_ERROR,
        Level::WARN => abi::LOG_WARN,
        Level::INFO => abi::LOG_INFO,
        Level::DEBUG => abi::LOG_DEBUG,
        Level::TRACE => abi::LOG_TRACE,
    }
}
