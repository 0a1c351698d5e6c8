//! The C tables between kvrack (the host) and its plugins.
//!
//! A plugin exports one function, [`ENTRY_SYMBOL`], which returns its [`Plugin`] table. The host
//! opens an [`Instance`] for each tier, and submits [`Request`]s to it. The plugin gives each its
//! [`Answer`] through the [`Host`] table.
//!
//! # Ownership
//!
//! No allocation changes sides. Whoever wants to keep something copies it.
//!
//! | Memory | Valid until |
//! |---|---|
//! | Tables, and the names in them | The process ends. A plugin is never unloaded |
//! | An argument, and all that it points to | The function returns |
//! | The bytes of a [`Span`] | The plugin completes the call |
//! | What a plugin returns, or writes through an `out` pointer | The same thread next calls the plugin |
//!
//! # Growth
//!
//! Within a major version no struct, parameter name or constant here changes, not even by adding
//! a field. A new feature is a new frozen table that `extension` finds by name. Codes are integers
//! and not enums, so that an unknown one is an error and not undefined behaviour.
#![allow(unsafe_code, reason = "the tables hold unsafe functions and raw pointers")]

mod bytes;
mod call;
mod extension;
pub mod layout;
mod listener;
mod setup;
mod status;
mod table;

pub use bytes::{Bytes, view};
pub use call::*;
pub use extension::*;
pub use listener::*;
pub use setup::*;
pub use status::*;
pub use table::*;
