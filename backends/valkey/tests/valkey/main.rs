//! The `valkey` backend. What is under `live` runs against real servers.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod live;
mod options;

use kvrack_backend::Settings;
use serde_json::Value;

/// A tier with `options`, and `more` on top of them.
fn settings(mut options: Value, more: Value) -> Settings {
    options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    Settings::new("test", None, options)
}
