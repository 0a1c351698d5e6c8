//! Tests that span crates.

mod plugin;

pub use plugin::plugin;
