//! Opens a shared library as a factory of backends or of listeners.
//!
//! A plugin is trusted code, but not taken to be right: whatever it answers is checked, and a
//! wrong answer fails only its call.

mod answer;
mod backend;
mod calls;
mod extension;
mod host;
mod instance;
mod lending;
mod library;
mod listener;
mod options;
mod plugin;
mod search;
mod setup;
mod span;
mod sync;
mod table;
#[cfg(test)]
mod tests;
mod threads;

#[doc(hidden)]
pub use calls::stray_completions;
pub use plugin::Plugin;
pub use search::{find, names};
