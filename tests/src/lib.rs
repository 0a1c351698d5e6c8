//! Tests that span crates.

mod plugin;
pub mod prompts;

pub use plugin::plugin;
