//! Tests that span crates.

pub mod c;
#[cfg(test)]
mod crates;
pub mod cuda;
#[cfg(test)]
mod manual;
pub mod nvidia;
mod plugin;
pub mod prompts;

pub use plugin::{cargo, plugin};
