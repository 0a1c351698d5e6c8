//! The table that the host offers to every plugin.
#![allow(unsafe_code)]

use std::ptr;

use kvrack_abi::{self as abi, Bytes};
use tracing::Level;

use crate::{answer, calls, options};

/// What a log filter calls the messages of plugins.
const TARGET: &str = "kvrack::plugin";

pub(crate) static HOST: abi::Host = abi::Host {
    interface: abi::Version::CURRENT,
    complete: calls::complete,
    log_enabled,
    log,
    extension,
};

pub(crate) const WAKER: abi::Waker = abi::Waker { wake: calls::wake };

/// The macros of `tracing` take only a constant level.
macro_rules! at_level {
    ($level:expr, $macro:ident $(, $($rest:tt)+)?) => {
        match $level {
            ..=abi::LOG_ERROR => tracing::$macro!(target: TARGET, Level::ERROR $(, $($rest)+)?),
            abi::LOG_WARN => tracing::$macro!(target: TARGET, Level::WARN $(, $($rest)+)?),
            abi::LOG_INFO => tracing::$macro!(target: TARGET, Level::INFO $(, $($rest)+)?),
            abi::LOG_DEBUG => tracing::$macro!(target: TARGET, Level::DEBUG $(, $($rest)+)?),
            abi::LOG_TRACE.. => tracing::$macro!(target: TARGET, Level::TRACE $(, $($rest)+)?),
        }
    };
}

extern "C" fn log_enabled(level: u32) -> u32 {
    at_level!(level, event_enabled).into()
}

unsafe extern "C" fn log(level: u32, source: Bytes, message: Bytes) {
    // SAFETY: the plugin keeps both texts valid until this returns.
    let text = |raw| unsafe { answer::text(raw, "log line") }.unwrap_or_else(|e| e.to_string());
    at_level!(level, event, "{}: {}", text(source), text(message));
}

unsafe extern "C" fn extension(name: Bytes) -> *const abi::Extension {
    let options = abi::EXTENSION_OPTIONS.as_bytes();
    // SAFETY: the plugin keeps the name valid until this returns.
    let is_options = unsafe { name.get(options.len()) } == Some(options);
    if is_options { ptr::from_ref(&options::TABLE).cast() } else { ptr::null() }
}
