//! The C tables between kvrack (the host) and its plugins.
//!
//! A plugin exports one function, `kvrack_plugin`, which returns its [`Plugin`] table.
//! For each tier the host opens one [`Instance`], and submits each [`Request`] to it.
//! The plugin gives each its [`Answer`] through the [`Host`] table.
//! Any thread may call any function, several at once. None may unwind or throw.
//!
//! # Ownership
//!
//! No allocation changes sides. Whoever wants to keep something copies it.
//!
//! - Tables, and the names in them, are valid until the process ends. A plugin is never unloaded.
//! - An argument, and all that it points to, is valid until the function returns.
//! - The bytes of a [`Span`] are valid until the plugin completes the call.
//! - The payload of a [`Loan`] is valid until the host gives it back.
//! - What a plugin returns, or writes through an `out` pointer, must stay valid until the same
//!   thread next calls the plugin.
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
